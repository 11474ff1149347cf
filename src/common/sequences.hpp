// Where each sequence of a call lies, and its mask. Lengths and offsets come from the device and
// may hold anything: whatever they hold, every range given here lies inside the tensors.
#pragma once

#include "common/elements.hpp"
#include "common/mask.hpp"

namespace foveal {

/// The band of keys round each query's own position, before any length is known.
struct Band {
  static constexpr i64 kUnbounded = i64(1) << 40;

  bool from_end = false;  ///< Whether the last query is level with the last key.
  i64 shift = 0;          ///< Otherwise, the key that the first query is level with.
  i64 left = kUnbounded;
  i64 right = kUnbounded;
};

/// What one query sees. Keys are counted as in the tensor.
struct QueryReach {
  i64 sequence;  ///< -1 for a packed token that belongs to none.
  int key_begin, key_end;
  i64 level_key;
};

/// A batch item, or a packed sequence. Its mask counts tokens from its first query and first key.
struct Sequence {
  i64 batch;
  int first_query;
  int first_key;  ///< The first that some query sees.
  i64 level_key;  ///< The key, counted from first_key, that the first query is level with.
  Mask mask;

  /// `query` is counted within the sequence.
  [[nodiscard]] FOVEAL_INLINE constexpr QueryReach reach_of(i64 index, int query) const {
    return {index, first_key + mask.key_begin(query), first_key + mask.key_end(query),
            first_key + level_key + query};
  }
};

struct Sequences {
  i64 count;
  int queries, keys;  ///< Of the tensors, or of a row of the page table.
  Band band;
  ElementView query_offsets;  ///< [count + 1], if the sequences are packed.
  ElementView key_offsets;    ///< Likewise. Without them, each sequence may lie anywhere.
  ElementView key_lengths;    ///< [count]
  ElementView key_starts;     ///< [count]

  [[nodiscard]] FOVEAL_INLINE constexpr bool packed() const { return query_offsets.present; }

  /// Whether at() reads memory. If not, all sequences differ in `batch` alone.
  [[nodiscard]] FOVEAL_INLINE constexpr bool ragged() const {
    return packed() || key_lengths.present || key_starts.present;
  }

  [[nodiscard]] FOVEAL_INLINE Sequence at(i64 index) const {
    int first_query = 0, end_query = queries, first_key = 0, end_key = keys;
    if (packed()) {
      first_query = clamped(query_offsets.integer(index), 0, queries);
      end_query = clamped(query_offsets.integer(index + 1), first_query, queries);
    }
    if (key_offsets.present) {
      first_key = clamped(key_offsets.integer(index), 0, keys);
      end_key = clamped(key_offsets.integer(index + 1), first_key, keys);
    }
    return between(index, first_query, end_query, first_key, end_key);
  }

  /// The packed queries before the first sequence, and those after the last, follow the sequences
  /// as two more entries, without keys.
  [[nodiscard]] FOVEAL_INLINE constexpr i64 entries() const { return count + (packed() ? 2 : 0); }

  [[nodiscard]] FOVEAL_INLINE Sequence entry(i64 index) const {
    if (!packed() || index < count) return at(index);
    const bool before = index == count;
    const int edge = clamped(query_offsets.integer(before ? 0 : count), 0, queries);
    Sequence spare = of_lengths(before ? edge : queries - edge, 0);
    spare.first_query = before ? 0 : edge;
    return spare;
  }

  /// The sequence, given the tokens that it lies in.
  [[nodiscard]] FOVEAL_INLINE Sequence between(i64 index, int first_query, int end_query,
                                               int first_key, int end_key) const {
    if (key_starts.present) first_key += clamped(key_starts.integer(index), 0, end_key - first_key);
    int key_count = end_key - first_key;
    if (key_lengths.present) key_count = clamped(key_lengths.integer(index), 0, key_count);
    Sequence sequence = of_lengths(end_query - first_query, key_count);
    sequence.batch = packed() ? 0 : index;
    sequence.first_query = first_query;
    sequence.first_key += first_key;
    return sequence;
  }

  /// A sequence of these lengths at the start of the tensors.
  [[nodiscard]] FOVEAL_INLINE constexpr Sequence of_lengths(int query_count, int key_count) const {
    const i64 level = band.from_end ? key_count - query_count : band.shift;
    const int end = query_count == 0 ? 0 : clamped(level + band.right + query_count, 0, key_count);
    const int begin = clamped(level - band.left, 0, end);
    const auto bounded = [&](i64 edge) { return clamped(edge - begin, -query_count, end - begin); };
    return {
        0, 0, begin, level - begin,
        Mask{query_count, end - begin, bounded(level + band.right), bounded(level - band.left)}};
  }

  /// The only sequence that the query can belong to. There must be one.
  [[nodiscard]] FOVEAL_INLINE i64 index_of(i64 batch, int query) const {
    i64 index = batch;
    for (i64 end = count; packed() && end - index > 1;) {
      const i64 middle = (index + end) / 2;
      (query_offsets.integer(middle) <= query ? index : end) = middle;
    }
    return index;
  }

  [[nodiscard]] FOVEAL_INLINE QueryReach reach_of(i64 batch, int query) const {
    if (packed() && count == 0) return {-1, 0, 0, 0};
    const i64 index = index_of(batch, query);
    const Sequence sequence = at(index);
    const int row = query - sequence.first_query;
    if (row < 0 || row >= sequence.mask.queries) return {-1, 0, 0, 0};
    return sequence.reach_of(index, row);
  }
};

}  // namespace foveal
