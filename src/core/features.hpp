// A valid problem's masks and score terms, in the form that kernels read.
#pragma once

#include "common/dropout.hpp"
#include "common/mask_summary.hpp"
#include "common/score_terms.hpp"
#include "common/sequences.hpp"
#include "foveal/attention.hpp"

namespace foveal {

/// Without `address`, for a plan.
[[nodiscard]] ElementView element_view(const TensorDesc& tensor, const void* address = nullptr);
[[nodiscard]] ElementView view_if_any(const std::optional<TensorDesc>& tensor, const void* address);

/// The batch items, or the packed sequences.
[[nodiscard]] int64_t sequence_count(const AttentionProblem& problem);

/// Whether the queries' offsets are those of the keys too.
[[nodiscard]] bool keys_share_offsets(const AttentionProblem& problem);

/// Without `addresses`, these serve for planning only.
[[nodiscard]] Sequences sequences_of(const AttentionProblem& problem,
                                     const AttentionExtras<const void*>& addresses = {});
[[nodiscard]] ScoreTerms score_terms_of(const AttentionProblem& problem,
                                        const AttentionExtras<const void*>& addresses = {});
[[nodiscard]] Dropout dropout_of(const AttentionProblem& problem,
                                 const AttentionExtras<const void*>& addresses = {});

/// The layout, without an address, of the summary of a mask that is not empty.
[[nodiscard]] MaskSummary summary_of(const TensorDesc& mask, std::array<int64_t, 2> block);

}  // namespace foveal
