#include "core/cache_lock.hpp"

#ifndef _WIN32
#include <pthread.h>
#endif

namespace foveal {
namespace {

constinit std::mutex lock;

#ifndef _WIN32
void before_fork() noexcept { lock.lock(); }
void after_fork() noexcept { lock.unlock(); }

[[maybe_unused]] const int kForkWatch = pthread_atfork(before_fork, after_fork, after_fork);
#endif

}  // namespace

std::mutex& cache_lock() { return lock; }

}  // namespace foveal
