// The size that each struct had when it was first released. No program has a smaller one.
#pragma once

#include "foveal/foveal.h"

namespace foveal::c {

template <class Struct>
struct FirstSize;

#define FIRST_SIZE(name, fields)                                    \
  template <>                                                       \
  struct FirstSize<foveal_##name> {                                 \
    static constexpr uint64_t kBytes = sizeof(uint64_t) * (fields); \
  }

FIRST_SIZE(tensor, 11);
FIRST_SIZE(resources, 4);
FIRST_SIZE(attention_args, 45);
FIRST_SIZE(backward_args, 16);
FIRST_SIZE(merge_args, 7);
FIRST_SIZE(merge_backward_args, 9);
FIRST_SIZE(summarize_mask_args, 6);
FIRST_SIZE(groups, 4);
FIRST_SIZE(to_int8_args, 9);
FIRST_SIZE(from_int8_args, 6);
FIRST_SIZE(to_fp8_args, 7);
FIRST_SIZE(per_channel_args, 4);
FIRST_SIZE(normalize_args, 6);
FIRST_SIZE(fp8_convert_args, 15);
FIRST_SIZE(fp8_transpose_args, 6);
FIRST_SIZE(fp8_layer_norm_args, 14);
FIRST_SIZE(fp8_layer_norm_backward_args, 12);
FIRST_SIZE(fp8_update_scales_args, 11);
FIRST_SIZE(fp8_gemm_args, 18);
#undef FIRST_SIZE

}  // namespace foveal::c
