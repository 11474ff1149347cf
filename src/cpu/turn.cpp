#include "cpu/turn.hpp"

#include <thread>

namespace foveal::cpu {

Turn::Turn(std::atomic<int>* progress, i64 first, i64 own)
    : progress_(progress), first_unfinished_(first), own_(own) {}

void Turn::wait(int end_key) {
  if (progress_ == nullptr) return;
  for (i64 block = first_unfinished_; block < own_; ++block) {
    const std::atomic<int>& passed = progress_[block];
    while (passed.load(std::memory_order_acquire) < end_key) std::this_thread::yield();
    if (block == first_unfinished_ && passed.load(std::memory_order_acquire) == kAllKeys) {
      ++first_unfinished_;
    }
  }
}

void Turn::pass(int end_key) const {
  if (progress_ == nullptr) return;
  progress_[own_].store(end_key, std::memory_order_release);
}

}  // namespace foveal::cpu
