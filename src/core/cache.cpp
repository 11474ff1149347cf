#include "foveal/cache.hpp"

#include <bit>

#include "core/cache_layout.hpp"
#include "core/call_checks.hpp"
#include "core/problem.hpp"
#include "cpu/cache.hpp"
#include "cuda/ops/cache.hpp"

namespace foveal::cache {
namespace {

constexpr const char* kOperation = "KVCache";
constexpr int64_t kHeadWords = sizeof(LedgerHead) / sizeof(int);
constexpr int64_t kMaxCount = int64_t{1} << 30;

using Shape = std::array<int64_t, 4>;

int64_t count_of(const Append& call) {
  return call.offsets ? larger<int64_t>(0, call.offsets->tensor.dim() - 1)
                      : call.key.tensor.batch();
}

class CacheChecks : public CallChecks {
 public:
  CacheChecks(const Books& books, const Resources& resources)
      : CallChecks(kOperation, "the cache", books.lengths.tensor.device, resources.cpu_threads) {}

  void shape(const std::string& name, const TensorDesc& tensor, const Shape& needed,
             const char* axes) const {
    if (tensor.shape == needed) return;
    reject(name, " is ", bracketed(tensor.shape), ", but must be ", bracketed(needed), ". Pass ",
           axes, ".");
  }

  void vector(const char* name, const TensorDesc& tensor, int64_t count) const {
    if (tensor.shape == Shape{1, 1, 1, count}) return;
    reject(name, " is ", short_shape(tensor.shape), ". Pass ", count, " integers.");
  }

  ElementView integers(const char* name, const std::optional<Input>& operand, int64_t count) {
    if (!operand) return {};
    dtype(name, operand->tensor, {DType::int32, DType::int64});
    vector(name, operand->tensor, count);
    return read(name, *operand);
  }

  int* words(const char* name, const Output& operand) {
    dtype(name, operand.tensor, {DType::int32});
    vector(name, operand.tensor, operand.tensor.dim());
    if (operand.tensor.dim() > 1 && operand.tensor.strides[3] != 1)
      reject(name, " has gaps. Pass a dense tensor.");
    return reinterpret_cast<int*>(write(name, operand).data);
  }

  /// All else that the call reads must have been viewed.
  Ledger ledger(const Books& books, int64_t count) {
    const int64_t rows = books.lengths.tensor.dim();
    const int64_t pages = books.ledger.tensor.dim() - ledger_words(rows, 0);
    if (rows == 0 || pages < 0 || (pages > 0) != books.page_table.has_value() ||
        rows + pages > kMaxCount)
      reject("the ledger does not fit the cache. Pass one of ledger_words(rows, pages) words.");
    if (!books.cache_index && count != rows) {
      reject("the call has ", count, " sequences, but the cache has ", rows,
             ". Pass sequences= to say which.");
    }
    if (count > rows)
      reject("the call has ", count, " sequences, but the cache has ", rows,
             ". Name each at most once.");
    const ElementView index = integers("sequences", books.cache_index, count);
    const TensorDesc key{.shape = {books.page_table ? pages : rows, 1, books.page_size, 1}};
    extent("a row or page", key);
    OptionalTensor table;
    if (books.page_table) {
      table = books.page_table->tensor;
      dtype("page_table", *table, {DType::int32});
      check_page_table(*this, key, *table, rows);
      if (rows * table->dim() > kMaxCount)
        reject("the page table has over 2^30 entries. Use larger pages.");
      write("page_table", *books.page_table);
    }
    return {.places = key_places(key, table, table ? books.page_table->data : nullptr, index),
            .lengths = words("lengths", books.lengths),
            .head = reinterpret_cast<LedgerHead*>(words("the ledger", books.ledger)),
            .room = clamped(books.max_tokens.value_or(kMaxCount), 0,
                            static_cast<int>(row_keys(key, table)))};
  }

  ElementView source(const char* name, const Input& operand, const TensorDesc& key) {
    const TensorDesc& tensor = operand.tensor;
    floating(name, tensor);
    if (tensor.dtype != key.dtype) {
      reject(name, " is ", name_of(tensor.dtype), " but k is ", name_of(key.dtype),
             ". Convert them to one type.");
    }
    shape(name, tensor, {key.batch(), tensor.heads(), key.tokens(), tensor.dim()},
          "as many tokens as k has");
    return read(name, operand);
  }

