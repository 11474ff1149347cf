#include "core/cache_layout.hpp"

#include <bit>

#include "core/features.hpp"
#include "core/problem.hpp"
#include "core/validate.hpp"

namespace foveal {
namespace {

constexpr const TensorChecks& kCheck = kAttentionChecks;
constexpr int64_t kMaxRows = (int64_t{1} << 31) - 1;

void check_codes(const AttentionProblem& problem, const char* name, const TensorDesc& tensor,
                 const OptionalTensor& coefficients, bool has_scale) {
  const DType query = problem.query.dtype;
  const bool integers = tensor.dtype == DType::int8 || tensor.dtype == DType::int32;
  const bool codes = !is_float8(query) && (integers || is_float8(tensor.dtype));
  if (tensor.dtype != query && !codes) {
    kCheck.reject("q is ", name_of(query), " but ", name, " is ", name_of(tensor.dtype),
                  ". Convert them to one type.");
  }
  if (coefficients) {
    if (!codes) {
      kCheck.reject(name, "_coefficients are for codes beside a wider q, but q and ", name, " are ",
                    name_of(query), ". Leave them unset.");
    }
    check_coefficients(kCheck, concat(name, "_coefficients"), tensor, *coefficients);
  } else if (tensor.dtype == DType::int32 || (integers && !has_scale)) {
    kCheck.reject(name, " is ", name_of(tensor.dtype), ", whose codes mean nothing alone. Pass ",
                  name, "_coefficients, or convert it to q's type.");
  }
  if (has_scale && !codes && !is_float8(query)) {
    kCheck.reject(name, "_scale is for FP8 inputs and codes, but ", name, " is ", name_of(query),
                  ". For the softmax's factor, pass scale=.");
  }
}

void check_indirection(const AttentionProblem& problem) {
  const auto& extras = problem.extras;
  const int64_t count = larger<int64_t>(0, sequence_count(problem));
  if (extras.key_offsets) {
    kCheck.reject("cu_seqlens_k does not go with page_table or cache_index. ",
                  "Pass one cu_seqlens for the queries, and key_lengths.");
  }
  if (extras.page_table) {
    check_page_table(kCheck, problem.key, *extras.page_table,
                     extras.cache_index ? std::nullopt : std::optional(count));
  }
  const int64_t items = problem.key.batch();
  const int64_t rows = extras.page_table ? extras.page_table->tokens() : items;
  if (count > 0 && (std::min(items, rows) == 0 || std::max(items, rows) > kMaxRows)) {
    kCheck.reject("k is ", describe(problem.key), " in ", rows, " rows. ",
                  "Pass a cache with 1 to 2^31 - 1 rows and pages.");
  }
}

}  // namespace

bool has_codes(const AttentionProblem& problem) {
  return problem.key.dtype != problem.query.dtype || problem.value.dtype != problem.query.dtype;
}

const char* cache_feature_of(const AttentionProblem& problem) {
  const auto& extras = problem.extras;
  if (extras.page_table) return "page_table";
  if (extras.cache_index) return "cache_index";
  if (extras.key_starts) return "key_starts";
  return has_codes(problem) ? "a quantised cache" : nullptr;
}

KeyPlaces key_places(const TensorDesc& key, const OptionalTensor& page_table,
                     const void* table_address, const ElementView& index) {
  const auto items = static_cast<int>(key.batch());
  if (!page_table) return {.index = index, .rows = items};
  return {.index = index,
          .table = element_view(*page_table, table_address),
          .rows = static_cast<int>(page_table->tokens()),
          .columns = static_cast<int>(page_table->dim()),
          .pages = items,
          .page_log2 = std::countr_zero(static_cast<uint64_t>(key.tokens()))};
}

StoredTokens stored_tokens(const TensorDesc& codes, const void* address,
                           const OptionalTensor& coefficients, const void* coefficients_address) {
  const int64_t groups = coefficients ? coefficients->dim() / 2 : 1;
  return {element_view(codes, address), view_if_any(coefficients, coefficients_address),
          Divisor(static_cast<int>(channels_of(codes) / groups))};
}

StoredCache cache_of(const AttentionProblem& problem, const AttentionBuffers& buffers) {
  const auto& extras = problem.extras;
  const auto& addresses = buffers.extras;
  return {
      key_places(problem.key, extras.page_table, addresses.page_table,
                 view_if_any(extras.cache_index, addresses.cache_index)),
      stored_tokens(problem.key, buffers.key, extras.key_coefficients, addresses.key_coefficients),
      stored_tokens(problem.value, buffers.value, extras.value_coefficients,
                    addresses.value_coefficients)};
}

void check_page_table(const TensorChecks& check, const TensorDesc& key, const TensorDesc& table,
                      std::optional<int64_t> rows) {
  check.dtype("page_table", table, {DType::int32, DType::int64});
  if (table.batch() != 1 || table.heads() != 1 || table.tokens() != rows.value_or(table.tokens())) {
    check.reject("page_table is ", short_shape(table.shape), ", but must be [",
                 rows ? concat(*rows) : "rows", ", pages]. Pass a row for each sequence.");
  }
  const int64_t page_keys = key.tokens();
  if (page_keys < KeyPlaces::kLeastPageKeys ||
      !std::has_single_bit(static_cast<uint64_t>(page_keys))) {
    check.reject("k is ", bracketed(key.shape), ", read as [pages, heads, page size, dim], but a ",
                 "page's size must be a power of two from ", KeyPlaces::kLeastPageKeys,
                 ". If it is [pages, page size, heads, dim], pass k.transpose(1, 2).");
  }
  if (table.dim() > kMaxTokens / page_keys) {
    check.reject("a row of page_table has room for more than ", kMaxTokens,
                 " keys. Pass only the columns in use.");
  }
}

void check_coefficients(const TensorChecks& check, const std::string& name, const TensorDesc& codes,
                        const TensorDesc& coefficients) {
  check.dtype(name.c_str(), coefficients, {DType::bfloat16, DType::float16});
  const int64_t groups = coefficients.dim() / 2;
  const std::array needed{codes.batch(), codes.heads(), codes.tokens(), 2 * groups};
  if (coefficients.shape != needed || groups == 0 || channels_of(codes) % groups != 0) {
    check.reject(name, " is ", bracketed(coefficients.shape), ", but its codes are ",
                 describe(codes), ". Pass their first three axes, then a scale and a shift for ",
                 "each of some equal groups of the ", channels_of(codes), " channels.");
  }
}

void validate_cache(const AttentionProblem& problem) {
  const auto& extras = problem.extras;
  check_codes(problem, "k", problem.key, extras.key_coefficients, extras.key_scale.has_value());
  check_codes(problem, "v", problem.value, extras.value_coefficients,
              extras.value_scale.has_value());
  if (is_indirect(problem)) check_indirection(problem);

  const char* feature = cache_feature_of(problem);
  if (feature == nullptr) return;
  if (problem.with_backward) {
    fail(ErrorCode::unsupported, "attention: an input needs a gradient, but there is no backward ",
         "pass with ", feature, ". Call it under torch.no_grad().");
  }
  if (problem.with_peaks || problem.staged.key || problem.staged.value) {
    fail(ErrorCode::unsupported, "attention: ", feature, " does not go with peak weights, or with ",
         "a k or v from foveal.quantize. Pass plain tensors.");
  }
}

void validate_places(const Sequences& sequences, const KeyPlaces& places) {
  for (i64 i = 0; places.indirect() && i < sequences.count; ++i) {
    const i64 row = places.index.present ? places.index.integer(i) : i;
    if (row < 0 || row >= places.rows) {
      kCheck.reject("cache_index[", i, "] is ", row, ", outside [0, ", places.rows - 1,
                    "]. Pass the row of the cache that the sequence reads.");
    }
    const Sequence sequence = sequences.at(i);
    const int end = sequence.first_key + sequence.mask.keys;
    const int key = places.first_without_page(static_cast<int>(row), sequence.first_key, end);
    if (key == end) continue;
    kCheck.reject("page_table[", row, ", ", key >> places.page_log2, "] is ",
                  places.entry_of(static_cast<int>(row), key), ", outside [0, ", places.pages - 1,
                  "]. Name a page for every key in use.");
  }
}

}  // namespace foveal
