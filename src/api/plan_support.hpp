// What the plans of both passes share.
#pragma once

#include <memory>

#include "core/device_info.hpp"
#include "core/lru_cache.hpp"
#include "core/problem.hpp"

namespace foveal {

[[nodiscard]] const DeviceInfo& info_of(Device device);

/// On a CPU this is cheap. A GPU must be waited for, so it is asked only with FOVEAL_CHECK=1.
void check_lengths(const AttentionProblem& problem, AttentionExtras<const void*> addresses,
                   void* stream);

/// The state that `make` returned for an equal problem, if that was recent.
template <class State, class Problem, class Make>
std::shared_ptr<const State> cached_state(const Problem& problem, const Make& make) {
  // A growing sequence makes a new problem at every step, so the cache must be bounded.
  constexpr size_t kCachedPlans = 1024;
  // Never destroyed: other threads may still be planning at exit.
  static auto& cache =
      *new LruCache<Problem, std::shared_ptr<const State>, ProblemHash>(kCachedPlans);
  if (auto cached = cache.find(problem)) return std::move(*cached);
  auto state = std::make_shared<const State>(make());
  cache.insert(problem, state);
  return state;
}

}  // namespace foveal
