// The optional tensors of a call, as a table.
#pragma once

#include <array>

#include "foveal/attention.hpp"

namespace foveal {

struct Extra {
  const char* name;  ///< As messages give it.
  std::optional<TensorDesc> AttentionExtras<std::optional<TensorDesc>>::* tensor;
  const void* AttentionExtras<const void*>::* address;
};

#define FOVEAL_EXTRA(name, member)                             \
  Extra {                                                      \
    name, &AttentionExtras<std::optional<TensorDesc>>::member, \
        &AttentionExtras<const void*>::member                  \
  }
inline constexpr std::array kExtras{
    FOVEAL_EXTRA("mask", mask),
    FOVEAL_EXTRA("bias", bias),
    FOVEAL_EXTRA("mask_summary", mask_summary),
    FOVEAL_EXTRA("key_lengths", key_lengths),
    FOVEAL_EXTRA("cu_seqlens_q", query_offsets),
    FOVEAL_EXTRA("cu_seqlens_k", key_offsets),
    FOVEAL_EXTRA("alibi_slopes", alibi_slopes),
    FOVEAL_EXTRA("sinks", sinks),
    FOVEAL_EXTRA("q_scale", query_scale),
    FOVEAL_EXTRA("k_scale", key_scale),
    FOVEAL_EXTRA("v_scale", value_scale),
    FOVEAL_EXTRA("dropout_state", dropout_state),
};
#undef FOVEAL_EXTRA

}  // namespace foveal
