// Writing to a cache of keys and values. Attention reads one through AttentionExtras.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <variant>

#include "foveal/operands.hpp"

namespace foveal::cache {

/// What a cache holds where. All of it lies on the cache's device, so no call reads it on the host.
struct Books {
  Output lengths;  ///< Dense int32 [rows], at first zeros.
  Output ledger;   ///< Dense int32 [ledger_words(rows, pages)], at first zeros.
  /// int32 [rows, columns], if the cache has pages. The calls hand those out, and take them back.
  std::optional<Output> page_table;
  /// The tokens of a page, or without pages those that a row has room for.
  int64_t page_size = 0;
  std::optional<int64_t> max_tokens;  ///< Of a row, if that is to be less than its room.
  /// int32 or int64 [sequences]: the row of each. Without it, sequence i has row i.
  std::optional<Input> cache_index;
};

/// `pages` is 0 for a cache without them.
[[nodiscard]] int64_t ledger_words(int64_t rows, int64_t pages);

/// In place of Books, for a cache whose owner keeps them. These are only read, and are int32 or
/// int64. The queries may then be more or fewer than the new keys, and nothing is packed.
struct Places {
  Input lengths;  ///< [sequences]: where in its row the first new token goes.
  std::optional<Input> page_table, cache_index, key_starts;  ///< As attention takes them.
  bool queries_advance = true;  ///< Otherwise every query turns as the first new token does.
};

/// K or V, as attention takes it.
struct Store {
  Output codes;                        ///< Or numbers of the new tokens' type.
  std::optional<Output> coefficients;  ///< For codes.
};

struct Rotary {
  Input cos, sin;  ///< [positions, pairs]. The first 2 * pairs channels turn.
  /// Whether pair m is channels 2m and 2m + 1, rather than m and m + pairs.
  bool interleaved = false;
};

struct Append {
  Input key, value;              ///< [sequences, heads, tokens, dim], or packed with a batch of 1.
  std::optional<Input> offsets;  ///< int32 or int64 [sequences + 1], if packed.
  std::optional<Rotary> rotary;  ///< A token's position is its place in its row.
  std::variant<Books, Places> books;
  Store keys, values;
  Output key_lengths;  ///< int32 [sequences]: their lengths afterwards, for attention.
  /// The same tokens' queries, and where a rotated copy goes, if one is wanted.
  std::optional<Input> query;
  std::optional<Output> rotated_query;
};

[[nodiscard]] size_t workspace_bytes(const Append& call);

/// Appends to all sequences or to none. If to none, a CPU throws. A GPU makes the queries NaN, and
/// notes the reason in the ledger; until that is cleared, it refuses every change. With Places, a
/// GPU leaves out only the sequences at fault, and makes their queries NaN.
void append(const Append& call, const Resources& resources = {});

/// Sequence i keeps its first lengths[i] tokens, if it has more. It refuses as append() does.
void truncate(const Books& books, const Input& lengths, const Resources& resources = {});

/// The start of a ledger, copied to the host.
struct Status {
  int32_t used_pages;
  int32_t refusal[3];  ///< Zeros if there is none. Write zeros there to clear one.
};

/// Throws the error that the refusal stands for, if there is one.
void check(const Status& status);

}  // namespace foveal::cache
