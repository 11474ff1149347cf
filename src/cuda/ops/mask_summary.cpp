#include "cuda/ops/mask_summary.hpp"

#include <algorithm>

#include "core/lru_cache.hpp"
#include "cuda/device/survey/params.hpp"
#include "cuda/ops/launch_support.hpp"
#include "cuda/runtime/device.hpp"

namespace foveal::cuda {

Program mask_summary_program(DType mask, int sm) {
  const auto entry = [&](const char* name) {
    return entry_point(name, "SummaryParams", concat(name, "<", spelling_of(mask), ">"),
                       "kSurveyThreads, 2");
  };
  return {concat("#include \"cuda/device/survey/summarize_mask.cuh\"\n"
                 "using namespace foveal::cuda;\n",
                 entry("summarize_by_thread"), entry("summarize_by_warp")),
          concat("sm_", sm)};
}

MaskSummarizer::MaskSummarizer(DType mask, int device_index)
    : by_thread_(mask_summary_program(mask, device_info(device_index).sm),
                 "foveal_summarize_by_thread", device_index, kSurveyThreads),
      by_warp_(mask_summary_program(mask, device_info(device_index).sm), "foveal_summarize_by_warp",
               device_index, kSurveyThreads) {}

void MaskSummarizer::launch(const MaskSummary& summary, const ElementView& mask,
                            LaunchQueue& queue) const {
  const bool few_columns = summary.columns == 1 || summary.block_keys.value() >= 16;
  const i64 blocks = ceil_div<i64>(summary.tiles() * (few_columns ? 1 : 32), kSurveyThreads);
  (few_columns ? by_thread_ : by_warp_)
      .launch(static_cast<unsigned>(std::min<i64>(blocks, 1 << 20)), SummaryParams{summary, mask},
              queue);
}

void summarize_mask(const MaskSummary& summary, const ElementView& mask, int device_index,
                    void* stream) {
  constexpr int kTypes = static_cast<int>(DType::int64) + 1;
  static auto& summarizers = *new LruCache<i64, MaskSummarizer>(kTypes * devices().size());
  const i64 key = i64{device_index} * kTypes + static_cast<int>(mask.dtype);
  auto summarizer = summarizers.find(key);
  if (!summarizer) summarizers.insert(key, summarizer.emplace(mask.dtype, device_index));
  const ContextScope context(device_index);
  LaunchQueue queue{stream};
  summarizer->launch(summary, mask, queue);
}

}  // namespace foveal::cuda
