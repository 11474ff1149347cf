// A consumer thread's two query rows: where they are, and their way in from global memory.
#pragma once

#include "cuda/device/fragment.cuh"
#include "cuda/device/ptx/copy.cuh"
#include "cuda/device/quantize.cuh"
#include "cuda/device/tiled/job.cuh"

namespace foveal::cuda {

FOVEAL_DEVICE int row_in_warpgroup(int row) {
  return thread_index() % kWarpgroupThreads / 32 * 16 + lane_index() / 4 + 8 * row;
}

/// Numbers the quads of all consumers.
template <ForwardConfig Config>
FOVEAL_DEVICE u32 quad_in_block(int consumer) {
  return (thread_index() + (Config.strips > 1 ? consumer * kWarpgroupThreads : 0)) / 4;
}

template <ForwardConfig Config>
struct Rows {
  Job<Config> job;
  int first_query;  ///< Of the warpgroup.

  /// A consumer that a short block leaves out gets rows past the end.
  static FOVEAL_DEVICE Rows of(Job<Config> job, int consumer) {
    const QueryBlock block = job.block();
    const int offset = consumer * kWarpgroupQueries;
    return {job, offset < block.queries ? block.first_query + offset : job.band().queries};
  }

  /// Counted through the whole batch.
  FOVEAL_DEVICE int head() const { return job.block().head; }
  FOVEAL_DEVICE int query(int row) const { return first_query + row_in_warpgroup(row); }
  FOVEAL_DEVICE int end_query() const { return job.band().queries; }
  FOVEAL_DEVICE KeyTiles key_tiles() const {
    return band_of<Config>(job).key_tiles(first_query, kWarpgroupQueries, kTileKeys);
  }

  /// From the start of a tile to the end of the warpgroup's band.
  FOVEAL_DEVICE int keys_from(int tile) const {
    return job.band().key_end(first_query + kWarpgroupQueries - 1) - tile * kTileKeys;
  }

  /// The keys of a step that the band shows.
  FOVEAL_DEVICE Visible in_band(int step) const {
    const Mask band = band_of<Config>(job).from_key(step * Config.step_keys);
    const int word = lane_index() % 4, first = query(0);
    Visible visible;
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row) {
      visible[row] = KeyBits::word_below(word, band.key_end(first + 8 * row));
      if constexpr (Config.sliding)
        visible[row] &= ~KeyBits::word_below(word, band.key_begin(first + 8 * row));
      // Seeing how the word was made, the assembler would test its bits singly, not seven at once.
      if constexpr (Config.on_hopper()) visible[row] *= opaque_one();
    }
    return visible;
  }

  // From a [sequences, heads] table.
  FOVEAL_DEVICE float of_head(const ForwardParams& params, const ElementView& table,
                              float if_absent) const {
    return job.index() < 0 ? if_absent
                           : table.of_head(job.index(), head() % params.query.heads, if_absent);
  }
  FOVEAL_DEVICE float of_key_head(const ForwardParams& params, const ElementView& table) const {
    return job.index() < 0 ? 1 : table.of_head(job.index(), job.key_head() % params.key_heads, 1);
  }

  FOVEAL_DEVICE ScoreScale scale(const ForwardParams& params) const {
    if constexpr (!Config.scaled_scores()) return params.scale;
    const auto own =
        ScoreScale::of(params.scale.whole * of_head(params, params.terms.query_scale, 1) *
                       of_key_head(params, params.terms.key_scale));
    return Config.needs_room() ? own.with_room() : own;
  }
};

/// Starts 64 rows of Q towards the L2 cache, so that a later fetch does not wait for memory. The
/// caller is one of `Threads`.
template <int Threads, ForwardConfig Config>
FOVEAL_DEVICE void prefetch_queries(const ForwardParams& params, Rows<Config> rows) {
  constexpr int kRowBytes = Config.key_dim * (Config.staged_query ? 1 : bytes_of(Config.input));
  constexpr int kParts = kRowBytes <= 256 ? 2 : 4;
  const u8* head = params.query.head_start(rows.head());
#pragma unroll 1
  for (u32 part = thread_index() % Threads; part < kWarpgroupQueries * kParts; part += Threads) {
    const int query = rows.first_query + part / kParts;
    if (query < rows.end_query()) {
      ptx::prefetch(head + query * params.query.token_stride_bytes +
                    part % kParts * (kRowBytes / kParts));
    }
  }
}

/// Q in registers, on its way to shared memory. The lanes of a quad take eight channels in turn.
template <ForwardConfig Config>
struct QueryChunks {
  static constexpr int kCount = ceil_div(Config.key_dim, 32);

  using Codes = Vector<u32, 2>;

  static constexpr bool kAreCodes = Config.staged_query || Config.fp8_scores;

  Select<kAreCodes, Codes, Channels<Config.element(), 8>> chunks[2][kCount];
  float steps[2];  ///< If Q is staged.

  static FOVEAL_DEVICE int first_channel(int chunk) { return 32 * chunk + 8 * (lane_index() % 4); }

  /// Of codes, the number that multiplies a Mixed key.
  FOVEAL_DEVICE float at(int row, int chunk, int channel) const {
    if constexpr (Config.staged_query) {
      return steps[row] * (int(chunks[row][chunk][channel / 4] << (24 - channel % 4 * 8)) >> 24);
    } else {
      return chunks[row][chunk][channel];
    }
  }

  /// Rows and channels past the end are zero. A warp reads only the rows that it will write, so the
  /// output may be Q itself.
  FOVEAL_DEVICE void fetch(const ForwardParams& params, Rows<Config> rows) {
    constexpr int kBytes = Config.staged_query ? 1 : bytes_of(Config.input);
    const u8* head = params.query.head_start(rows.head()) + kBytes * first_channel(0);
    const int first = rows.query(0);
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row) {
      const int query = first + 8 * row;
      const u8* token = head + query * params.query.token_stride_bytes;
      FOVEAL_UNROLL
      for (int i = 0; i < kCount; ++i) {
        chunks[row][i] = {};
        const bool inside = 32 * i + 32 <= Config.key_dim || first_channel(i) < Config.key_dim;
        if (!inside || query >= rows.end_query()) continue;
        if constexpr (kAreCodes) {
          chunks[row][i] = load<Codes>(token + 32 * i);
        } else {
          chunks[row][i] = load_channels<Config.input, 8>(token + 32 * kBytes * i);
        }
      }
      if constexpr (Config.staged_query) {
        const u8* all =
            head - first_channel(0) + query_steps_offset(params.queries, Config.key_dim);
        steps[row] = query < rows.end_query() ? load<float>(all + sizeof(float) * query) : 0;
      }
    }
  }
};

}  // namespace foveal::cuda
