// The C interface, in C99. Each call and field means what its namesake in the C++ headers does.
//
// Programs built against this header work with every later library, because:
// - Every struct starts with `size`, which must be its sizeof. Start from zeros: a field that is 0
//   or NULL is absent, or has its default. A number for which 0 has a meaning goes by address.
// - Fields are 8 bytes wide, and are only ever added at the end. The library takes those that an
//   older struct lacks as 0, and refuses a larger one unless all that it does not know is 0.
//
// A flag is 0 or 1. A call keeps no pointer to its arguments, and may come from any thread.
#ifndef FOVEAL_FOVEAL_H
#define FOVEAL_FOVEAL_H

#include <stddef.h>
#include <stdint.h>

#include "foveal/version.h"

#ifdef __GNUC__
#define FOVEAL_API __attribute__((visibility("default")))
#else
#define FOVEAL_API
#endif

#ifdef __cplusplus
extern "C" {
#endif

// Versions and errors

/// The FOVEAL_VERSION of the library that is loaded.
FOVEAL_API int64_t foveal_version(void);

/// Later versions may add failures.
typedef int32_t foveal_status;
enum {
  FOVEAL_OK = 0,
  FOVEAL_INVALID_ARGUMENT = 1,     ///< The call has no meaning, on any device.
  FOVEAL_UNSUPPORTED = 2,          ///< No kernel can run it here, or it needs a later library.
  FOVEAL_BACKEND_ERROR = 3,        ///< The CUDA driver, NVRTC or cuBLASLt is missing, or failed.
  FOVEAL_WORKSPACE_TOO_SMALL = 4,  ///< Nothing was written.
  FOVEAL_OUT_OF_MEMORY = 5,        ///< On the host.
  FOVEAL_INTERNAL_ERROR = 6
};

/// The message of this thread's last failure, until its next one; "" if there was none.
FOVEAL_API const char* foveal_last_error(void);

// Tensors and resources

enum {
  FOVEAL_FLOAT16 = 1,
  FOVEAL_BFLOAT16 = 2,
  FOVEAL_FLOAT32 = 3,
  FOVEAL_FLOAT8_E4M3FN = 4,
  FOVEAL_FLOAT8_E5M2 = 5,
  FOVEAL_BOOL = 6,  ///< One byte each.
  FOVEAL_INT32 = 7,
  FOVEAL_INT64 = 8,
  FOVEAL_INT8 = 9
};

enum { FOVEAL_CPU = 0, FOVEAL_CUDA = 1 };

typedef struct foveal_tensor {
  uint64_t size;
  /// The first element. An input's is only read. Where attention is only planned or asked about, it
  /// may be NULL, which stands for an address that is a multiple of 16.
  void* data;
  int64_t dtype;
  int64_t rank;      ///< 0 to 4. Where a call takes more axes, the leading ones have 1 element.
  int64_t shape[4];  ///< The first `rank`. The others stay 0.
  const int64_t* strides;  ///< [rank], in elements; contiguous if NULL. 0 broadcasts an input.
  int64_t device;          ///< FOVEAL_CPU or FOVEAL_CUDA.
  int64_t device_index;
} foveal_tensor;

/// A call that needs neither a stream nor a workspace may be given NULL.
typedef struct foveal_resources {
  uint64_t size;
  void* stream;     ///< A cudaStream_t of the tensors' GPU. Unused on a CPU.
  void* workspace;  ///< Scratch on the tensors' device, at a multiple of 16 bytes.
  uint64_t workspace_bytes;
} foveal_resources;

// Attention: see attention.hpp

enum { FOVEAL_EXACT = 0, FOVEAL_BALANCED = 1, FOVEAL_FAST = 2 };

enum { FOVEAL_ANCHOR_EITHER = 0, FOVEAL_ANCHOR_TOP_LEFT = 1, FOVEAL_ANCHOR_BOTTOM_RIGHT = 2 };

typedef struct foveal_attention_args {
  uint64_t size;
  /// Required: [batch, heads, tokens, dim]. Fewer heads in key and value mean GQA.
  const foveal_tensor *query, *key, *value, *output;
  int64_t precision;
  const double* scale;  ///< 1 / sqrt(dim) if NULL.

  int64_t causal;           ///< Flag.
  int64_t anchor;           ///< Of the diagonal, for `causal`, a window and ALiBi.
  int64_t diagonal_offset;  ///< With FOVEAL_ANCHOR_TOP_LEFT: query i is level with key i + this.
  const int64_t *window_left, *window_right;

  /// These broadcast to [batch, heads, queries, keys]. A mask is boolean (true keeps) or added.
  const foveal_tensor *mask, *bias;
  int64_t mask_block_queries, mask_block_keys;  ///< That one mask element covers; 1 by default.
  const foveal_tensor* mask_summary;            ///< From foveal_summarize_mask().
  int64_t bias_before_scale;                    ///< Flag.
  double softcap;
  const foveal_tensor *alibi_slopes, *sinks;  ///< These broadcast to [sequences, heads].

  const foveal_tensor* key_lengths;  ///< [sequences]
  /// [sequences + 1]: where each of the sequences packed into a batch of 1 starts.
  const foveal_tensor *query_offsets, *key_offsets;

  const foveal_tensor *query_scale, *key_scale, *value_scale;  ///< Of FP8 inputs.

  double dropout;
  const foveal_tensor* dropout_state;  ///< int64 [2]: the seed and the offset.

  /// For caches, which have no backward pass.
  const foveal_tensor *key_starts, *cache_index, *page_table;
  const foveal_tensor *key_coefficients, *value_coefficients;

  /// Contiguous [batch, heads, queries], if wanted: each row's log-sum-exp and largest weight.
  float *lse, *peaks;
  int64_t with_lse, with_peaks;  ///< Flags that ask for them while there is no address yet.
  int64_t lse_only_merged;       ///< Flag: the log-sum-exp serves only foveal_merge().

  int64_t with_backward;              ///< Flag: chooses the kernel by the time of both passes.
  const char* kernel;                 ///< Forces one by name.
  int64_t whole_heads, unsplit_keys;  ///< Flags.
  const uint64_t* workspace_limit;
  int64_t cpu_threads;  ///< Every core by default, here and in all other calls.
} foveal_attention_args;

/// Plans the call, or finds its plan among the recent ones, and runs it.
FOVEAL_API foveal_status foveal_attention(const foveal_attention_args* args,
                                          const foveal_resources* resources);

/// What that call needs. It plans the call, and so may compile.
FOVEAL_API foveal_status foveal_attention_workspace(const foveal_attention_args* args,
                                                    uint64_t* bytes);

/// Enough for `largest`, and for every call that differs from it only by having fewer batch items,
/// sequences, queries or keys. Strides and addresses may differ too, but an axis along which a mask
/// or a bias broadcasts must still do so. Compiles nothing.
FOVEAL_API foveal_status foveal_attention_workspace_bound(const foveal_attention_args* largest,
                                                          uint64_t* bytes);

/// Succeeds if a kernel can run the call, and compiles nothing. `kernel` then gets its name, which
/// lasts as long as the process. `others` gets a line for each other kernel that says why it would
/// not run, and lasts until this thread's next explanation. Either may be NULL.
///
/// Only planning the call, as foveal_attention_workspace() does, shows that it can keep to a
/// `workspace_limit`. Neither this nor the bound does.
FOVEAL_API foveal_status foveal_attention_explain(const foveal_attention_args* args,
                                                  const char** kernel, const char** others);

/// A chosen, compiled kernel. Many threads may run one plan at once.
typedef struct foveal_attention_plan foveal_attention_plan;

FOVEAL_API foveal_status foveal_attention_plan_create(const foveal_attention_args* args,
                                                      foveal_attention_plan** plan);
FOVEAL_API foveal_status foveal_attention_plan_workspace(const foveal_attention_plan* plan,
                                                         uint64_t* bytes);
/// `args` must be the plan's but for the addresses of the data, which may not be less aligned. It
/// does not compile, synchronise or allocate on a GPU.
FOVEAL_API foveal_status foveal_attention_plan_run(const foveal_attention_plan* plan,
                                                   const foveal_attention_args* args,
                                                   const foveal_resources* resources);
/// Takes NULL too. Work that was launched on a stream is not affected.
FOVEAL_API void foveal_attention_plan_destroy(foveal_attention_plan* plan);

// The backward pass: see backward.hpp. The calls are as those of the forward pass.

typedef struct foveal_backward_args {
  uint64_t size;
  /// Required: as it ran, with its output and its lse, but without peaks or a workspace limit.
  const foveal_attention_args* forward;
  /// Required: the first is given, and the others are written.
  const foveal_tensor *output_gradient, *query_gradient, *key_gradient, *value_gradient;

  /// The rest are contiguous float32.
  const foveal_tensor* lse_gradient;                                    ///< Given.
  const foveal_tensor *bias_gradient, *mask_gradient, *sinks_gradient;  ///< Written.
  const foveal_tensor *score_amax, *weight_scale, *score_scale;         ///< For FP8.

  int64_t deterministic, merged;  ///< Flags.
  const char* kernel;
} foveal_backward_args;

typedef struct foveal_backward_plan foveal_backward_plan;

FOVEAL_API foveal_status foveal_backward(const foveal_backward_args* args,
                                         const foveal_resources* resources);
FOVEAL_API foveal_status foveal_backward_workspace(const foveal_backward_args* args,
                                                   uint64_t* bytes);
FOVEAL_API foveal_status foveal_backward_workspace_bound(const foveal_backward_args* largest,
                                                         uint64_t* bytes);
FOVEAL_API foveal_status foveal_backward_explain(const foveal_backward_args* args,
                                                 const char** kernel, const char** others);
FOVEAL_API foveal_status foveal_backward_plan_create(const foveal_backward_args* args,
                                                     foveal_backward_plan** plan);
FOVEAL_API foveal_status foveal_backward_plan_workspace(const foveal_backward_plan* plan,
                                                        uint64_t* bytes);
FOVEAL_API foveal_status foveal_backward_plan_run(const foveal_backward_plan* plan,
                                                  const foveal_backward_args* args,
                                                  const foveal_resources* resources);
FOVEAL_API void foveal_backward_plan_destroy(foveal_backward_plan* plan);

// Merging results over disjoint keys: see merge.hpp

typedef struct foveal_merge_args {
  uint64_t size;
  int64_t parts;
  /// Required: [parts] each. A log-sum-exp is float32 [batch, heads, queries].
  const foveal_tensor* const* part_outputs;
  const foveal_tensor* const* part_lses;
  const foveal_tensor* output;  ///< Required.
  float* lse;                   ///< Required, and contiguous.
  int64_t cpu_threads;
} foveal_merge_args;

FOVEAL_API foveal_status foveal_merge(const foveal_merge_args* args,
                                      const foveal_resources* resources);

/// All but cpu_threads are required.
typedef struct foveal_merge_backward_args {
  uint64_t size;
  int64_t parts;
  const foveal_tensor* const* part_outputs;
  const foveal_tensor* const* part_lses;
  const foveal_tensor *output_gradient, *lse_gradient;
  /// [parts] each: contiguous, with the shape and type of that part's tensor.
  void* const* part_output_gradients;
  float* const* part_lse_gradients;
  int64_t cpu_threads;
} foveal_merge_backward_args;

FOVEAL_API foveal_status foveal_merge_backward(const foveal_merge_backward_args* args,
                                               const foveal_resources* resources);

// Summaries of masks: see mask.hpp

typedef struct foveal_summarize_mask_args {
  uint64_t size;
  const foveal_tensor* mask;  ///< Required.
  int64_t mask_block_queries, mask_block_keys;
  const foveal_tensor* summary;  ///< int32 [words], on the mask's device.
  int64_t cpu_threads;
} foveal_summarize_mask_args;

/// Needs neither `summary` nor the mask's data.
FOVEAL_API foveal_status foveal_mask_summary_words(const foveal_summarize_mask_args* args,
                                                   int64_t* words);
FOVEAL_API foveal_status foveal_summarize_mask(const foveal_summarize_mask_args* args,
                                               const foveal_resources* resources);

// Quantisers: see quantize.hpp
//
// x is [batch, heads, tokens, dim], and a tensor with a number for each channel is [batch, heads,
// dim]. From here on, a tensor is required unless it is called optional.

/// For foveal_to_fp8(), foveal_token_mean() and foveal_power_of_two_scales().
FOVEAL_API foveal_status foveal_quantize_workspace(const foveal_tensor* x, uint64_t* bytes);

enum { FOVEAL_PER_THREAD_NONE = 0, FOVEAL_PER_THREAD_QUERY = 1, FOVEAL_PER_THREAD_KEY = 2 };

/// Which tokens of a head share an INT8 scale. NULL stands for the defaults.
typedef struct foveal_groups {
  uint64_t size;
  int64_t block;  ///< 64 tokens by default.
  int64_t warp;
  int64_t per_thread;
} foveal_groups;

/// The scales of one head.
FOVEAL_API foveal_status foveal_scale_count(const foveal_groups* groups, int64_t tokens,
                                            int64_t* count);

enum { FOVEAL_INT8_NEAREST_EVEN = 0, FOVEAL_INT8_TRITON = 1 };

typedef struct foveal_to_int8_args {
  uint64_t size;
  const foveal_tensor *x, *codes, *scales;
  const foveal_groups* groups;
  const foveal_tensor* mean;  ///< Optional, and subtracted first.
  const double* multiplier;   ///< 1 if NULL.
  int64_t rule;
  int64_t cpu_threads;
} foveal_to_int8_args;

FOVEAL_API foveal_status foveal_to_int8(const foveal_to_int8_args* args,
                                        const foveal_resources* resources);

typedef struct foveal_from_int8_args {
  uint64_t size;
  const foveal_tensor *codes, *scales, *result;
  const foveal_groups* groups;
  int64_t cpu_threads;
} foveal_from_int8_args;

FOVEAL_API foveal_status foveal_from_int8(const foveal_from_int8_args* args,
                                          const foveal_resources* resources);

/// foveal_to_fp8() pads the tokens to a multiple of this.
enum { FOVEAL_FP8_TOKEN_MULTIPLE = 64 };

typedef struct foveal_to_fp8_args {
  uint64_t size;
  const foveal_tensor *x, *codes, *scales;
  double largest_code;        ///< Required.
  const foveal_tensor* mean;  ///< Optional: found, written and subtracted first.
  int64_t cpu_threads;
} foveal_to_fp8_args;

FOVEAL_API foveal_status foveal_to_fp8(const foveal_to_fp8_args* args,
                                       const foveal_resources* resources);

typedef struct foveal_per_channel_args {
  uint64_t size;
  const foveal_tensor *x, *result;
  int64_t cpu_threads;
} foveal_per_channel_args;

FOVEAL_API foveal_status foveal_token_mean(const foveal_per_channel_args* args,
                                           const foveal_resources* resources);
FOVEAL_API foveal_status foveal_power_of_two_scales(const foveal_per_channel_args* args,
                                                    const foveal_resources* resources);

typedef struct foveal_normalize_args {
  uint64_t size;
  const foveal_tensor *x, *result;
  const foveal_tensor *mean, *scales;  ///< Optional.
  int64_t cpu_threads;
} foveal_normalize_args;

FOVEAL_API foveal_status foveal_normalize(const foveal_normalize_args* args,
                                          const foveal_resources* resources);

// FP8 operations: see fp8.hpp and gemm.hpp
//
// A descale, a scale and an amax are one float32 each. A query for a workspace takes the very
// arguments of its call, addresses included.

enum {
  FOVEAL_ACTIVATION_NONE = 0,
  FOVEAL_ACTIVATION_GELU = 1,
  FOVEAL_ACTIVATION_GELU_GRADIENT = 2
};

/// z = x * descale + bias + addend, and y is its activation. All tensors but x are optional.
typedef struct foveal_fp8_convert_args {
  uint64_t size;
  const foveal_tensor *x, *descale, *bias, *addend;
  int64_t activation;
  const foveal_tensor* gelu_input;
  int64_t infinity_as_nan;  ///< Flag.
  const foveal_tensor *scale, *amax;
  const foveal_tensor *result, *transposed, *column_sums, *pre_activation;
  int64_t cpu_threads;
} foveal_fp8_convert_args;

FOVEAL_API foveal_status foveal_fp8_convert_workspace(const foveal_fp8_convert_args* args,
                                                      uint64_t* bytes);
FOVEAL_API foveal_status foveal_fp8_convert(const foveal_fp8_convert_args* args,
                                            const foveal_resources* resources);

typedef struct foveal_fp8_transpose_args {
  uint64_t size;
  const foveal_tensor *x, *transposed;
  const foveal_tensor *descale, *column_sums;  ///< Optional.
  int64_t cpu_threads;
} foveal_fp8_transpose_args;

FOVEAL_API foveal_status foveal_fp8_transpose_workspace(const foveal_fp8_transpose_args* args,
                                                        uint64_t* bytes);
FOVEAL_API foveal_status foveal_fp8_transpose(const foveal_fp8_transpose_args* args,
                                              const foveal_resources* resources);

typedef struct foveal_fp8_layer_norm_args {
  uint64_t size;
  const foveal_tensor *x, *weight, *result, *mean, *rstd;
  const foveal_tensor *bias, *scale, *amax;      ///< Optional.
  const double* eps;                             ///< 1e-5 if NULL.
  int64_t zero_centered_gamma, infinity_as_nan;  ///< Flags.
  int64_t sm_margin;
  int64_t cpu_threads;
} foveal_fp8_layer_norm_args;

FOVEAL_API foveal_status foveal_fp8_layer_norm(const foveal_fp8_layer_norm_args* args,
                                               const foveal_resources* resources);

typedef struct foveal_fp8_layer_norm_backward_args {
  uint64_t size;
  const foveal_tensor *x, *weight, *result_gradient, *mean, *rstd;
  const foveal_tensor *x_gradient, *weight_gradient, *bias_gradient;
  int64_t zero_centered_gamma;  ///< Flag.
  int64_t sm_margin;
  int64_t cpu_threads;
} foveal_fp8_layer_norm_backward_args;

FOVEAL_API foveal_status foveal_fp8_layer_norm_backward_workspace(
    const foveal_fp8_layer_norm_backward_args* args, uint64_t* bytes);
FOVEAL_API foveal_status foveal_fp8_layer_norm_backward(
    const foveal_fp8_layer_norm_backward_args* args, const foveal_resources* resources);

enum { FOVEAL_AMAX_LARGEST = 0, FOVEAL_AMAX_MOST_RECENT = 1 };

typedef struct foveal_fp8_update_scales_args {
  uint64_t size;
  const foveal_tensor *amax_history, *scale, *descale;
  int64_t format;  ///< FOVEAL_FLOAT8_E4M3FN by default.
  int64_t margin;
  int64_t rule;
  int64_t unrounded;                         ///< Flag: otherwise scales are powers of two.
  const foveal_tensor *amax, *keep_descale;  ///< Optional.
  int64_t cpu_threads;
} foveal_fp8_update_scales_args;

FOVEAL_API foveal_status foveal_fp8_update_scales(const foveal_fp8_update_scales_args* args,
                                                  const foveal_resources* resources);

/// z = (a * a_descale) (b * b_descale) + bias, and y is its activation.
typedef struct foveal_fp8_gemm_args {
  uint64_t size;
  const foveal_tensor *a, *b, *result;  ///< The other tensors are optional.
  const foveal_tensor *a_descale, *b_descale, *bias;
  int64_t activation;
  const foveal_tensor* gelu_input;
  int64_t accumulate, split_accumulator, tf32;  ///< Flags.
  const foveal_tensor *scale, *amax;
  const foveal_tensor *pre_activation, *column_sums, *a_sums;
  int64_t cpu_threads;
} foveal_fp8_gemm_args;

FOVEAL_API foveal_status foveal_fp8_gemm_workspace(const foveal_fp8_gemm_args* args,
                                                   uint64_t* bytes);
FOVEAL_API foveal_status foveal_fp8_gemm(const foveal_fp8_gemm_args* args,
                                         const foveal_resources* resources);

#ifdef __cplusplus
}
#endif

#endif
