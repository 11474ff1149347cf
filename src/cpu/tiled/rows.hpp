// Moves rows between the caller's tensors, of any type and strides, and dense floats.
#pragma once

#include <cstring>

#include "cpu/routines.hpp"
#include "cpu/tiled/vectors.hpp"

namespace foveal::cpu::FOVEAL_ISA {

/// Dense rows are padded with zeros to a multiple of this, which every kLanes divides.
inline constexpr int kChannelPadding = 16;

FOVEAL_INLINE int padded(int dim) { return round_up(dim, kChannelPadding); }

/// Rows lie far apart when heads are nested inside tokens, and the processor does not foresee that.
FOVEAL_INLINE void prefetch_row(const std::byte* row, i64 stride_bytes, int dim) {
  if (stride_bytes > i64{sizeof(float)}) return;
  for (i64 byte = 0; byte < dim * stride_bytes; byte += kLineBytes) prefetch(row + byte);
}

template <DType kType>
struct Element {
  static constexpr int kBytes = kType == DType::float32 ? 4 : 2;

  static FOVEAL_INLINE Floats read(const std::byte* from) {
    if constexpr (kType == DType::float16) return load_float16(from);
    if constexpr (kType == DType::bfloat16) return load_bfloat16(from);
    return load(reinterpret_cast<const float*>(from));
  }

  static FOVEAL_INLINE void write(std::byte* to, Floats x) {
    if constexpr (kType == DType::float16) store_float16(to, x);
    if constexpr (kType == DType::bfloat16) store_bfloat16(to, x);
    if constexpr (kType == DType::float32) store(reinterpret_cast<float*>(to), x);
  }

  static void read_row(const std::byte* row, i64 stride_bytes, int dim, float* dense) {
    const int in_place = stride_bytes == kBytes ? dim - dim % kLanes : 0;
    for (int d = 0; d < in_place; d += kLanes) store(dense + d, read(row + d * kBytes));
    for (int d = in_place; d < padded(dim); d += kLanes) {
      alignas(float) std::byte gathered[kLanes * kBytes]{};
      for (int i = 0; i < smaller(kLanes, dim - d); ++i) {
        std::memcpy(gathered + i * kBytes, row + (d + i) * stride_bytes, kBytes);
      }
      store(dense + d, read(gathered));
    }
  }

  static void write_row(std::byte* row, i64 stride_bytes, int dim, const float* dense) {
    const int in_place = stride_bytes == kBytes ? dim - dim % kLanes : 0;
    for (int d = 0; d < in_place; d += kLanes) write(row + d * kBytes, load(dense + d));
    for (int d = in_place; d < dim; d += kLanes) {
      alignas(float) std::byte narrowed[kLanes * kBytes];
      write(narrowed, load(dense + d));
      for (int i = 0; i < smaller(kLanes, dim - d); ++i) {
        std::memcpy(row + (d + i) * stride_bytes, narrowed + i * kBytes, kBytes);
      }
    }
  }
};

template <class Use>
FOVEAL_INLINE void with_element(DType dtype, Use use) {
  if (dtype == DType::float16) return use(Element<DType::float16>{});
  if (dtype == DType::bfloat16) return use(Element<DType::bfloat16>{});
  return use(Element<DType::float32>{});
}

/// The keys, or the values, of one head. All K/V addressing is here.
class TokenLoader {
 public:
  static TokenLoader keys(const Call& call, i64 head) {
    return {call, call.key, call.key_strides, call.dim, head};
  }
  static TokenLoader values(const Call& call, i64 head) {
    return {call, call.value, call.value_strides, call.value_dim, head};
  }

  [[nodiscard]] int width() const { return padded(dim_); }

  /// Fills dense[count][width()]. Tokens beyond the mask are not read, and give zeros.
  FOVEAL_NOINLINE void read(int first, int count, float* dense) const {
    const int present = larger(0, smaller(count, call_.mask.keys - first));
    with_element(call_.dtype, [&](auto element) {
      for (int i = 0; i < present; ++i) {
        if (const int ahead = first + i + kRowsAhead; ahead < call_.mask.keys) {
          prefetch_row(row(ahead), strides_.element, dim_);
        }
        element.read_row(row(first + i), strides_.element, dim_, dense + i * width());
      }
    });
    for (int i = present * width(); i < count * width(); i += kLanes) store(dense + i, zeros());
  }

 private:
  static constexpr int kRowsAhead = 16;

