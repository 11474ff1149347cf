// Checks on a mask and its summary, for any operation. Each throws ErrorCode::invalid_argument.
#pragma once

#include "core/tensor_checks.hpp"

namespace foveal {

void check_mask_block(const TensorChecks& check, std::array<int64_t, 2> block);
void check_mask_type(const TensorChecks& check, const TensorDesc& mask);

/// mask_summary_for(), with messages in the name of another operation.
[[nodiscard]] TensorDesc checked_summary_for(const TensorChecks& check, const TensorDesc& mask,
                                             std::array<int64_t, 2> block);

/// `summary` is laid out as mask_summary_for() asks.
void check_mask_summary(const TensorChecks& check, const TensorDesc& mask,
                        std::array<int64_t, 2> block, const TensorDesc& summary);

}  // namespace foveal
