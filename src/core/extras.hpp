// The optional tensors of a call, as a table.
#pragma once

#include <array>

#include "foveal/attention.hpp"

namespace foveal {

/// The axes along which a tensor has the batch items and the heads, unless it broadcasts there.
struct HeadAxes {
  size_t item = 0, head = 1;
};

/// For a tensor that every batch item reads whole.
inline constexpr size_t kNoAxis = 4;

inline constexpr HeadAxes kTableAxes{.item = 2, .head = 3};

struct Extra {
  const char* name;  ///< As messages give it.
  std::optional<TensorDesc> AttentionExtras<std::optional<TensorDesc>>::* tensor;
  const void* AttentionExtras<const void*>::* address;
  HeadAxes axes;
};

#define FOVEAL_EXTRA(name, member, ...)                        \
  Extra {                                                      \
    name, &AttentionExtras<std::optional<TensorDesc>>::member, \
        &AttentionExtras<const void*>::member, __VA_ARGS__     \
  }
inline constexpr std::array kExtras{
    FOVEAL_EXTRA("mask", mask),
    FOVEAL_EXTRA("bias", bias),
    FOVEAL_EXTRA("mask_summary", mask_summary),
    FOVEAL_EXTRA("key_lengths", key_lengths, {.item = 3}),
    FOVEAL_EXTRA("cu_seqlens_q", query_offsets),
    FOVEAL_EXTRA("cu_seqlens_k", key_offsets),
    FOVEAL_EXTRA("alibi_slopes", alibi_slopes, kTableAxes),
    FOVEAL_EXTRA("sinks", sinks, kTableAxes),
    FOVEAL_EXTRA("q_scale", query_scale, kTableAxes),
    FOVEAL_EXTRA("k_scale", key_scale, kTableAxes),
    FOVEAL_EXTRA("v_scale", value_scale, kTableAxes),
    FOVEAL_EXTRA("dropout_state", dropout_state),
    FOVEAL_EXTRA("key_starts", key_starts, {.item = 3}),
    FOVEAL_EXTRA("cache_index", cache_index, {.item = 3}),
    FOVEAL_EXTRA("page_table", page_table, {.item = 2}),
    FOVEAL_EXTRA("k_coefficients", key_coefficients),
    FOVEAL_EXTRA("v_coefficients", value_coefficients),
};
#undef FOVEAL_EXTRA

}  // namespace foveal
