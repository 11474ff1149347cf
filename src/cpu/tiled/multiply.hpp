// The one matrix product, which serves both passes in every number format.
#pragma once

#include "cpu/tiled/vectors.hpp"

namespace foveal::cpu::FOVEAL_ISA {

/// The operand whose words are broadcast: Product::kRows neighbouring lanes of a strip of keys (in
/// Q·K) or of V's channels (in P·V).
struct Rows {
  const float* words;
  const float* starts;  ///< A strip with the word from which each run's sum starts, if it has one.
};

/// The operand whose words fill the vectors, a query to a lane: Q, or the softmax's weights.
struct Strips {
  const float* words;
  int stride;
};

enum class Start { zero, given };

/// A matrix unit takes Product::kBlockSteps steps at once, and works only within a Product::Scope.
template <class Product>
concept OnMatrixUnit = requires { typename Product::Scope; };

template <class Product>
struct ScopeOf {};
template <OnMatrixUnit Product>
struct ScopeOf<Product> : Product::Scope {};

template <class Product>
FOVEAL_INLINE int padded_steps(int steps) {
  if constexpr (OnMatrixUnit<Product>) return round_up(steps, Product::kBlockSteps);
  return steps;
}

/// Readies packed words to be the Strips of padded_steps(steps) steps.
template <class Product>
FOVEAL_INLINE void finish_as_strip(float* words, int steps) {
  for (int step = steps; step < padded_steps<Product>(steps); ++step) store(words, step, zeros());
}

/// The same for Rows. A matrix unit wants the steps of each row of a block side by side.
template <class Product>
FOVEAL_INLINE void finish_as_rows(float* words, int steps) {
  if constexpr (OnMatrixUnit<Product>) {
    static_assert(Product::kBlockSteps == kLanes);
    finish_as_strip<Product>(words, steps);
    for (int first = 0; first < steps; first += kLanes) {
      Floats block[kLanes];
      for (int i = 0; i < kLanes; ++i) block[i] = load(words, first + i);
      transpose(block);
      for (int i = 0; i < kLanes; ++i) store(words, first + i, block[i]);
    }
  }
}

/// Calls use(row, strip, sum over `steps` words), for each row and strip of a register tile. A
/// product with split sums widens them after each run of kRunSteps; any other makes a single run.
/// With kRowWords, the rows are not lanes of a strip but dense, and that many words apart.
template <class Product, int kStrips, Start kStart, int kRunSteps, int kRowWords = 0, class Use>
  requires(!OnMatrixUnit<Product>)
FOVEAL_INLINE void multiply(Rows rows, Strips strips, int steps, Use use) {
  using Sum = typename Product::Sum;
  const auto each = [](auto work) FOVEAL_INLINE_LAMBDA {
    FOVEAL_UNROLL
    for (int row = 0; row < Product::kRows; ++row) {
      FOVEAL_UNROLL
      for (int strip = 0; strip < kStrips; ++strip) work(row, strip);
    }
  };

  Sum sums[Product::kRows][kStrips];
  const auto start = [&](int run) FOVEAL_INLINE_LAMBDA {
    each([&](int row, int strip) FOVEAL_INLINE_LAMBDA {
      sums[row][strip] =
          Product::as_sum(splat(kStart == Start::given ? rows.starts[run * kLanes + row] : 0));
    });
  };
  const float* row_words = rows.words;
  const float* strip_words = strips.words;
  const auto step = [&]() FOVEAL_INLINE_LAMBDA {
    Floats vectors[kStrips];
    FOVEAL_UNROLL
    for (int strip = 0; strip < kStrips; ++strip) {
      vectors[strip] = load(strip_words + strip * strips.stride);
    }
    each([&](int row, int strip) FOVEAL_INLINE_LAMBDA {
      const Floats word = splat(row_words[kRowWords == 0 ? row : row * kRowWords]);
      sums[row][strip] = Product::step(sums[row][strip], vectors[strip], word);
    });
    row_words += kRowWords == 0 ? kLanes : 1;
    strip_words += kLanes;
  };

  if constexpr (Product::kSplitSums) {
    typename Product::Total totals[Product::kRows][kStrips]{};
    for (int run = 0; run * kRunSteps < steps; ++run) {
      start(run);
      if (const int left = steps - run * kRunSteps; left >= kRunSteps) {
        FOVEAL_UNROLL
        for (int i = 0; i < kRunSteps; ++i) step();
      } else {
        for (int i = 0; i < left; ++i) step();
      }
      each([&](int row, int strip)
               FOVEAL_INLINE_LAMBDA { totals[row][strip] += Product::widen(sums[row][strip]); });
    }
    each([&](int row, int strip)
             FOVEAL_INLINE_LAMBDA { use(row, strip, Product::to_floats(totals[row][strip])); });
  } else {
    start(0);
    if (steps % 2 != 0) step();
    for (int pairs = steps / 2; pairs > 0; --pairs) {
      step();
      step();
    }
    each([&](int row, int strip)
             FOVEAL_INLINE_LAMBDA { use(row, strip, Product::to_floats(sums[row][strip])); });
  }
}

template <OnMatrixUnit Product, int kStrips, Start, int, int kRowWords = 0, class Use>
FOVEAL_INLINE void multiply(Rows rows, Strips strips, int steps, Use use) {
  Product::template multiply<kStrips, kRowWords>(
      rows.words, strips, kRowWords == 0 ? padded_steps<Product>(steps) : steps, use);
}

/// The word of an integer product for `terms`, each of which is kRounder + zero code + signed code.
template <class Product>
FOVEAL_INLINE Floats pack_signed(const Floats (&terms)[Product::kGroup]) {
  return Product::to_signed(Product::pack(terms));
}

}  // namespace foveal::cpu::FOVEAL_ISA
