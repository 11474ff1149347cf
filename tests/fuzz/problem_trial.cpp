#include "problem_trial.hpp"

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <limits>
#include <vector>

#include "foveal/foveal.h"

namespace foveal::fuzz {
namespace {

constexpr int64_t kMost = std::numeric_limits<int64_t>::max();
constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kRunBytes = 1 << 21;

/// Past their end the bytes are zeros, which choose a plain, valid call.
class Choices {
 public:
  explicit Choices(std::span<const uint8_t> bytes) : bytes_(bytes) {}

  int64_t byte() { return next_ < bytes_.size() ? bytes_[next_++] : 0; }
  bool sometimes() { return byte() >= 208; }

  template <class T>
  T among(std::initializer_list<T> options) {
    return std::data(options)[byte() % options.size()];
  }

  int64_t odd_integer() {
    const auto base = among<int64_t>({0, 4, 128, 1024, 65536, (1LL << 30) - 1024, 1LL << 31,
                                      1LL << 32, 1LL << 47, 1LL << 62, kMost - 3, -kMost + 3});
    return base + (byte() % 8 - 4);
  }

  double odd_number() {
    return among({0.5, 0.0, -1.0, 1.0, 1e-45, 1e-300, 1e38, 1e300, kInfinity, -kInfinity,
                  std::numeric_limits<double>::quiet_NaN()});
  }

 private:
  std::span<const uint8_t> bytes_;
  size_t next_ = 0;
};

struct Tensor {
  foveal_tensor description;
  std::array<int64_t, 4> strides;
  std::vector<uint8_t> memory;
};

int element_bytes(int64_t dtype) {
  if (dtype == FOVEAL_INT64) return 8;
  if (dtype == FOVEAL_FLOAT32 || dtype == FOVEAL_INT32) return 4;
  return dtype == FOVEAL_FLOAT16 || dtype == FOVEAL_BFLOAT16 ? 2 : 1;
}

class Trial {
 public:
  explicit Trial(std::span<const uint8_t> bytes)
      : choose_(bytes), gpu_(choose_.among({-1, -1, -1, 0, 1})) {
    describe_operands();
    describe_scores();
    describe_sequences();
    while (choose_.sometimes()) add_fault();
  }

  bool run() {
    const char* kernel = nullptr;
    uint64_t bound = 0;
    const bool can_run = succeeded(foveal_attention_explain(&forward_, &kernel, nullptr));
    succeeded(foveal_attention_workspace_bound(&forward_, &bound));
    succeeded(foveal_backward_explain(&backward_, &kernel, nullptr));
    uint64_t ignored = 0;
    succeeded(foveal_backward_workspace_bound(&backward_, &ignored));
    uint64_t bytes = 0;
    if (gpu_ >= 0) return false;  // Planning would compile.
    if (!succeeded(foveal_attention_workspace(&forward_, &bytes))) return false;
    expect(can_run && bytes <= bound, "the plan exceeds the bound, or explain() refused it");
    if (!allocate() || !run_in(bytes, foveal_attention, forward_)) return false;
    if (succeeded(foveal_backward_workspace(&backward_, &bytes)))
      run_in(bytes, foveal_backward, backward_);
    return true;
  }

 private:
  static void expect(bool condition, const char* otherwise) {
    if (condition) return;
    static_cast<void>(std::fprintf(stderr, "%s: %s\n", otherwise, foveal_last_error()));
    std::abort();
  }

  static bool succeeded(foveal_status status) {
    expect(status != FOVEAL_INTERNAL_ERROR && status != FOVEAL_OUT_OF_MEMORY &&
               status != FOVEAL_WORKSPACE_TOO_SMALL,
           "an unexpected status");
    expect(status == FOVEAL_OK || *foveal_last_error() != 0, "a failure without a reason");
    return status == FOVEAL_OK;
  }

  template <class Args>
  static bool run_in(uint64_t bytes, foveal_status (*call)(const Args*, const foveal_resources*),
                     const Args& args) {
    if (static_cast<double>(bytes) > 8 * kRunBytes) return false;
    std::vector<uint8_t> workspace(bytes, 0xFF);
    const foveal_resources resources{sizeof(resources), nullptr, workspace.data(), bytes};
    return succeeded(call(&args, &resources));
  }

  foveal_tensor* tensor(int64_t dtype, std::initializer_list<int64_t> shape) {
    Tensor& made = tensors_.emplace_back();
    made.description = {.size = sizeof(foveal_tensor), .dtype = dtype, .rank = std::ssize(shape)};
    made.description.device = gpu_ < 0 ? FOVEAL_CPU : FOVEAL_CUDA;
    made.description.device_index = std::max<int64_t>(gpu_, 0);
    std::ranges::copy(shape, made.description.shape);
    return &made.description;
  }

