#include "foveal/cache.hpp"

#include "core/cache_faults.hpp"
#include "core/cache_layout.hpp"
#include "core/call_checks.hpp"
#include "core/problem.hpp"
#include "cpu/cache.hpp"
#include "cuda/ops/cache.hpp"

namespace foveal::cache {
namespace {

constexpr int64_t kHeadWords = sizeof(LedgerHead) / sizeof(int);
constexpr int64_t kMaxCount = int64_t{1} << 30;

using Shape = std::array<int64_t, 4>;

int64_t count_of(const Append& call) {
  return call.offsets ? larger<int64_t>(0, call.offsets->tensor.dim() - 1)
                      : call.key.tensor.batch();
}

template <class Operand>
const void* address_of(const std::optional<Operand>& operand) {
  return operand ? operand->data : nullptr;
}

class CacheChecks : public CallChecks {
 public:
  CacheChecks(const Books& books, const Resources& resources)
      : CallChecks(kOperation, "the cache", books.lengths.tensor.device, resources.cpu_threads) {}
  CacheChecks(const Append& call, const Resources& resources)
      : CallChecks(std::holds_alternative<Books>(call.books) ? kOperation : kOwnersOperation,
                   "the cache", call.keys.codes.tensor.device, resources.cpu_threads) {}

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
    return {.places = key_places(key, table, address_of(books.page_table), index),
            .lengths = words("lengths", books.lengths),
            .head = reinterpret_cast<LedgerHead*>(words("the ledger", books.ledger)),
            .room = clamped(books.max_tokens.value_or(kMaxCount), 0,
                            static_cast<int>(row_keys(key, table)))};
  }

  /// `store` holds the keys.
  Ledger ledger(const Places& given, int64_t count, const TensorDesc& store) {
    const ElementView index = integers("cache_index", given.cache_index, count);
    extent("the stored k", store);
    OptionalTensor table;
    if (given.page_table) {
      table = given.page_table->tensor;
      check_page_table(*this, store, *table, std::nullopt);
      read("page_table", *given.page_table);
    }
    const int64_t rows = table ? table->tokens() : store.batch();
    if ((index.present ? count > 0 && rows == 0 : rows != count) ||
        larger(rows, store.batch()) > kMaxCount) {
      reject("the call has ", count, " sequences, but the cache has ", rows,
             ". Pass a row for each, or indices.");
    }
    return {.places = key_places(store, table, address_of(given.page_table), index),
            .room = static_cast<int>(row_keys(store, table))};
  }

  ElementView source(const char* name, const Input& operand, const TensorDesc& key,
                     bool any_tokens = false) {
    const TensorDesc& tensor = operand.tensor;
    floating(name, tensor);
    if (tensor.dtype != key.dtype) {
      reject(name, " is ", name_of(tensor.dtype), " but k is ", name_of(key.dtype),
             ". Convert them to one type.");
    }
    shape(name, tensor,
          {key.batch(), tensor.heads(), (any_tokens ? tensor : key).tokens(), tensor.dim()},
          "as many sequences and as many tokens as k has");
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
            stored_tokens(codes, store.codes.data, coefficients, address_of(store.coefficients)),
            Divisor(larger(1, static_cast<int>(given.tokens()))),
            Divisor(static_cast<int>(given.heads())),
            Divisor(static_cast<int>(groups)),
            static_cast<int>(work)};
  }
};

/// Fills in where the tokens go, by the owner's books.
void place(const Append& call, const Places& places, CacheChecks& checks, TokenPass& pass) {
  if (call.offsets) checks.reject("packed tokens need a ledger. Pass a batch item for each.");
  const int64_t count = count_of(call), keys = call.key.tensor.tokens();
  const int64_t queries = call.query ? call.query->tensor.tokens() : 0;
  const int64_t turned =
      larger(keys, places.queries_advance ? queries : smaller<int64_t>(queries, 1));
  const int64_t positions = call.rotary ? call.rotary->cos.tensor.tokens() : 2 * kMaxCount;
  pass.queries_advance = places.queries_advance;
  pass.books.sequences.queries = static_cast<int>(larger(keys, queries));
  pass.books.owners = {.lengths = checks.integers("the lengths", places.lengths, count),
                       .starts = checks.integers("key_starts", places.key_starts, count),
                       .new_keys = static_cast<int>(keys),
                       .last_turned = clamped(positions - turned, -1, kMaxCount)};
  pass.books.ledger = checks.ledger(places, count, call.keys.codes.tensor);
}

