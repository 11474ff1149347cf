#include "cuda/ops/quantizers.hpp"

#include "core/lru_cache.hpp"
#include "cuda/device/quantizers/config.hpp"
#include "cuda/ops/launch_support.hpp"
#include "cuda/runtime/device.hpp"

namespace foveal::cuda {
namespace {

constexpr int kMaxPackedInt8Dim = 32 * kRunChannels;

enum class Step { int8, conversion, pack, unpack, spans, channels, fp8 };

struct Variant {
  Step step;
  DType input = kAnyLayout;
  DType output = kAnyLayout;  ///< For a conversion.
  int runs = 16;              ///< These two are for INT8.
  bool triton = false;

  [[nodiscard]] i64 key(int device_index) const {
    i64 packed = device_index;
    for (const int field : {int(step), int(input), int(output), runs, int(triton)}) {
      packed = packed * 64 + field;
    }
    return packed;
  }
};

struct Entry {
  const char* file;
  const char* pass;
  std::string function;
  int threads;
  int resident_threads;  ///< Of a multiprocessor, which sets the budget of registers.
};

Entry entry_of(const Variant& variant) {
  const auto call = [&](const char* name, const std::string& more = "") {
    return concat(name, "<", spelling_of(variant.input), more, ">");
  };
  const bool packed = variant.input != kAnyLayout;
  switch (variant.step) {
    case Step::int8:
      return {
          "int8", "Int8Pass",
          call("encode_int8", concat(", ", variant.runs, variant.triton ? ", true" : ", false")),
          int8_threads(variant.runs), packed && !variant.triton ? 1024 : 512};
    case Step::conversion:
      return {"convert", "ConversionPass", call("convert", ", " + spelling_of(variant.output)),
              kConversionThreads, 640};
    case Step::pack:
      return {"parcels", "ParcelPass", call("pack_parcel"), kParcelThreads, 640};
    case Step::unpack:
      return {"parcels", "ParcelPass", call("unpack_parcel"), kParcelThreads, 640};
    case Step::spans:
      return {"channels", "SpanPass", call("summarize_span"), kSpanThreads, 768};
    case Step::channels:
      return {"channels", "ChannelPass", "finish_channels", kChannelThreads, 512};
    default:
      return {"channels", "Fp8Pass", call("encode_fp8"), kFp8Threads, packed ? 512 : 256};
  }
}

std::string name_of(const Entry& entry) {
  return entry.function.substr(0, entry.function.find('<'));
}

Program program_of(const Variant& variant, int sm) {
  const Entry entry = entry_of(variant);
  return {concat("#include \"cuda/device/quantizers/", entry.file,
                 ".cuh\"\nusing namespace foveal::cuda;\n",
                 entry_point(name_of(entry), concat("foveal::", entry.pass), entry.function,
                             concat(entry.threads, ", ", entry.resident_threads / entry.threads))),
          concat("sm_", sm)};
}

/// The launches of one call.
class Launches {
 public:
  Launches(int device_index, void* stream)
      : device_index_(device_index), context_(device_index), queue_{stream} {}

  /// The view's type if its rows can be moved a run at a time, or else kAnyLayout.
  [[nodiscard]] static DType layout_of(const ElementView& view, const QuantizerTiles& tiles) {
    const bool packed = tiles.dim % kRunChannels == 0 && has_aligned_rows(view, kRunChannels);
    return packed ? view.dtype : kAnyLayout;
  }

  template <class Pass>
  void launch(const Variant& variant, i64 blocks, const Pass& pass) {
    if (blocks > 0) function_of(variant).launch(static_cast<unsigned>(blocks), pass, queue_);
  }

 private:
  [[nodiscard]] Function function_of(const Variant& variant) const {
    constexpr size_t kVariants = 64;  // More than there are.
    static auto& functions = *new LruCache<i64, Function>(kVariants * devices().size());
    if (const auto found = functions.find(variant.key(device_index_))) return *found;
    const Entry entry = entry_of(variant);
    const Function function(program_of(variant, device_info(device_index_).sm),
                            concat("foveal_", name_of(entry)).c_str(), device_index_,
                            entry.threads);
    functions.insert(variant.key(device_index_), function);
    return function;
  }

  int device_index_;
  ContextScope context_;
  LaunchQueue queue_;
};

}  // namespace

std::vector<Program> quantizer_programs(int sm) {
  constexpr DType kHalf = DType::float16, kBrain = DType::bfloat16;
  std::vector<Program> programs;
  const auto add = [&](std::initializer_list<Variant> variants) {
    for (const Variant& variant : variants) programs.push_back(program_of(variant, sm));
  };
  add({{.step = Step::int8, .input = kBrain},
       {Step::conversion, kBrain, kHalf},
       {Step::pack, kBrain},
       {Step::spans, kBrain},
       {Step::channels},
       {Step::fp8, kBrain}});
  if (sm != kHopperSm) return programs;
  add({{.step = Step::int8, .input = kBrain, .runs = 8},
       {.step = Step::int8, .input = kBrain, .runs = 32},
       {.step = Step::int8, .input = kHalf},
       {.step = Step::int8, .input = kBrain, .triton = true},
       {.step = Step::int8, .triton = true},
       {Step::conversion, DType::int8, kBrain},
       {Step::conversion},
       {Step::pack},
       {Step::unpack, kBrain},
       {Step::unpack},
       {Step::spans},
       {Step::fp8}});
  return programs;
}

void run_quantizer(const Int8Pass& pass, int device_index, void* stream) {
  Launches launches(device_index, stream);
  Variant variant{.step = Step::int8, .triton = pass.triton};
  const int dim = pass.tiles.dim;
  if (dim <= kMaxPackedInt8Dim && Launches::layout_of(pass.codes, pass.tiles) != kAnyLayout) {
    variant.input = Launches::layout_of(pass.input, pass.tiles);
  }
  if (variant.input != kAnyLayout) variant.runs = tile_dim_of(dim, dim) / kRunChannels;
  launches.launch(variant, pass.tiles.count, pass);
}

void run_quantizer(const ConversionPass& pass, int device_index, void* stream) {
  Launches launches(device_index, stream);
  Variant variant{Step::conversion, Launches::layout_of(pass.input, pass.tiles),
                  Launches::layout_of(pass.output, pass.tiles)};
  if (variant.input == kAnyLayout || variant.output == kAnyLayout) variant = {Step::conversion};
  launches.launch(variant, pass.tiles.count, pass);
}

void run_quantizer(const ParcelPass& pass, int device_index, void* stream) {
  Variant variant{pass.packs ? Step::pack : Step::unpack};
  if (Launches::layout_of(pass.codes, pass.tiles) != kAnyLayout)
    variant.input = Launches::layout_of(pass.numbers, pass.tiles);
  Launches(device_index, stream).launch(variant, pass.tiles.count, pass);
}

void run_quantizer(const StatisticsPasses& passes, int device_index, void* stream) {
  Launches launches(device_index, stream);
  const auto& [channels, fp8] = passes;
  const SpanPass& spans = channels.source;
  const DType input = Launches::layout_of(spans.input, spans.tiles);
  launches.launch({Step::spans, input}, spans.tiles.count, spans);
  launches.launch({Step::channels},
                  smaller<i64>(ceil_div<i64>(channels.count, kChannelThreads), 1 << 20), channels);
  launches.launch({Step::fp8, input}, fp8.tiles.count, fp8);
}

}  // namespace foveal::cuda
