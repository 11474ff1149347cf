// The ways from a bias or an additive mask in global memory to a thread's fragment of one tile.
// Past the tensor's or the sequence's end the numbers mean nothing.
#pragma once

#include "cuda/device/ptx/sync.cuh"
#include "cuda/device/tiled/rows.cuh"

namespace foveal::cuda {

/// Where a consumer's rows meet one step of keys.
template <ForwardConfig Config>
struct TermPlace {
  const ForwardParams& params;
  const ElementView& tensor;
  Divisor block_queries, block_keys;
  Rows<Config> rows;
  int step;

  static constexpr int kKeys = Config.step_keys;

  FOVEAL_DEVICE int first_key() const { return rows.job.first_key() + step * kKeys; }
  FOVEAL_DEVICE const u8* row(int query) const {
    const Divisor heads = params.query.heads;
    return tensor.at(rows.head() / heads, rows.head() % heads, query / block_queries, 0);
  }
};

/// Each thread loads its own elements.
template <TermConfig Term>
class DirectTerm {
 public:
  FOVEAL_DEVICE explicit DirectTerm(u8* /*room*/) {}

  template <class Place>
  FOVEAL_DEVICE void request(const Place&) {}

  /// Calls use(i, term) for each element of the fragment.
  template <class Place, class Use>
  FOVEAL_DEVICE void read(const Place& place, Use use) {
    const int first = place.first_key() + first_column(), keys = place.params.keys;
    const auto row_start = [&](int row) {
      return place.row(min(place.rows.query(row), place.rows.end_query() - 1));
    };
    const u8* rows[2] = {row_start(0), row_start(1)};
    if constexpr (Term.layout == TermLayout::paired) prefetch(rows, first + kTileKeys, keys);
    FOVEAL_UNROLL
    for (int i = 0; i < Place::kKeys / 2; i += 2) {
      // Otherwise the assembler starts more loads than it has registers for.
      if (i > 0 && i % kElementsAtOnce == 0) ptx::keep_order();
      const u8* row = rows[row_of(i)];
      if constexpr (Term.layout == TermLayout::paired) {
        const u8* address = row + i64(first) * kBytes + column_of(i) * kBytes;
        const bool inside = column_of(i) < keys - first;
        using Pair = Select<kBytes == 4, Vector<float, 2>, Channels<Term.dtype, 2>>;
        const Pair pair = inside ? load<Pair>(address) : Pair{};
        use(i, pair[0]);
        use(i + 1, pair[1]);
      } else {
        FOVEAL_UNROLL
        for (int j = i; j < i + 2; ++j) {
          const int column = min(first + column_of(j), keys - 1) / place.block_keys;
          use(j, load_number<Term.dtype>(row + column * place.tensor.stride_bytes[3]));
        }
      }
    }
  }

  FOVEAL_DEVICE void finish() {}

 private:
  static constexpr int kBytes = bytes_of(Term.dtype);
  static constexpr int kElementsAtOnce = Term.layout == TermLayout::paired ? 32 : 16;

  /// Starts a quad's rows of the next tile towards the L2 cache.
  static FOVEAL_DEVICE void prefetch(const u8* (&rows)[2], int first, int keys) {
    const int lane = lane_index();
    FOVEAL_UNROLL
    for (int line = 0; line < kBytes; line += 2) {
      const int key = first + (line + lane / 2 % 2) * (kTileKeys / kBytes);
      if (key < keys) ptx::prefetch((lane % 2 == 0 ? rows[0] : rows[1]) + i64(key) * kBytes);
    }
  }
};

/// Each warp copies its 16 rows to shared memory, a tile ahead. Loads in fragment order touch eight
/// cache lines apiece, which keeps the path to shared memory from the tensor cores. Its steps
/// must be whole tiles.
template <TermConfig Term>
class StagedTerm {
 public:
  FOVEAL_DEVICE explicit StagedTerm(u8* room) : room_(ptx::shared_address(room)) {}

  template <class Place>
  FOVEAL_DEVICE void request(const Place& place) {
    if (place.step == requested_) return;
    finish();
    __syncwarp();
    requested_ = place.step;
    const int lane = lane_index(), row = lane / 16;
    const int query = place.rows.query(0) - lane / 4 + row;
    const int key = place.first_key() + lane % 16 * 8;
    const int bytes = 2 * max(0, min(place.params.keys - key, 8));
    const u8* source = place.row(query) + 2 * i64(key);
    const int rows = place.rows.end_query() - query;
    FOVEAL_UNROLL
    for (int i = 0; i < 16; i += 2) {
      ptx::copy_chunk(address_of(row + i, lane % 16), source + i * place.tensor.stride_bytes[2],
                      i < rows ? bytes : 0);
    }
  }

  template <class Place, class Use>
  FOVEAL_DEVICE void read(Place place, Use use) {
    finish();
    __syncwarp();
    const int lane = lane_index();
    Channels<Term.dtype, 8> runs[kTileKeys / 16];
    FOVEAL_UNROLL
    for (int run = 0; run < kTileKeys / 16; ++run)
      runs[run].pairs = ptx::load_matrices(address_of(lane % 16, 2 * run + lane / 16));
    if (++place.step < place.rows.key_tiles().end) request(place);
    FOVEAL_UNROLL
    for (int i = 0; i < kTileKeys / 2; ++i) use(i, runs[i / 8][i % 8]);
  }

  FOVEAL_DEVICE void finish() { ptx::await_chunks(); }

 private:
  /// The chunks of a row are permuted, so that a column of them spans all banks.
  FOVEAL_DEVICE u32 address_of(u32 row, u32 chunk) const {
    return room_ + (thread_index() / 32 * 16 + row) * (2 * kTileKeys) + (chunk ^ row % 8) * 16;
  }

  u32 room_;
  int requested_ = -1;
};

template <TermConfig Term>
using TermReader = Select<Term.layout == TermLayout::staged, StagedTerm<Term>, DirectTerm<Term>>;

}  // namespace foveal::cuda