TokenPass pass_of(const Append& call, const Resources& resources) {
  const TensorDesc& key = call.key.tensor;
  const int64_t count = count_of(call);
  const Books* const own_books = std::get_if<Books>(&call.books);
  CacheChecks checks(call, resources);
  if (call.offsets && key.batch() != 1) {
    checks.reject("packed sequences need a batch of 1, but k is ", bracketed(key.shape),
                  ". View the tokens as [1, heads, total, dim].");
  }
  if (call.rotated_query && !call.query) checks.reject("there is no q to rotate. Pass one.");
  if (workspace_bytes(call) > 0)
    checks.address("the workspace", resources.workspace, alignof(Claim));

  const ElementView keys = checks.source("k", call.key, key),
                    values = checks.source("v", call.value, key);
  const ElementView queries =
      call.query ? checks.source("q", *call.query, key, own_books == nullptr) : ElementView{};
  if (call.query && call.query->tensor.dim() != key.dim())
    checks.reject("q has ", call.query->tensor.dim(), " channels but k has ", key.dim(),
                  ". Pass the same head dim.");
  TokenPass pass{.rotary = call.rotary ? checks.tables(*call.rotary, key.dim()) : RotaryTables{}};
  ClaimPass& books = pass.books;
  books.sequences = {.count = count,
                     .queries = static_cast<int>(key.tokens()),
                     .query_offsets = checks.integers("cu_seqlens", call.offsets, count + 1)};
  if (own_books != nullptr) {
    books.ledger = checks.ledger(*own_books, count);
    if (call.rotary)
      books.ledger.room = clamped(call.rotary->cos.tensor.tokens(), 0, books.ledger.room);
  } else {
    place(call, std::get<Places>(call.books), checks, pass);
  }
  books.claims = static_cast<Claim*>(resources.workspace);
  checks.dtype("key_lengths", call.key_lengths.tensor, {DType::int32});
  checks.vector("key_lengths", call.key_lengths.tensor, count);
  books.key_lengths = checks.write("key_lengths", call.key_lengths);

  const KeyPlaces& places = books.ledger.places;
  const int64_t items = places.table.present ? places.pages : places.rows;
  const int64_t tokens =
      own_books != nullptr ? own_books->page_size : call.keys.codes.tensor.tokens();
  auto& [query_transfer, key_transfer, value_transfer] = pass.transfers;
  key_transfer = checks.transfer("k", key, keys, call.keys, items, tokens);
  value_transfer = checks.transfer("v", call.value.tensor, values, call.values, items, tokens);
  if (call.query && call.rotated_query) {
    const TensorDesc& query = call.query->tensor;
    query_transfer =
        checks.transfer("q", query, queries, {*call.rotated_query}, key.batch(), query.tokens());
  }
  return pass;
}

}  // namespace

int64_t ledger_words(int64_t rows, int64_t pages) { return kHeadWords + rows + pages; }

size_t workspace_bytes(const Append& call) { return count_of(call) * sizeof(Claim); }

void append(const Append& call, const Resources& resources) {
  const TokenPass pass = pass_of(call, resources);
  if (const Device device = call.key.tensor.device; device.kind == DeviceKind::cuda)
    return cuda::append(pass, device.index, resources.stream);
  if (!pass.books.has_ledger()) check_owners_books(pass.books);
  cpu::keep_books(pass.books);
  if (pass.books.has_ledger()) report(*pass.books.ledger.head);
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

}  // namespace foveal::cache
