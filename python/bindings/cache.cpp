#include "foveal/cache.hpp"

#include "bindings.hpp"
#include "operands.hpp"

namespace foveal::python {
namespace {

using namespace cache;

Books books_of(const NamedArguments& call) {
  return {.lengths = call.tensor<Output>("lengths"),
          .ledger = call.tensor<Output>("ledger"),
          .page_table = call.tensor_if_any<Output>("page_table"),
          .page_size = call.number<int64_t>("page_size"),
          .max_tokens = call.number<int64_t>("max_tokens"),
          .cache_index = call.tensor_if_any<Input>("sequences")};
}

Places places_of(const NamedArguments& call) {
  return {.lengths = call.tensor<Input>("lengths"),
          .page_table = call.tensor_if_any<Input>("page_table"),
          .cache_index = call.tensor_if_any<Input>("cache_index"),
          .key_starts = call.tensor_if_any<Input>("key_starts"),
          .queries_advance = call.flag("queries_advance")};
}

template <auto kBooksOf>
void run_append(const NamedArguments& call) {
  Append parsed{
      .key = call.tokens<Input>("k"),
      .value = call.tokens<Input>("v"),
      .offsets = call.tensor_if_any<Input>("cu_seqlens"),
      .books = kBooksOf(call),
      .keys = {call.tokens<Output>("keys"), call.tensor_if_any<Output>("k_coefficients")},
      .values = {call.tokens<Output>("values"), call.tensor_if_any<Output>("v_coefficients")},
      .key_lengths = call.tensor<Output>("key_lengths")};
  if (call.has("rotated_q")) parsed.rotated_query = call.tokens<Output>("rotated_q");
  if (call.has("q")) parsed.query = call.tokens<Input>("q");
  if (const auto cos = call.tensor_if_any<Input>("cos"))
    parsed.rotary = Rotary{*cos, call.tensor<Input>("sin"), call.flag("interleaved")};
  call.run(append, parsed, workspace_bytes(parsed));
}

void run_truncation(const NamedArguments& call) {
  const auto length = call.tensor<Input>("length");
  call.run(
      [&](const Books& books, const Resources& resources) { truncate(books, length, resources); },
      books_of(call));
}

}  // namespace

void bind_cache(nanobind::module_& module) {
  define_named(module, "cache_append", run_append<books_of>);
  define_named(module, "cache_write", run_append<places_of>);
  define_named(module, "cache_truncate", run_truncation);
  module.def("ledger_words", &ledger_words);
  module.def("check_cache", [](int used_pages, int fault, int sequence, int figure) {
    check({used_pages, {fault, sequence, figure}});
  });
}

}  // namespace foveal::python
