#include "core/cache_lock.hpp"

#ifndef _WIN32
#include <pthread.h>
#endif

namespace foveal {
namespace {

constinit std::mutex lock;

#ifndef _WIN32
[[maybe_unused]] const int kForkWatch =
    pthread_atfork([] { lock.lock(); }, [] { lock.unlock(); }, [] { lock.unlock(); });
#endif

}  // namespace

std::mutex& cache_lock() { return lock; }

}  // namespace foveal
