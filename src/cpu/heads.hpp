#pragma once

#include "cpu/routines.hpp"

namespace foveal::cpu {

/// The K/V heads of all sequences of a call, sequence by sequence. The queries before the first
/// packed sequence, and those after the last, follow as two more sequences without keys.
class Heads {
 public:
  Heads(const Sequences& sequences, i64 kv_heads) : sequences_(sequences), kv_heads_(kv_heads) {}

  [[nodiscard]] bool ragged() const { return sequences_.ragged(); }
  [[nodiscard]] i64 size() const {
    return (sequences_.count + (sequences_.packed() ? 2 : 0)) * kv_heads_;
  }

  [[nodiscard]] Head operator[](i64 index) const {
    const i64 sequence = index / kv_heads_;
    const i64 kv_head = index % kv_heads_;
    if (sequence < sequences_.count) return {sequence, kv_head, sequences_.at(sequence)};

    const bool before = sequence == sequences_.count;
    const int edge = clamped(sequences_.query_offsets.integer(before ? 0 : sequences_.count), 0,
                             sequences_.queries);
    Sequence spare = sequences_.of_lengths(before ? edge : sequences_.queries - edge, 0);
    spare.first_query = before ? 0 : edge;
    return {-1, kv_head, spare};
  }

 private:
  Sequences sequences_;
  i64 kv_heads_;
};

}  // namespace foveal::cpu
