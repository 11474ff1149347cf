// Where the rows of one head lie in Q and the output.
#pragma once

#include "cpu/routines.hpp"
#include "cpu/tiled/dense.hpp"
#include "cpu/tiled/records.hpp"
#include "cpu/tiled/tokens.hpp"

namespace foveal::cpu::FOVEAL_ISA {

/// Up to kLanes of the query rows that read one K/V head. Rows are numbered by query and then by
/// head within the group, so grouped heads fill the vectors even when queries are few.
class QueryRows {
 public:
  QueryRows(const Call& call, const Head& head, i64 first_row)
      : call_(call),
        batch_(head.sequence.batch),
        first_query_(head.sequence.first_query),
        count_(static_cast<int>(smaller<i64>(kLanes, total(call, head) - first_row))) {
    const i64 first_head = head.kv_head * call.group;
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

  static i64 total(const Call& call, const Head& head) {
    return call.group * head.sequence.mask.queries;
  }

  [[nodiscard]] int count() const { return count_; }
  /// Counted within the sequence.
  [[nodiscard]] int query(int row) const { return query_[row]; }
  [[nodiscard]] i64 head(int row) const { return head_[row]; }

  [[nodiscard]] int query_in_tensor(int row) const { return first_query_ + query_[row]; }
  [[nodiscard]] i64 head_in_batch(int row) const {
    return batch_ * call_.kv_heads * call_.group + head_[row];
  }
  /// Into a contiguous [batch, heads, queries].
  [[nodiscard]] i64 index(int row) const {
    return head_in_batch(row) * call_.queries + query_in_tensor(row);
  }

  FOVEAL_INLINE void prefetch(const std::byte* tensor, const ByteStrides& strides, int dim) const {
    for (int i = 0; i < count_; ++i)
      prefetch_row(tensor + offset(strides, i), strides.element, dim);
  }
  FOVEAL_INLINE void prefetch_queries_and_outputs() const {
    prefetch(call_.query, call_.query_strides, call_.dim);
    prefetch(call_.output, call_.output_strides, call_.value_dim);
  }

  /// Fills dense[kLanes][padded(dim)], with zeros past count().
  FOVEAL_NOINLINE void read(DType dtype, const std::byte* tensor, const ByteStrides& strides,
                            int dim, float* dense) const {
    const int width = padded(dim);
    with_element(dtype, [&](auto element) {
      for (int i = 0; i < count_; ++i) {
        element.read_row(tensor + offset(strides, i), strides.element, dim, dense + i * width);
      }
    });
    clear(dense + count_ * width, (kLanes - count_) * width);
  }

  FOVEAL_NOINLINE void write(DType dtype, std::byte* tensor, const ByteStrides& strides, int dim,
                             const float* dense) const {
    with_wide_element(dtype, [&](auto element) {
      for (int i = 0; i < count_; ++i) {
        element.write_row(tensor + offset(strides, i), strides.element, dim,
                          dense + i * padded(dim));
      }
    });
  }

  void read_queries(float* dense) const {
    read(call_.dtype, call_.query, call_.query_strides, call_.dim, dense);
  }
  TokenFigures read_query_codes(bool narrow, float* dense) const {
    const std::byte* records[kLanes]{};
    for (int i = 0; i < count_; ++i) records[i] = call_.query + offset(call_.query_strides, i);
    return read_records(call_.stored_query, narrow, records, dense);
  }
  void write_outputs(const float* dense) const {
    write(call_.output_dtype, call_.output, call_.output_strides, call_.value_dim, dense);
  }
  void write_lse(int row, float lse) const { call_.lse[index(row)] = lse; }

 private:
  [[nodiscard]] i64 offset(const ByteStrides& strides, int row) const {
    return batch_ * strides.batch + head_[row] * strides.head +
           query_in_tensor(row) * strides.token;
  }

  const Call& call_;
  i64 batch_;
  int first_query_, count_;
  int query_[kLanes]{};
  i64 head_[kLanes]{};
};

}  // namespace foveal::cpu::FOVEAL_ISA