  foveal_tensor* maybe(int64_t dtype, std::initializer_list<int64_t> shape) {
    return choose_.sometimes() ? tensor(dtype, shape) : nullptr;
  }

  int64_t size(std::initializer_list<int64_t> usual) {
    return choose_.byte() >= 248 ? choose_.odd_integer() : choose_.among(usual);
  }

  int64_t floating() {
    return choose_.among<int64_t>({FOVEAL_BFLOAT16, FOVEAL_FLOAT16, FOVEAL_FLOAT32});
  }

  void describe_operands() {
    batch_ = size({1, 2, 3});
    kv_heads_ = size({1, 2});
    heads_ = std::abs(kv_heads_ / 4) < kMost / 16 ? kv_heads_ * choose_.among({1, 3}) : kv_heads_;
    queries_ = size({5, 1, 49, 130, 0});
    keys_ = size({7, 1, 128, 261, 16, 0});
    const int64_t dim = size({8, 1, 40, 64}), value_dim = size({dim, dim, 24});
    const int64_t wide = floating();
    const int64_t dtype = choose_.sometimes() ? int64_t{FOVEAL_FLOAT8_E4M3FN} : wide;
    const int64_t stored = choose_.sometimes() ? int64_t{FOVEAL_INT8} : dtype;
    forward_.query = tensor(dtype, {batch_, heads_, queries_, dim});
    forward_.key = tensor(stored, {batch_, kv_heads_, keys_, dim});
    forward_.value = tensor(stored, {batch_, kv_heads_, keys_, value_dim});
    forward_.output = tensor(wide, {batch_, heads_, queries_, value_dim});
    if (stored == FOVEAL_INT8) {
      forward_.key_coefficients = tensor(FOVEAL_FLOAT16, {batch_, kv_heads_, keys_, 2});
      forward_.value_coefficients = tensor(FOVEAL_FLOAT16, {batch_, kv_heads_, keys_, 2});
    }
    backward_.output_gradient = tensor(wide, {batch_, heads_, queries_, value_dim});
    backward_.query_gradient = tensor(wide, {batch_, heads_, queries_, dim});
    backward_.key_gradient = tensor(wide, {batch_, kv_heads_, keys_, dim});
    backward_.value_gradient = tensor(wide, {batch_, kv_heads_, keys_, value_dim});
    forward_.precision = choose_.byte() % 3;
    forward_.kernel = choose_.among<const char*>(
        {nullptr, nullptr, nullptr, "cpu_avx2_fast", "cpu_avx2_balanced", "cpu_portable_exact",
         "cpu_avx512_fast", "cpu_avx2_decode", "hopper_fast", "\"; }"});
    forward_.with_lse = choose_.sometimes() ? 0 : 1;
    forward_.cpu_threads = 1;
    if (choose_.sometimes()) {
      limit_ = static_cast<uint64_t>(choose_.odd_integer());
      forward_.workspace_limit = &limit_;
    }
  }

  void describe_scores() {
    if (choose_.sometimes()) forward_.scale = &(scale_ = choose_.odd_number());
    if (choose_.sometimes()) forward_.softcap = choose_.odd_number();
    forward_.causal = choose_.byte() % 2;
    forward_.anchor = (choose_.byte() + 2) % 3;
    if (choose_.sometimes()) forward_.diagonal_offset = choose_.odd_integer();
    if (choose_.sometimes()) forward_.window_left = &(left_ = choose_.odd_integer());
    if (choose_.sometimes()) forward_.window_right = &(right_ = choose_.odd_integer());
    const auto or_one = [&](int64_t whole) { return choose_.among<int64_t>({whole, 1}); };
    if (choose_.sometimes()) {
      forward_.mask = tensor(choose_.sometimes() ? floating() : int64_t{FOVEAL_BOOL},
                             {or_one(batch_), or_one(heads_), or_one(queries_), or_one(keys_)});
      if (choose_.sometimes()) forward_.mask_block_queries = choose_.odd_integer();
      if (choose_.sometimes()) forward_.mask_block_keys = choose_.odd_integer();
      forward_.mask_summary = maybe(FOVEAL_INT32, {choose_.byte()});
    }
    if (choose_.sometimes()) {
      const int64_t heads = or_one(heads_), queries = or_one(queries_), keys = or_one(keys_);
      forward_.bias = tensor(floating(), {heads, queries, keys});
      backward_.bias_gradient = maybe(FOVEAL_FLOAT32, {heads, queries, keys});
    }
    forward_.alibi_slopes = maybe(FOVEAL_FLOAT32, {heads_});
    forward_.sinks = maybe(FOVEAL_FLOAT32, {heads_});
    if (choose_.sometimes()) {
      forward_.dropout = choose_.odd_number();
      forward_.dropout_state = tensor(FOVEAL_INT64, {2});
    }
  }

