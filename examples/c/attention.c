// Causal attention at several lengths, as an inference engine runs it: in one workspace, sized
// beforehand for the longest. `attention cuda` runs on the first GPU.
#include <foveal/foveal.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { HEADS = 2, MAX_TOKENS = 400, DIM = 64, ELEMENTS = MAX_TOKENS * HEADS * DIM };

// bfloat16 [tokens, heads, dim]
static uint16_t q[ELEMENTS], k[ELEMENTS], v[ELEMENTS], out[ELEMENTS];
static int on_gpu;
static void* stream;

static void require(int condition, const char* otherwise) {
  if (condition) return;
  fprintf(stderr, "%s\n", otherwise);
  exit(1);
}

static void check(foveal_status status) { require(status == FOVEAL_OK, foveal_last_error()); }

#ifdef WITH_CUDA
#include <cuda_runtime_api.h>
#define CUDA(call) require((call) == cudaSuccess, #call " failed")
#else
#define CUDA(call) require(0, "This program was built without the CUDA toolkit.")
#endif

static void* allocate(size_t bytes) {
  void* memory = on_gpu ? NULL : malloc(bytes);
  if (on_gpu) CUDA(cudaMalloc(&memory, bytes));
  return memory;
}

static void copy(void* to, const void* from, size_t bytes) {
  if (on_gpu) {
    CUDA(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream));
    CUDA(cudaStreamSynchronize(stream));
  } else {
    memcpy(to, from, bytes);
  }
}

/// A tensor on the device, with random values that are left in `values` too.
static foveal_tensor random_tensor(uint16_t* values) {
  static const int64_t strides[] = {ELEMENTS, DIM, HEADS * DIM, 1};
  static uint32_t state = 1;
  for (int i = 0; i < ELEMENTS; ++i) {
    state = state * 1664525 + 1013904223;
    values[i] = (uint16_t)(0x3F00 | (state >> 16 & 0x80FF));  // From 0.5 to 2, with either sign.
  }
  const foveal_tensor tensor = {.size = sizeof(foveal_tensor),
                                .data = allocate(sizeof(q)),
                                .dtype = FOVEAL_BFLOAT16,
                                .rank = 4,
                                .shape = {1, HEADS, MAX_TOKENS, DIM},
                                .strides = strides,
                                .device = on_gpu ? FOVEAL_CUDA : FOVEAL_CPU};
  copy(tensor.data, values, sizeof(q));
  return tensor;
}

static double at(const uint16_t* values, int token, int head, int channel) {
  const uint32_t bits = (uint32_t)values[(token * HEADS + head) * DIM + channel] << 16;
  float number;
  memcpy(&number, &bits, sizeof(number));
  return number;
}

/// Of `out`, relative to a plain loop.
static double error_of_output(int tokens) {
  double errors = 0, squares = 0;
  for (int head = 0; head < HEADS; ++head) {
    for (int query = 0; query < tokens; ++query) {
      double sums[DIM] = {0}, total = 0;
      for (int key = 0; key <= query; ++key) {
        double score = 0;
        for (int d = 0; d < DIM; ++d) score += at(q, query, head, d) * at(k, key, head, d);
        const double weight = exp(score / sqrt(DIM));
        total += weight;
        for (int d = 0; d < DIM; ++d) sums[d] += weight * at(v, key, head, d);
      }
      for (int d = 0; d < DIM; ++d) {
        errors += pow(at(out, query, head, d) - sums[d] / total, 2);
        squares += pow(sums[d] / total, 2);
      }
    }
  }
  return sqrt(errors / squares);
}

int main(int argc, char** argv) {
  on_gpu = argc > 1;
  require(!on_gpu || strcmp(argv[1], "cuda") == 0, "Usage: attention [cuda]");
  if (on_gpu) CUDA(cudaStreamCreate((cudaStream_t*)&stream));

  foveal_tensor query = random_tensor(q), key = random_tensor(k), value = random_tensor(v);
  foveal_tensor output = random_tensor(out);
  const foveal_attention_args args = {.size = sizeof(args),
                                      .query = &query,
                                      .key = &key,
                                      .value = &value,
                                      .output = &output,
                                      .precision = FOVEAL_FAST,
                                      .causal = 1};
  foveal_resources resources = {.size = sizeof(resources), .stream = stream};
  check(foveal_attention_workspace_bound(&args, &resources.workspace_bytes));
  resources.workspace = allocate(resources.workspace_bytes);

  for (int tokens = 4; tokens <= MAX_TOKENS; tokens *= 10) {
    query.shape[2] = key.shape[2] = value.shape[2] = output.shape[2] = tokens;
    const char* kernel = NULL;
    check(foveal_attention_explain(&args, &kernel, NULL));
    check(foveal_attention(&args, &resources));

    copy(out, output.data, sizeof(out));
    const double error = error_of_output(tokens);
    printf("%3d tokens on %s: an error of %.2f%%\n", tokens, kernel, 100 * error);
    require(error < 0.05, "That is more than `fast` promises.");
  }
  return 0;
}
