#pragma once

#include <mutex>

namespace foveal {

/// Of every LruCache. A fork waits for it, so that no child starts with it held by a lost thread.
[[nodiscard]] std::mutex& cache_lock();

}  // namespace foveal
