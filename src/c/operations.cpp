// The C functions for the operations that need no plan.
#include <vector>

#include "c/arguments.hpp"
#include "common/merge_rows.hpp"
#include "foveal/gemm.hpp"
#include "foveal/mask.hpp"
#include "foveal/merge.hpp"
#include "foveal/quantize.hpp"

namespace foveal::c {
namespace {

static_assert(FOVEAL_FP8_TOKEN_MULTIPLE == quantize::kFp8TokenMultiple);

/// Calls body(args, resources_for), where resources_for(bytes) gives the Resources of a call that
/// needs so much workspace.
template <class Args, class Body>
foveal_status operation(const char* function, const Args* given, const foveal_resources* resources,
                        const Body& body) {
  return guarded(function, [&] {
    const Args args = read("args", given);
    body(args, [&](size_t workspace_bytes = 0) {
      return resources_of(resources, workspace_bytes, integer(FIELD(cpu_threads)));
    });
  });
}

PartialResult result_of(Named<const foveal_tensor*> output, Named<const foveal_tensor*> lse) {
  const Tensor values = tensor_of(output), sums = tensor_of(lse);
  return {values.tensor, sums.tensor, values.data, sums.data};
}

template <class T>
const T& element(Named<const T*> array, size_t index) {
  return (&required(array.name, array.value))[index];
}

template <class Args>
std::vector<PartialResult> parts_of(const Args& args) {
  std::vector<PartialResult> parts(within(FIELD(parts), 1, MergeParts::kMaxCount));
  for (size_t i = 0; i < parts.size(); ++i) {
    parts[i] = result_of({concat("part_outputs[", i, "]").c_str(), element(FIELD(part_outputs), i)},
                         {concat("part_lses[", i, "]").c_str(), element(FIELD(part_lses), i)});
  }
  return parts;
}

quantize::Groups groups_of(const foveal_groups* given) {
  if (given == nullptr) return {};
  const foveal_groups args = read("groups", given);
  using enum quantize::PerThread;
  return {.block = unless_zero(args.block).value_or(quantize::Groups{}.block),
          .warp = unless_zero(args.warp),
          .per_thread = one_of(FIELD(per_thread), {none, query, key})};
}

foveal_status per_channel(const char* function, const foveal_per_channel_args* given,
                          const foveal_resources* resources,
                          void (*find)(const Input&, const Output&, const Resources&)) {
  return operation(function, given, resources, [&](const auto& args, const auto& resources_for) {
    const Input x = tensor_of(FIELD(x));
    find(x, tensor_of(FIELD(result)), resources_for(quantize::workspace_bytes(x.tensor)));
  });
}

fp8::Activation activation_of(Named<int64_t> field) {
  using enum fp8::Activation;
  return one_of(field, {none, gelu, gelu_gradient});
}

template <class Args>
fp8::Scaling scaling_of(const Args& args) {
  return {tensor_if_any(FIELD(scale)), tensor_if_any(FIELD(amax))};
}

template <class Args>
fp8::Normalization normalization_of(const Args& args) {
  return {tensor_of(FIELD(x)), tensor_of(FIELD(weight)), flag(FIELD(zero_centered_gamma)),
          integer(FIELD(sm_margin))};
}

fp8::Conversion call_of(const foveal_fp8_convert_args& args) {
  return {.x = tensor_of(FIELD(x)),
          .descale = tensor_if_any(FIELD(descale)),
          .bias = tensor_if_any(FIELD(bias)),
          .addend = tensor_if_any(FIELD(addend)),
          .activation = activation_of(FIELD(activation)),
          .gelu_input = tensor_if_any(FIELD(gelu_input)),
          .infinity_as_nan = flag(FIELD(infinity_as_nan)),
          .scaling = scaling_of(args),
          .result = tensor_if_any(FIELD(result)),
          .transposed = tensor_if_any(FIELD(transposed)),
          .column_sums = tensor_if_any(FIELD(column_sums)),
          .pre_activation = tensor_if_any(FIELD(pre_activation))};
}

fp8::Transposition call_of(const foveal_fp8_transpose_args& args) {
  return {.x = tensor_of(FIELD(x)),
          .descale = tensor_if_any(FIELD(descale)),
          .transposed = tensor_of(FIELD(transposed)),
          .column_sums = tensor_if_any(FIELD(column_sums))};
}

fp8::LayerNorm call_of(const foveal_fp8_layer_norm_args& args) {
  return {.norm = normalization_of(args),
          .bias = tensor_if_any(FIELD(bias)),
          .eps = if_given(args.eps).value_or(fp8::LayerNorm{}.eps),
          .infinity_as_nan = flag(FIELD(infinity_as_nan)),
          .scaling = scaling_of(args),
          .result = tensor_of(FIELD(result)),
          .mean = tensor_of(FIELD(mean)),
          .rstd = tensor_of(FIELD(rstd))};
}

fp8::LayerNormBackward call_of(const foveal_fp8_layer_norm_backward_args& args) {
  return {.norm = normalization_of(args),
          .result_gradient = tensor_of(FIELD(result_gradient)),
          .mean = tensor_of(FIELD(mean)),
          .rstd = tensor_of(FIELD(rstd)),
          .x_gradient = tensor_of(FIELD(x_gradient)),
          .weight_gradient = tensor_of(FIELD(weight_gradient)),
          .bias_gradient = tensor_of(FIELD(bias_gradient))};
}

fp8::ScaleUpdate call_of(const foveal_fp8_update_scales_args& args) {
  return {.amax_history = tensor_of(FIELD(amax_history)),
          .scale = tensor_of(FIELD(scale)),
          .descale = tensor_of(FIELD(descale)),
          .format = args.format != 0 ? dtype_of(FIELD(format)) : fp8::ScaleUpdate{}.format,
          .margin = integer(FIELD(margin)),
          .rule = one_of(FIELD(rule), {fp8::AmaxRule::largest, fp8::AmaxRule::most_recent}),
          .power_of_two = !flag(FIELD(unrounded)),
          .amax = tensor_if_any(FIELD(amax)),
          .keep_descale = tensor_if_any(FIELD(keep_descale))};
}

fp8::Gemm call_of(const foveal_fp8_gemm_args& args) {
  return {.a = tensor_of(FIELD(a)),
          .b = tensor_of(FIELD(b)),
          .a_descale = tensor_if_any(FIELD(a_descale)),
          .b_descale = tensor_if_any(FIELD(b_descale)),
          .bias = tensor_if_any(FIELD(bias)),
          .accumulate = flag(FIELD(accumulate)),
          .activation = activation_of(FIELD(activation)),
          .gelu_input = tensor_if_any(FIELD(gelu_input)),
          .split_accumulator = flag(FIELD(split_accumulator)),
          .tf32 = flag(FIELD(tf32)),
          .scaling = scaling_of(args),
          .result = tensor_of(FIELD(result)),
          .pre_activation = tensor_if_any(FIELD(pre_activation)),
          .column_sums = tensor_if_any(FIELD(column_sums)),
          .a_sums = tensor_if_any(FIELD(a_sums))};
}

template <class Args>
foveal_status fp8_workspace(const char* function, const Args* args, uint64_t* bytes) {
  return guarded(function, [&] {
    required("bytes", bytes) = fp8::workspace_bytes(call_of(read("args", args)));
  });
}

template <class Args, class Call>
foveal_status fp8_operation(const char* function, const Args* given,
                            const foveal_resources* resources,
                            void (*run)(const Call&, const Resources&)) {
  return operation(function, given, resources, [&](const Args& args, const auto& resources_for) {
    const Call call = call_of(args);
    if constexpr (requires { fp8::workspace_bytes(call); }) {
      run(call, resources_for(fp8::workspace_bytes(call)));
    } else {
      run(call, resources_for());
    }
  });
}

}  // namespace
}  // namespace foveal::c

