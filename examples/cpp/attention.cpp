// Both passes of attention, planned once. `attention cuda` runs on the first GPU.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <foveal/backward.hpp>
#include <vector>

#ifdef WITH_CUDA
#include <cuda_runtime_api.h>
#define CUDA(call) require((call) == cudaSuccess, #call " failed")
#else
#define CUDA(call) require(false, "This program was built without the CUDA toolkit.")
#endif

namespace {

constexpr int kTokens = 256, kDim = 64, kElements = kTokens * kDim;
constexpr size_t kTensorBytes = kElements * sizeof(uint16_t);

bool on_gpu = false;

void require(bool condition, const char* otherwise) {
  if (!condition) throw std::runtime_error(otherwise);
}

/// On the device, until the program ends.
void* allocate(size_t bytes) {
  void* memory = on_gpu ? nullptr : std::malloc(bytes);
  if (on_gpu) CUDA(cudaMalloc(&memory, bytes));
  return memory;
}

void copy_tensor(void* to, const void* from) {
  if (on_gpu) {
    CUDA(cudaMemcpy(to, from, kTensorBytes, cudaMemcpyDefault));
  } else {
    std::memcpy(to, from, kTensorBytes);
  }
}

/// Of bfloat16 numbers from 0.5 to 2, with either sign.
void* random_tensor() {
  static uint32_t state = 1;
  std::vector<uint16_t> bits(kElements);
  for (uint16_t& number : bits) {
    state = state * 1664525 + 1013904223;
    number = 0x3F00 | (state >> 16 & 0x80FF);
  }
  void* tensor = allocate(kTensorBytes);
  copy_tensor(tensor, bits.data());
  return tensor;
}

std::vector<double> read(const void* tensor) {
  std::vector<uint16_t> bits(kElements);
  copy_tensor(bits.data(), tensor);
  std::vector<double> numbers(kElements);
  for (int i = 0; i < kElements; ++i) numbers[i] = std::bit_cast<float>(uint32_t{bits[i]} << 16);
  return numbers;
}

void compare(const char* name, const void* tensor, const std::vector<double>& expected) {
  const std::vector<double> found = read(tensor);
  double errors = 0, squares = 0;
  for (int i = 0; i < kElements; ++i) {
    errors += std::pow(found[i] - expected[i], 2);
    squares += std::pow(expected[i], 2);
  }
  const double error = std::sqrt(errors / squares);
  std::printf("%s: an error of %.2f%%\n", name, 100 * error);
  require(error < 0.02, "That is more than `balanced` promises.");
}

void compare_with_plain_loops(const foveal::BackwardBuffers& buffers) {
  const auto q = read(buffers.forward.query), k = read(buffers.forward.key);
  const auto v = read(buffers.forward.value), d_out = read(buffers.output_gradient);
  std::vector<double> out(kElements), d_v(kElements), weights(kTokens);
  for (int i = 0; i < kTokens; ++i) {
    double total = 0;
    for (int j = 0; j < kTokens; ++j) {
      double score = 0;
      for (int d = 0; d < kDim; ++d) score += q[i * kDim + d] * k[j * kDim + d];
      total += weights[j] = std::exp(score / std::sqrt(kDim));
    }
    for (int j = 0; j < kTokens; ++j) {
      for (int d = 0; d < kDim; ++d) {
        out[i * kDim + d] += weights[j] / total * v[j * kDim + d];
        d_v[j * kDim + d] += weights[j] / total * d_out[i * kDim + d];
      }
    }
  }
  compare("The output", buffers.forward.output, out);
  compare("V's gradient", buffers.value_gradient, d_v);
}

}  // namespace

int main(int argc, char** argv) try {
  on_gpu = argc > 1;
  require(!on_gpu || std::strcmp(argv[1], "cuda") == 0, "Usage: attention [cuda]");

  const foveal::TensorDesc tensor{
      .dtype = foveal::DType::bfloat16,
      .device = {on_gpu ? foveal::DeviceKind::cuda : foveal::DeviceKind::cpu},
      .shape = {1, 1, kTokens, kDim},
      .strides = {kElements, kElements, kDim, 1}};
  const foveal::AttentionPlan forward({.query = tensor,
                                       .key = tensor,
                                       .value = tensor,
                                       .output = tensor,
                                       .precision = foveal::Precision::balanced,
                                       .with_lse = true,
                                       .with_backward = true});
  const foveal::BackwardPlan backward({.forward = forward.problem(),
                                       .output_gradient = tensor,
                                       .query_gradient = tensor,
                                       .key_gradient = tensor,
                                       .value_gradient = tensor});

  void* workspace = allocate(std::max(forward.workspace_bytes(), backward.workspace_bytes()));
  const foveal::BackwardBuffers buffers{
      .forward = {.query = random_tensor(),
                  .key = random_tensor(),
                  .value = random_tensor(),
                  .output = allocate(kTensorBytes),
                  .lse = static_cast<float*>(allocate(kTokens * sizeof(float))),
                  .workspace = workspace},
      .output_gradient = random_tensor(),
      .query_gradient = allocate(kTensorBytes),
      .key_gradient = allocate(kTensorBytes),
      .value_gradient = allocate(kTensorBytes),
      .workspace = workspace};
  forward.run(buffers.forward);
  backward.run(buffers);

  std::printf("Ran %s and %s\n", std::string(forward.kernel()).c_str(),
              std::string(backward.kernel()).c_str());
  compare_with_plain_loops(buffers);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
