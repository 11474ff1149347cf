#include "cuda/runtime/architectures.hpp"

#include <algorithm>
#include <array>

#include "core/environment.hpp"
#include "core/text.hpp"

namespace foveal::cuda {
namespace {

struct Card {
  int sm;
  const char* name;
  int multiprocessors;
  size_t shared_kibibytes, l2_mebibytes;
};

constexpr auto kCards = std::to_array<Card>({{75, "T4", 40, 64, 4},
                                             {80, "A100", 108, 163, 40},
                                             {86, "RTX 3090", 82, 99, 6},
                                             {87, "Jetson AGX Orin", 16, 163, 4},
                                             {89, "RTX 4090", 128, 99, 72},
                                             {90, "H100", 132, 227, 50},
                                             {100, "B200", 148, 227, 126},
                                             {103, "B300", 148, 227, 126},
                                             {120, "RTX 5090", 170, 99, 96},
                                             {121, "GB10", 48, 99, 24}});

}  // namespace

std::vector<int> known_architectures() {
  std::vector<int> all(kCards.size());
  std::ranges::transform(kCards, all.begin(), &Card::sm);
  return all;
}

int parse_architecture(std::string_view what, std::string_view text) {
  std::vector<std::string> names;
  for (const Card& card : kCards) {
    if (names.emplace_back(concat("sm_", card.sm)) == text) return card.sm;
  }
  fail(ErrorCode::invalid_argument, what, " is \"", text, "\". Make it one of ", join(names), ".");
}

DeviceInfo described_gpu(int sm) {
  const Card& card =
      *std::ranges::find(kCards, parse_architecture("the GPU", concat("sm_", sm)), &Card::sm);
  return {.device = {DeviceKind::cuda, 0},
          .name = card.name,
          .sm = sm,
          .multiprocessors = card.multiprocessors,
          .shared_memory_bytes = card.shared_kibibytes << 10,
          .l2_bytes = card.l2_mebibytes << 20};
}

std::optional<int> forced_architecture() {
  static const std::optional<int> forced = []() -> std::optional<int> {
    const auto text = environment("FOVEAL_GPU_ARCH");
    if (!text) return std::nullopt;
    return parse_architecture("FOVEAL_GPU_ARCH", *text);
  }();
  return forced;
}

int blocks_that_fit(const DeviceInfo& device, int shared_bytes) {
  const int reserved = device.sm >= kAmpereSm ? 1024 : 0;  // By the driver, for each block.
  return (static_cast<int>(device.shared_memory_bytes) + reserved) / (shared_bytes + reserved);
}

}  // namespace foveal::cuda