using namespace foveal;
using namespace foveal::c;

foveal_status foveal_merge(const foveal_merge_args* args, const foveal_resources* resources) {
  return operation(__func__, args, resources, [](const auto& args, const auto& resources_for) {
    const Output output = tensor_of(FIELD(output));
    const Resources given = resources_for();
    merge(parts_of(args), output.tensor, output.data, args.lse, given.cpu_threads, given.stream);
  });
}

foveal_status foveal_merge_backward(const foveal_merge_backward_args* args,
                                    const foveal_resources* resources) {
  return operation(__func__, args, resources, [](const auto& args, const auto& resources_for) {
    const std::vector<PartialResult> parts = parts_of(args);
    std::vector<PartialGradients> gradients(parts.size());
    for (size_t i = 0; i < parts.size(); ++i)
      gradients[i] = {element(FIELD(part_output_gradients), i),
                      element(FIELD(part_lse_gradients), i)};
    const Resources given = resources_for();
    merge_backward(parts, result_of(FIELD(output_gradient), FIELD(lse_gradient)), gradients,
                   given.cpu_threads, given.stream);
  });
}

foveal_status foveal_mask_summary_words(const foveal_summarize_mask_args* args, int64_t* words) {
  return operation(__func__, args, nullptr, [&](const auto& args, const auto& /*resources_for*/) {
    required("words", words) =
        mask_summary_for(tensor_of(FIELD(mask)).tensor, mask_block_of(args)).dim();
  });
}

foveal_status foveal_summarize_mask(const foveal_summarize_mask_args* args,
                                    const foveal_resources* resources) {
  return operation(__func__, args, resources, [](const auto& args, const auto& resources_for) {
    const Tensor mask = tensor_of(FIELD(mask)), summary = tensor_of(FIELD(summary));
    const Resources given = resources_for();
    summarize_mask(mask.tensor, mask.data, mask_block_of(args), summary.tensor, summary.data,
                   given.cpu_threads, given.stream);
  });
}

