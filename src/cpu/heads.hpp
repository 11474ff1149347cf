#pragma once

#include "cpu/routines.hpp"

namespace foveal::cpu {

/// The same head, starting `lead` keys early. A staged K's tiles lie on the tensor's grid.
[[nodiscard]] inline Head with_lead(Head head, int lead) {
  Sequence& sequence = head.sequence;
  if (sequence.mask.keys == 0) return head;
  sequence.first_key -= lead;
  sequence.level_key += lead;
  sequence.mask = sequence.mask.from_key(-lead);
  head.lead = lead;
  return head;
}

/// The K/V heads of all entries of a call's sequences, entry by entry.
class Heads {
 public:
  Heads(const Sequences& sequences, const Call& call)
      : sequences_(sequences),
        kv_heads_(call.kv_heads),
        on_tensors_grid_(call.stored_key.present) {}

  [[nodiscard]] bool ragged() const { return sequences_.ragged(); }
  [[nodiscard]] i64 size() const { return sequences_.entries() * kv_heads_; }

  [[nodiscard]] Head operator[](i64 index) const {
    const i64 entry = index / kv_heads_;
    const Head head{entry < sequences_.count ? entry : -1, index % kv_heads_,
                    sequences_.entry(entry)};
    return on_tensors_grid_ ? with_lead(head, head.sequence.first_key % StoredHead::kTileKeys)
                            : head;
  }

 private:
  Sequences sequences_;
  i64 kv_heads_;
  bool on_tensors_grid_;
};

}  // namespace foveal::cpu
