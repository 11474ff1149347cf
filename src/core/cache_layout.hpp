// How k and v lie in a cache: the checks on that, and its form for kernels.
#pragma once

#include "common/sequences.hpp"
#include "common/stored_tokens.hpp"
#include "core/tensor_checks.hpp"
#include "foveal/attention.hpp"

namespace foveal {

using OptionalTensor = std::optional<TensorDesc>;

[[nodiscard]] inline int64_t channels_of(const TensorDesc& stored) {
  return stored.dim() * channels_per_element(stored.dtype);
}

/// The keys that a sequence has room for.
[[nodiscard]] inline int64_t row_keys(const TensorDesc& key, const OptionalTensor& page_table) {
  return key.tokens() * (page_table ? page_table->dim() : 1);
}
[[nodiscard]] inline int64_t row_keys(const AttentionProblem& problem) {
  return row_keys(problem.key, problem.extras.page_table);
}

/// Whether the first axis of k and v is other than q's.
[[nodiscard]] inline bool is_indirect(const AttentionProblem& problem) {
  return problem.extras.cache_index || problem.extras.page_table;
}

/// Whether k or v is more than numbers of q's type.
[[nodiscard]] bool has_codes(const AttentionProblem& problem);

/// Whether k and v cannot be read as plain tensors beside q.
[[nodiscard]] inline bool needs_cache_loader(const AttentionProblem& problem) {
  return is_indirect(problem) || has_codes(problem);
}

/// The name of something in the problem that only inference may have, or null.
[[nodiscard]] const char* cache_feature_of(const AttentionProblem& problem);

/// Without addresses, these serve for planning only.
[[nodiscard]] KeyPlaces key_places(const TensorDesc& key, const OptionalTensor& page_table,
                                   const void* table_address, const ElementView& index);
[[nodiscard]] StoredTokens stored_tokens(const TensorDesc& codes, const void* address,
                                         const OptionalTensor& coefficients,
                                         const void* coefficients_address);
[[nodiscard]] StoredCache cache_of(const AttentionProblem& problem,
                                   const AttentionBuffers& buffers = {});

/// These two throw ErrorCode::invalid_argument. `rows` is the table's, if it is known.
void check_page_table(const TensorChecks& check, const TensorDesc& key, const TensorDesc& table,
                      std::optional<int64_t> rows);
void check_coefficients(const TensorChecks& check, const std::string& name, const TensorDesc& codes,
                        const TensorDesc& coefficients);

/// The part of validate() that concerns caches.
void validate_cache(const AttentionProblem& problem);

/// What the index and the table hold, for valid lengths. The host must be able to read them.
void validate_places(const Sequences& sequences, const KeyPlaces& places);

}  // namespace foveal