  TokenLoader(const Call& call, const std::byte* data, const ByteStrides& strides, int dim,
              i64 head)
      : call_(call),
        data_(data),
        strides_(strides),
        dim_(dim),
        offset_(head / call.kv_heads * strides.batch + head % call.kv_heads * strides.head) {}

  [[nodiscard]] const std::byte* row(int token) const {
    return data_ + (offset_ + token * strides_.token);
  }

  const Call& call_;
  const std::byte* data_;
  const ByteStrides& strides_;
  int dim_;
  i64 offset_;
};

/// Up to kLanes of the query rows that read one K/V head. Rows are numbered by query and then by
/// head within the group, so grouped heads fill the vectors even when queries are few.
class QueryRows {
 public:
  QueryRows(const Call& call, i64 kv_head, i64 first_row)
      : call_(call),
        batch_(kv_head / call.kv_heads),
        count_(static_cast<int>(smaller<i64>(kLanes, total(call) - first_row))) {
    const i64 first_head = kv_head % call.kv_heads * call.group;
    auto query = static_cast<int>(first_row / call.group);
    i64 member = first_row % call.group;
    for (int i = 0; i < count_; ++i) {
      query_[i] = query;
      head_[i] = first_head + member;
      if (++member == call.group) {
        member = 0;
        ++query;
      }
    }
  }

  static i64 total(const Call& call) { return call.group * call.mask.queries; }

  [[nodiscard]] int count() const { return count_; }
  [[nodiscard]] int query(int row) const { return query_[row]; }

  FOVEAL_INLINE void prefetch_queries_and_outputs() const {
    for (int i = 0; i < count_; ++i) {
      prefetch_row(call_.query + offset(call_.query_strides, i), call_.query_strides.element,
                   call_.dim);
      prefetch_row(call_.output + offset(call_.output_strides, i), call_.output_strides.element,
                   call_.value_dim);
    }
  }

  /// Fills dense[kLanes][padded(dim)], with zeros past count().
  FOVEAL_NOINLINE void read_queries(float* dense) const {
    const int width = padded(call_.dim);
    with_element(call_.dtype, [&](auto element) {
      for (int i = 0; i < count_; ++i) {
        element.read_row(call_.query + offset(call_.query_strides, i), call_.query_strides.element,
                         call_.dim, dense + i * width);
      }
    });
    for (int i = count_ * width; i < kLanes * width; i += kLanes) store(dense + i, zeros());
  }

  FOVEAL_NOINLINE void write_outputs(const float* dense) const {
    with_element(call_.dtype, [&](auto element) {
      for (int i = 0; i < count_; ++i) {
        element.write_row(call_.output + offset(call_.output_strides, i),
                          call_.output_strides.element, call_.value_dim,
                          dense + i * padded(call_.value_dim));
      }
    });
  }

  void write_lse(int row, float lse) const {
    const i64 head = batch_ * call_.kv_heads * call_.group + head_[row];
    call_.lse[head * call_.mask.queries + query_[row]] = lse;
  }

 private:
  [[nodiscard]] i64 offset(const ByteStrides& strides, int row) const {
    return batch_ * strides.batch + head_[row] * strides.head + query_[row] * strides.token;
  }

  const Call& call_;
  i64 batch_;
  int count_;
  int query_[kLanes]{};
  i64 head_[kLanes]{};
};

FOVEAL_INLINE void transpose_square(const float* from, int from_stride, float* to, int to_stride) {
  Floats square[kLanes];
  FOVEAL_UNROLL
  for (int i = 0; i < kLanes; ++i) square[i] = load(from + i * from_stride);
  transpose(square);
  FOVEAL_UNROLL
  for (int i = 0; i < kLanes; ++i) store(to + i * to_stride, square[i]);
}

/// From dense[kLanes][width] to a strip of `width` vectors, and back.
FOVEAL_NOINLINE inline void rows_to_strip(const float* dense, int width, float* strip) {
  for (int d = 0; d < width; d += kLanes) {
    transpose_square(dense + d, width, strip + d * kLanes, kLanes);
  }
}

FOVEAL_NOINLINE inline void strip_to_rows(const float* strip, int width, float* dense) {
  for (int d = 0; d < width; d += kLanes) {
    transpose_square(strip + d * kLanes, kLanes, dense + d, width);
  }
}

}  // namespace foveal::cpu::FOVEAL_ISA