foveal_status foveal_quantize_workspace(const foveal_tensor* x, uint64_t* bytes) {
  return guarded(__func__, [&] {
    required("bytes", bytes) = quantize::workspace_bytes(tensor_of({"x", x}).tensor);
  });
}

foveal_status foveal_scale_count(const foveal_groups* groups, int64_t tokens, int64_t* count) {
  return guarded(__func__, [&] {
    required("count", count) = quantize::scale_count(groups_of(groups), tokens);
  });
}

foveal_status foveal_to_int8(const foveal_to_int8_args* args, const foveal_resources* resources) {
  return operation(__func__, args, resources, [](const auto& args, const auto& resources_for) {
    using enum quantize::Int8Rule;
    const quantize::Int8Options options{
        .groups = groups_of(args.groups),
        .mean = tensor_if_any(FIELD(mean)),
        .multiplier = if_given(args.multiplier).value_or(quantize::Int8Options{}.multiplier),
        .rule = one_of(FIELD(rule), {nearest_even, triton})};
    quantize::to_int8(tensor_of(FIELD(x)), options, tensor_of(FIELD(codes)),
                      tensor_of(FIELD(scales)), resources_for());
  });
}

foveal_status foveal_from_int8(const foveal_from_int8_args* args,
                               const foveal_resources* resources) {
  return operation(__func__, args, resources, [](const auto& args, const auto& resources_for) {
    quantize::from_int8(tensor_of(FIELD(codes)), tensor_of(FIELD(scales)), groups_of(args.groups),
                        tensor_of(FIELD(result)), resources_for());
  });
}

foveal_status foveal_to_fp8(const foveal_to_fp8_args* args, const foveal_resources* resources) {
  return operation(__func__, args, resources, [](const auto& args, const auto& resources_for) {
    const Input x = tensor_of(FIELD(x));
    quantize::to_fp8(x, args.largest_code, tensor_of(FIELD(codes)), tensor_of(FIELD(scales)),
                     tensor_if_any(FIELD(mean)),
                     resources_for(quantize::workspace_bytes(x.tensor)));
  });
}

foveal_status foveal_token_mean(const foveal_per_channel_args* args,
                                const foveal_resources* resources) {
  return per_channel(__func__, args, resources, quantize::token_mean);
}

foveal_status foveal_power_of_two_scales(const foveal_per_channel_args* args,
                                         const foveal_resources* resources) {
  return per_channel(__func__, args, resources, quantize::power_of_two_scales);
}

foveal_status foveal_normalize(const foveal_normalize_args* args,
                               const foveal_resources* resources) {
  return operation(__func__, args, resources, [](const auto& args, const auto& resources_for) {
    quantize::normalize(tensor_of(FIELD(x)), tensor_if_any(FIELD(mean)),
                        tensor_if_any(FIELD(scales)), tensor_of(FIELD(result)), resources_for());
  });
}

foveal_status foveal_fp8_convert_workspace(const foveal_fp8_convert_args* args, uint64_t* bytes) {
  return fp8_workspace(__func__, args, bytes);
}

foveal_status foveal_fp8_convert(const foveal_fp8_convert_args* args,
                                 const foveal_resources* resources) {
  return fp8_operation(__func__, args, resources, fp8::convert);
}

foveal_status foveal_fp8_transpose_workspace(const foveal_fp8_transpose_args* args,
                                             uint64_t* bytes) {
  return fp8_workspace(__func__, args, bytes);
}

foveal_status foveal_fp8_transpose(const foveal_fp8_transpose_args* args,
                                   const foveal_resources* resources) {
  return fp8_operation(__func__, args, resources, fp8::transpose);
}

foveal_status foveal_fp8_layer_norm(const foveal_fp8_layer_norm_args* args,
                                    const foveal_resources* resources) {
  return fp8_operation(__func__, args, resources, fp8::layer_norm);
}

foveal_status foveal_fp8_layer_norm_backward_workspace(
    const foveal_fp8_layer_norm_backward_args* args, uint64_t* bytes) {
  return fp8_workspace(__func__, args, bytes);
}

foveal_status foveal_fp8_layer_norm_backward(const foveal_fp8_layer_norm_backward_args* args,
                                             const foveal_resources* resources) {
  return fp8_operation(__func__, args, resources, fp8::layer_norm_backward);
}

foveal_status foveal_fp8_update_scales(const foveal_fp8_update_scales_args* args,
                                       const foveal_resources* resources) {
  return fp8_operation(__func__, args, resources, fp8::update_scales);
}

foveal_status foveal_fp8_gemm_workspace(const foveal_fp8_gemm_args* args, uint64_t* bytes) {
  return fp8_workspace(__func__, args, bytes);
}

foveal_status foveal_fp8_gemm(const foveal_fp8_gemm_args* args, const foveal_resources* resources) {
  return fp8_operation(__func__, args, resources, fp8::gemm);
}
