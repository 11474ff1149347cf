// Where the keys of a sequence lie in a cache. The indices come from the device and may hold
// anything: whatever they hold, every place given here lies inside the tensors.
#pragma once

#include "common/elements.hpp"

namespace foveal {

/// Along the first and the third axis of k, v and their coefficients.
struct KeyPlace {
  int item, token;
};

/// A sequence's keys are counted along a row: a batch item, or a row of the page table.
struct KeyPlaces {
  static constexpr int kLeastPageKeys = 16;

  ElementView index;  ///< [sequences]
  ElementView table;  ///< [rows, columns]
  int rows = 0, columns = 0, pages = 0;
  int page_log2 = 0;

  /// Whether a sequence's row is other than its queries' batch item.
  [[nodiscard]] FOVEAL_INLINE constexpr bool indirect() const {
    return index.present || table.present;
  }

  /// `sequence` is -1 for packed queries that belong to none.
  [[nodiscard]] FOVEAL_INLINE int row_of(i64 sequence, i64 batch) const {
    if (sequence < 0 || !indirect()) return int(batch);
    return index.present ? clamped(index.integer(sequence), 0, rows - 1) : int(sequence);
  }

  /// What the table holds for the key.
  [[nodiscard]] FOVEAL_INLINE i64 entry_of(int row, int key) const {
    return table.integer(row, smaller(key >> page_log2, columns - 1));
  }
  [[nodiscard]] FOVEAL_INLINE constexpr bool is_page(i64 entry) const {
    return entry >= 0 && entry < pages;
  }
  [[nodiscard]] FOVEAL_INLINE constexpr KeyPlace in_page(i64 entry, int key) const {
    return {clamped(entry, 0, pages - 1), key & ((1 << page_log2) - 1)};
  }

  [[nodiscard]] FOVEAL_INLINE KeyPlace at(int row, int key) const {
    return table.present ? in_page(entry_of(row, key), key) : KeyPlace{row, key};
  }

  /// The first of the keys [begin, end) whose entry names no page, or `end`.
  [[nodiscard]] FOVEAL_INLINE int first_without_page(int row, int begin, int end) const {
    for (int key = begin; table.present && key < end; key = ((key >> page_log2) + 1) << page_log2) {
      if (!is_page(entry_of(row, key))) return key;
    }
    return end;
  }
};

}  // namespace foveal
