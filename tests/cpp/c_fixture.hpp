// Runs a call through the C library and through C++, and compares all that they write.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <deque>

#include "common/elements.hpp"
#include "core/problem.hpp"
#include "core/text.hpp"
#include "foveal/foveal.h"
#include "foveal/operands.hpp"
#include "problems.hpp"

#define EXPECT_OK(call) EXPECT_EQ(call, FOVEAL_OK) << foveal_last_error()
#define EXPECT_REFUSAL(call, status, words) \
  EXPECT_EQ(call, status);                  \
  EXPECT_PRED_FORMAT2(testing::IsSubstring, words, foveal_last_error())

namespace foveal::c_test {

using enum DType;
using Bytes = std::vector<u8>;

/// One tensor twice over: for a C call, and for the C++ call that it should equal.
struct Twin {
  TensorDesc desc;
  foveal_tensor tensor;
  Bytes in_c, in_cpp;
  bool is_result;

  operator foveal_tensor*() { return &tensor; }
  [[nodiscard]] Input in() const { return {desc, in_cpp.data()}; }
  Output out() { return {desc, in_cpp.data()}; }
  float* c_floats() { return reinterpret_cast<float*>(in_c.data()); }
  float* cpp_floats() { return reinterpret_cast<float*>(in_cpp.data()); }
};

class CInterface : public testing::Test {
 protected:
  static constexpr u8 kUnwritten = 0x7B;
  static constexpr size_t kWorkspaceBytes = 4 << 20;

  Twin& result(const std::vector<int64_t>& shape, DType dtype = float32) {
    constexpr std::array kConstants{FOVEAL_FLOAT16,       FOVEAL_BFLOAT16,    FOVEAL_FLOAT32,
                                    FOVEAL_FLOAT8_E4M3FN, FOVEAL_FLOAT8_E5M2, FOVEAL_BOOL,
                                    FOVEAL_INT32,         FOVEAL_INT64,       FOVEAL_INT8};
    std::array<int64_t, 4> padded{1, 1, 1, 1};
    std::ranges::copy_backward(shape, padded.end());
    const TensorDesc desc = contiguous(padded, dtype);
    const Bytes bytes(element_count(desc) * size_of(dtype), kUnwritten);
    Twin& twin = twins_.emplace_back(Twin{desc, {}, bytes, bytes, true});
    twin.tensor = {.size = sizeof(foveal_tensor),
                   .data = twin.in_c.data(),
                   .dtype = kConstants.at(static_cast<size_t>(dtype)),
                   .rank = std::ssize(shape)};
    std::ranges::copy(shape, twin.tensor.shape);
    return twin;
  }

  /// Floating numbers from 0.25 to 2, or integers from 0 to 1, unless `integers` gives them.
  Twin& input(const std::vector<int64_t>& shape, DType dtype = float32,
              const std::vector<int64_t>& integers = {}) {
    Twin& twin = result(shape, dtype);
    twin.is_result = false;
    for (int64_t i = 0; i < element_count(twin.desc); ++i) {
      u8* element = twin.in_c.data() + i * size_of(dtype);
      state_ = state_ * 1664525 + 1013904223;
      const uint32_t bits = state_ >> 16;
      const int64_t integer = !integers.empty()  ? integers.at(i)
                              : is_float8(dtype) ? 0x30 + bits % 16
                                                 : bits % 2;
      if (dtype == float16 || dtype == bfloat16 || dtype == float32) {
        encode(dtype, element, 0.25F + static_cast<float>(bits % 1792) / 1024);
      } else {
        std::memcpy(element, &integer, size_of(dtype));
      }
    }
    twin.in_cpp = twin.in_c;
    return twin;
  }

  void TearDown() override {
    for (size_t i = 0; i < twins_.size(); ++i) {
      const Twin& twin = twins_[i];
      EXPECT_TRUE(twin.in_c == twin.in_cpp) << "tensor " << i << " differs";
      EXPECT_FALSE(twin.is_result && twin.in_c == Bytes(twin.in_c.size(), kUnwritten))
          << "tensor " << i << " was not written";
    }
  }

  /// The call must be refused with one byte less than the query gives, and succeed with as much.
  template <class Args, class Queried>
  void run_in_least_workspace(foveal_status (*call)(const Args*, const foveal_resources*),
                              foveal_status (*query)(const Queried*, uint64_t*), const Args& args,
                              const Queried* queried) {
    foveal_resources least = resources_;
    EXPECT_OK(query(queried, &least.workspace_bytes));
    ASSERT_GT(least.workspace_bytes, 0U);
    const std::string need = concat("needs ", least.workspace_bytes--);
    EXPECT_REFUSAL(call(&args, &least), FOVEAL_WORKSPACE_TOO_SMALL, need);
    ++least.workspace_bytes;
    EXPECT_OK(call(&args, &least));
  }

  template <class Args>
  void run_in_least_workspace(foveal_status (*call)(const Args*, const foveal_resources*),
                              foveal_status (*query)(const Args*, uint64_t*), const Args& args) {
    run_in_least_workspace(call, query, args, &args);
  }

  Bytes workspace_ = Bytes(kWorkspaceBytes);
  const foveal_resources resources_{sizeof(foveal_resources), nullptr, workspace_.data(),
                                    kWorkspaceBytes};
  const Resources cpp_{.workspace = workspace_.data()};

 private:
  std::deque<Twin> twins_;
  uint32_t state_ = 1;
};

}  // namespace foveal::c_test
