// For tests that compile real programs, and load them into the stand-in driver.
#pragma once

#include <gtest/gtest.h>

#include <cstdlib>

#include "core/environment.hpp"
#include "cuda/runtime/nvrtc.hpp"
#include "cuda/runtime/toolkit.hpp"
#include "foveal/error.hpp"
#include "stand_in_driver.hpp"

namespace foveal {

class WithNvrtc : public testing::Test {
 protected:
  void SetUp() override {
    setenv("FOVEAL_CACHE_DIR", KERNEL_CACHE, 1);
    cuda::prefer_toolkit_folders({NVIDIA_WHEELS "/cu13/lib", NVIDIA_WHEELS "/cuda_nvrtc/lib"});
    try {
      cuda::Nvrtc::get();
    } catch (const Error&) {
      if (environment("CI") == "true") throw;
      GTEST_SKIP() << "needs NVRTC";
    }
  }
};

}  // namespace foveal