  void describe_sequences() {
    const int64_t integer = choose_.sometimes() ? FOVEAL_INT64 : FOVEAL_INT32;
    int64_t sequences = batch_;
    if (choose_.sometimes()) {
      sequences = choose_.byte() % 4;
      forward_.query_offsets = tensor(integer, {sequences + 1});
      forward_.key_offsets = maybe(integer, {sequences + 1});
    }
    forward_.key_lengths = maybe(integer, {sequences});
    forward_.key_starts = maybe(integer, {sequences});
    forward_.cache_index = maybe(integer, {sequences});
    forward_.page_table = maybe(integer, {sequences, size({2, 1})});
  }

  void add_fault() {
    Tensor& victim = tensors_[choose_.byte() % tensors_.size()];
    foveal_tensor& description = victim.description;
    const int64_t axis = choose_.byte() % 4, kind = choose_.byte() % 6;
    if (kind == 0) {
      description.shape[axis] = choose_.odd_integer();
    } else if (kind == 1) {
      description.dtype = choose_.byte() % 11;
    } else if (kind == 2) {
      description.rank = choose_.byte() % 7 - 1;
    } else if (kind == 3) {
      description.size = choose_.byte() % 12 * 8;
    } else {
      victim.strides = strides_of(description);
      victim.strides.at(axis) = choose_.odd_integer();
      description.strides = victim.strides.data();
    }
  }

  static std::array<int64_t, 4> strides_of(const foveal_tensor& tensor) {
    std::array<int64_t, 4> strides{};
    uint64_t stride = 1;
    for (int64_t axis = std::clamp<int64_t>(tensor.rank, 0, 4); axis-- > 0;) {
      strides.at(axis) =
          tensor.strides != nullptr ? tensor.strides[axis] : static_cast<int64_t>(stride);
      stride *= std::max<int64_t>(tensor.shape[axis], 1);
    }
    return strides;
  }

  /// Lengths and offsets rise in small steps, with a few odd ones. All else is any bits.
  void fill(Tensor& tensor) {
    const int64_t dtype = tensor.description.dtype;
    const size_t step = element_bytes(dtype);
    int64_t running = 0;
    auto noise = static_cast<uint64_t>(choose_.byte());
    for (size_t at = 0; at < tensor.memory.size(); at += step) {
      noise = noise * 6364136223846793005U + 1442695040888963407U;
      auto element = static_cast<int64_t>(noise >> 32);
      if (dtype == FOVEAL_INT32 || dtype == FOVEAL_INT64)
        element = choose_.byte() >= 240 ? choose_.odd_integer() : running += choose_.byte() % 4;
      if (dtype == FOVEAL_BOOL) element &= 1;
      std::memcpy(&tensor.memory[at], &element, step);
    }
  }

  /// False if the call is too large to run.
  bool allocate() {
    const auto [batch, heads, queries, dim] = std::to_array(forward_.query->shape);
    const auto real = [](int64_t n) { return static_cast<double>(std::max<int64_t>(n, 1)); };
    const double rows = real(batch) * real(heads) * real(queries);
    if (rows * real(forward_.key->shape[2]) * real(dim) > 32 * kRunBytes) return false;
    for (Tensor& tensor : tensors_) {
      foveal_tensor& description = tensor.description;
      const auto strides = strides_of(description);
      double last = 0, elements = 1;
      for (int64_t axis = 0; axis < std::clamp<int64_t>(description.rank, 0, 4); ++axis) {
        last +=
            (real(description.shape[axis]) - 1) * std::abs(static_cast<double>(strides.at(axis)));
        elements *= static_cast<double>(description.shape[axis]);
      }
      const double bytes = (last + 1) * element_bytes(description.dtype);
      if (std::max(bytes, elements) > kRunBytes) return false;
      tensor.memory.resize(elements > 0 ? static_cast<size_t>(bytes) : 0);
      fill(tensor);
      description.data = tensor.memory.data();
    }
    if (rows > kRunBytes) return false;
    lse_.resize(static_cast<size_t>(rows));
    if (forward_.with_lse != 0) forward_.lse = lse_.data();
    return true;
  }

  Choices choose_;
  int64_t gpu_;  ///< -1 for the CPU.
  std::deque<Tensor> tensors_;
  std::vector<float> lse_;
  foveal_attention_args forward_{.size = sizeof(forward_)};
  foveal_backward_args backward_{.size = sizeof(backward_), .forward = &forward_};
  int64_t batch_ = 0, heads_ = 0, kv_heads_ = 0, queries_ = 0, keys_ = 0, left_ = 0, right_ = 0;
  uint64_t limit_ = 0;
  double scale_ = 0;
};

}  // namespace

bool try_problem(std::span<const uint8_t> bytes) { return Trial(bytes).run(); }

}  // namespace foveal::fuzz
