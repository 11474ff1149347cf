#include "cpu/cache.hpp"

#include <utility>

#include "cpu/threads.hpp"

namespace foveal::cpu {
namespace {

using cache::Role;

/// As a team, and as the lanes of a group.
struct OneThread {
  static constexpr int kSize = 1;
  int index = 0, count = 1;

  static void sync() {}
  static void set(int& shared, int to) { shared = to; }
  static int add(int& shared, int more) { return std::exchange(shared, shared + more); }
  static float largest(float x) { return x; }
};

template <Role kRole>
void move_all(const cache::TokenPass& pass, int threads) {
  constexpr int kItemsAtOnce = 256;
  const cache::Transfer& transfer = pass.transfers[static_cast<int>(kRole)];
  const cache::TokenTypes types{transfer.source.dtype, pass.rotary.cos.dtype,
                                transfer.target.codes.dtype};
  parallel_for(
      usable_threads(threads), ceil_div(transfer.items, kItemsAtOnce), [&](i64 share, int) {
        const int first = static_cast<int>(share) * kItemsAtOnce;
        for (int item = first; item < smaller(transfer.items, first + kItemsAtOnce); ++item)
          cache::TokenMover<kRole>(pass, types, item).move(OneThread{});
      });
}

}  // namespace

void keep_books(const cache::ClaimPass& pass) {
  cache::Tally tally{};
  cache::keep_books<OneThread>(pass, tally, 0);
}

void keep_books(const cache::TruncationPass& pass) {
  cache::Tally tally{};
  cache::keep_books<OneThread>(pass, tally, 0);
}

void move_tokens(const cache::TokenPass& pass, int threads) {
  move_all<Role::query>(pass, threads);
  move_all<Role::key>(pass, threads);
  move_all<Role::value>(pass, threads);
}

}  // namespace foveal::cpu
