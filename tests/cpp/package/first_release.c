// Compiles only if foveal.h is strict C99, and its fields and constants are still where programs
// built against the first release expect them. Later releases may only add to this file.
#include <foveal/foveal.h>

#define HOLDS(name, condition) typedef char name##_stays[(condition) ? 1 : -1]
#define FIELD(type, field, word) \
  HOLDS(type##_##field, offsetof(foveal_##type, field) == sizeof(uint64_t) * (word))
#define CONSTANT(name, value) HOLDS(name, FOVEAL_##name == (value))

// A field that is added or removed before the last moves it.
FIELD(tensor, device_index, 10);
FIELD(resources, workspace_bytes, 3);
FIELD(attention_args, cpu_threads, 44);
FIELD(backward_args, kernel, 15);
FIELD(merge_args, cpu_threads, 6);
FIELD(merge_backward_args, cpu_threads, 8);
FIELD(summarize_mask_args, cpu_threads, 5);
FIELD(groups, per_thread, 3);
FIELD(to_int8_args, cpu_threads, 8);
FIELD(from_int8_args, cpu_threads, 5);
FIELD(to_fp8_args, cpu_threads, 6);
FIELD(per_channel_args, cpu_threads, 3);
FIELD(normalize_args, cpu_threads, 5);
FIELD(fp8_convert_args, cpu_threads, 14);
FIELD(fp8_transpose_args, cpu_threads, 5);
FIELD(fp8_layer_norm_args, cpu_threads, 13);
FIELD(fp8_layer_norm_backward_args, cpu_threads, 11);
FIELD(fp8_update_scales_args, cpu_threads, 10);
FIELD(fp8_gemm_args, cpu_threads, 17);

// The last of each kind.
CONSTANT(INTERNAL_ERROR, 6);
CONSTANT(INT8, 9);
CONSTANT(CUDA, 1);
CONSTANT(FAST, 2);
CONSTANT(ANCHOR_BOTTOM_RIGHT, 2);
CONSTANT(PER_THREAD_KEY, 2);
CONSTANT(INT8_TRITON, 1);
CONSTANT(FP8_TOKEN_MULTIPLE, 64);
CONSTANT(ACTIVATION_GELU_GRADIENT, 2);
CONSTANT(AMAX_MOST_RECENT, 1);