  RotaryTables tables(const Rotary& rotary, int64_t dim) {
    const TensorDesc& cos = rotary.cos.tensor;
    floating("cos", cos);
    dtype("sin", rotary.sin.tensor, {cos.dtype});
    if (cos.batch() != 1 || cos.heads() != 1 || 2 * cos.dim() > dim ||
        rotary.sin.tensor.shape != cos.shape) {
      reject("cos is ", short_shape(cos.shape), " and sin is ",
             short_shape(rotary.sin.tensor.shape),
             ". Pass [positions, pairs] for both, with at most ", dim / 2, " pairs.");
    }
    return {read("cos", rotary.cos), read("sin", rotary.sin), static_cast<int>(cos.dim()),
            rotary.interleaved};
  }

  /// `extent` has the first and the third axis of the store.
  Transfer transfer(const std::string& name, const TensorDesc& given, const ElementView& source,
                    const Store& store, int64_t items, int64_t tokens) {
    const TensorDesc& codes = store.codes.tensor;
    const std::string stored = "the stored " + name;
    shape(stored, codes, {items, codes.heads(), tokens, codes.dim()},
          "the tensor that the books are of");
    shape(name, given, {given.batch(), codes.heads(), given.tokens(), channels_of(codes)},
          "[sequences, heads, tokens, dim]");
    OptionalTensor coefficients;
    if (store.coefficients) {
      coefficients = store.coefficients->tensor;
      dtype(stored.c_str(), codes,
            {DType::float8_e4m3fn, DType::float8_e5m2, DType::int8, DType::int32});
      check_coefficients(*this, name + "_coefficients", codes, *coefficients);
      if (codes.dim() % (coefficients->dim() / 2) != 0)
        reject("a group of ", name, " ends within a word. Use groups of a multiple of 8 channels.");
      write(name + "_coefficients", *store.coefficients);
    } else if (codes.dtype != given.dtype) {
      reject(name, " is ", name_of(given.dtype), " but the cache holds ", name_of(codes.dtype),
             ". Convert it.");
    }
    write(stored, store.codes);
    const int64_t groups = coefficients ? coefficients->dim() / 2 : 1;
    const double work = static_cast<double>(given.batch()) * static_cast<double>(given.heads()) *
                        static_cast<double>(given.tokens()) * static_cast<double>(groups);
    if (work > kMaxCount) reject(name, " has over 2^30 rows or groups. Append it in parts.");
    if (given.heads() == 0 || given.dim() == 0)
      reject(name, " is ", bracketed(given.shape), ". Pass at least a head and a channel.");
    return {source,
            stored_tokens(codes, store.codes.data, coefficients,
                          coefficients ? store.coefficients->data : nullptr),
            Divisor(static_cast<int>(given.heads())), Divisor(static_cast<int>(groups)),
            static_cast<int>(work)};
  }
};

TokenPass pass_of(const Append& call, const Resources& resources) {
  const TensorDesc& key = call.key.tensor;
  const int64_t count = count_of(call);
  CacheChecks checks(call.books, resources);
  if (call.offsets && key.batch() != 1) {
    checks.reject("packed sequences need a batch of 1, but k is ", bracketed(key.shape),
                  ". View the tokens as [1, heads, total, dim].");
  }
  if (call.rotated_query && !call.query) checks.reject("there is no q to rotate. Pass one.");
  if (workspace_bytes(call) > 0)
    checks.address("the workspace", resources.workspace, alignof(Claim));

  const ElementView keys = checks.source("k", call.key, key),
                    values = checks.source("v", call.value, key);
  const ElementView queries = call.query ? checks.source("q", *call.query, key) : ElementView{};
  if (call.query && call.query->tensor.dim() != key.dim())
    checks.reject("q has ", call.query->tensor.dim(), " channels but k has ", key.dim(),
                  ". Pass the same head dim.");
  TokenPass pass{.rotary = call.rotary ? checks.tables(*call.rotary, key.dim()) : RotaryTables{},
                 .tokens = Divisor(larger(1, static_cast<int>(key.tokens())))};
  ClaimPass& books = pass.books;
  books.sequences = {.count = count,
                     .queries = static_cast<int>(key.tokens()),
                     .query_offsets = checks.integers("cu_seqlens", call.offsets, count + 1)};
  books.ledger = checks.ledger(call.books, count);
  if (call.rotary)
    books.ledger.room = clamped(call.rotary->cos.tensor.tokens(), 0, books.ledger.room);
  books.claims = static_cast<Claim*>(resources.workspace);
  checks.dtype("key_lengths", call.key_lengths.tensor, {DType::int32});
  checks.vector("key_lengths", call.key_lengths.tensor, count);
  books.key_lengths = checks.write("key_lengths", call.key_lengths);

  const KeyPlaces& places = books.ledger.places;
  const int64_t items = places.table.present ? places.pages : places.rows;
  auto& [query_transfer, key_transfer, value_transfer] = pass.transfers;
  key_transfer = checks.transfer("k", key, keys, call.keys, items, call.books.page_size);
  value_transfer =
      checks.transfer("v", call.value.tensor, values, call.values, items, call.books.page_size);
  if (call.query && call.rotated_query) {
    query_transfer = checks.transfer("q", call.query->tensor, queries, {*call.rotated_query},
                                     key.batch(), key.tokens());
  }
  return pass;
}

/// A CPU reports at once, and so leaves no refusal behind.
void report(LedgerHead& head) {
  const auto status = std::bit_cast<Status>(head);
  head = {head.used_pages};
  check(status);
}

}  // namespace

int64_t ledger_words(int64_t rows, int64_t pages) { return kHeadWords + rows + pages; }

size_t workspace_bytes(const Append& call) { return count_of(call) * sizeof(Claim); }

void append(const Append& call, const Resources& resources) {
  const TokenPass pass = pass_of(call, resources);
  if (const Device device = call.key.tensor.device; device.kind == DeviceKind::cuda)
    return cuda::append(pass, device.index, resources.stream);
  cpu::keep_books(pass.books);
  report(*pass.books.ledger.head);
  cpu::move_tokens(pass, resources.cpu_threads);
}

void truncate(const Books& books, const Input& lengths, const Resources& resources) {
  CacheChecks checks(books, resources);
  const int64_t count =
      (books.cache_index ? books.cache_index->tensor : books.lengths.tensor).dim();
  const ElementView kept = checks.integers("length", lengths, count);
  const TruncationPass pass{checks.ledger(books, count), static_cast<int>(count), kept};
  if (const Device device = lengths.tensor.device; device.kind == DeviceKind::cuda)
    return cuda::truncate(pass, device.index, resources.stream);
  cpu::keep_books(pass);
  report(*pass.ledger.head);
}

void check(const Status& status) {
  const auto head = std::bit_cast<LedgerHead>(status);
  const auto refuse = [&](ErrorCode code, const auto&... parts) {
    fail(code, kOperation, ": ", parts..., " The cache is as it was before that call.");
  };
  const int sequence = head.sequence, figure = head.figure;
  using enum ErrorCode;
  switch (head.fault) {
    case Fault::none:
      return;
    case Fault::no_room:
      return refuse(cache_full, "sequence ", sequence, " of a call would have ", figure,
                    " tokens, beyond max_tokens. Truncate it, or use a larger cache.");
    case Fault::no_pages:
      return refuse(cache_full, "a call needs ", figure, " more pages than the ", head.used_pages,
                    " in use, and so many are not free. Truncate a sequence, or use more pages.");
    case Fault::bad_row:
      return refuse(invalid_argument, "sequences[", sequence, "] is ", figure,
                    ". Name one that the cache has.");
    case Fault::repeated_row:
      return refuse(invalid_argument, "sequences holds ", figure,
                    " twice. Name each at most once.");
    case Fault::bad_offsets:
      return refuse(invalid_argument, "cu_seqlens holds ", figure, " for sequence ", sequence,
                    ". Pass offsets that do not fall, and lie within the tokens.");
    case Fault::bad_length:
      return refuse(invalid_argument, "the length of sequence ", sequence, " of a call is ", figure,
                    ". Keep lengths between 0 and max_tokens.");
    case Fault::bad_page:
      return refuse(invalid_argument, "sequence ", sequence, " of a call has page ", figure,
                    ", which the cache lacks. Do not write to its page_table.");
  }
  refuse(invalid_argument, "the ledger is damaged. Use a new cache.");
}

}  // namespace foveal::cache
