// From the C interface's structs and numbers to C++. Only what C++'s types cannot hold is refused
// here: the library checks the rest.
#pragma once

#include <algorithm>
#include <cstring>
#include <optional>
#include <span>
#include <utility>

#include "c/first_sizes.hpp"
#include "c/status.hpp"
#include "core/problem.hpp"
#include "core/text.hpp"
#include "foveal/operands.hpp"

/// A field of the struct `args`, with its name for messages.
#define FIELD(name) (foveal::c::Named{#name, args.name})

namespace foveal::c {

template <class T>
struct Named {
  const char* name;
  T value;
};

template <class T>
Named(const char*, T) -> Named<T>;

template <class... Parts>
[[noreturn]] void reject(const Parts&... parts) {
  fail(ErrorCode::invalid_argument, parts...);
}

template <class T>
T& required(const char* name, T* pointer) {
  if (pointer == nullptr) reject(name, " is NULL, but is required.");
  return *pointer;
}

template <class T>
std::optional<T> if_given(const T* number) {
  return number != nullptr ? std::optional(*number) : std::nullopt;
}

template <class T>
std::optional<T> unless_zero(T number) {
  return number != 0 ? std::optional(number) : std::nullopt;
}

/// The caller's struct, which may be of any version, as one of ours.
template <class Struct>
Struct read(const char* name, const Struct* given) {
  constexpr uint64_t kFieldBytes = 8, kLargestStructBytes = 4096;
  const auto* bytes = reinterpret_cast<const unsigned char*>(&required(name, given));
  uint64_t size = 0;
  std::memcpy(&size, bytes, sizeof(size));
  if (size < FirstSize<Struct>::kBytes || size % kFieldBytes != 0 || size > kLargestStructBytes)
    reject("the size of ", name, " is ", size, ". Set that field to the struct's sizeof.");
  for (uint64_t at = sizeof(Struct); at < size; ++at) {
    if (bytes[at] == 0) continue;
    fail(ErrorCode::unsupported, name, " sets a field at byte ", at - at % kFieldBytes,
         ", which foveal " FOVEAL_VERSION_STRING
         " does not know. Leave it 0, or use a later library.");
  }
  Struct known{};
  std::memcpy(&known, bytes, std::min<uint64_t>(size, sizeof(Struct)));
  return known;
}

inline int64_t within(Named<int64_t> field, int64_t least, int64_t most) {
  if (field.value < least || field.value > most)
    reject(field.name, " is ", field.value, ". Pass ", least, " to ", most, ".");
  return field.value;
}

inline bool flag(Named<int64_t> field) { return within(field, 0, 1) == 1; }

inline int integer(Named<int64_t> field) {
  if (!std::in_range<int>(field.value))
    reject(field.name, " is ", field.value, ", which does not fit 32 bits.");
  return static_cast<int>(field.value);
}

/// `values` are in the order of their C constants, which count from `first`. The C++ enums are thus
/// free to change.
template <class Enum>
Enum one_of(Named<int64_t> field, std::initializer_list<Enum> values, int64_t first = 0) {
  if (field.value >= first + std::ssize(values)) {
    fail(ErrorCode::unsupported, field.name, " is ", field.value,
         ", which foveal " FOVEAL_VERSION_STRING " does not know. Pass ", first, " to ",
         first + std::ssize(values) - 1, ", or use a later library.");
  }
  return std::data(values)[within(field, first, first + std::ssize(values) - 1) - first];
}

inline DType dtype_of(Named<int64_t> field) {
  using enum DType;
  return one_of(
      field, {float16, bfloat16, float32, float8_e4m3fn, float8_e5m2, boolean, int32, int64, int8},
      FOVEAL_FLOAT16);
}

/// Serves as an Input or as an Output.
struct Tensor : Output {
  operator Input() const { return {tensor, data}; }
};

inline Tensor tensor_of(Named<const foveal_tensor*> field) {
  const foveal_tensor args = read(field.name, field.value);
  try {
    const int64_t rank = within(FIELD(rank), 0, 4);
    if (std::any_of(args.shape + rank, std::end(args.shape),
                    [](int64_t size) { return size != 0; }))
      reject("shape has more axes than the rank of ", rank, ".");
    const Device device{one_of(FIELD(device), {DeviceKind::cpu, DeviceKind::cuda}),
                        integer(FIELD(device_index))};
    if (device.kind == DeviceKind::cpu) within(FIELD(device_index), 0, 0);

    std::array<int64_t, 4> shape{1, 1, 1, 1};
    std::copy_n(args.shape, rank, shape.end() - rank);
    TensorDesc tensor = dense_floats(device, shape);
    if (args.strides != nullptr) std::copy_n(args.strides, rank, tensor.strides.end() - rank);
    tensor.dtype = dtype_of(FIELD(dtype));
    tensor.alignment_bytes = alignment_of(args.data);
    return {{tensor, args.data}};
  } catch (const Error& error) {
    fail(error.code(), field.name, "'s ", error.what());
  }
}

inline std::optional<Tensor> tensor_if_any(Named<const foveal_tensor*> field) {
  return field.value != nullptr ? std::optional(tensor_of(field)) : std::nullopt;
}

template <class Args>
std::array<int64_t, 2> mask_block_of(const Args& args) {
  return {unless_zero(args.mask_block_queries).value_or(1),
          unless_zero(args.mask_block_keys).value_or(1)};
}

/// For a call that needs so much workspace.
inline Resources resources_of(const foveal_resources* given, size_t needed_bytes,
                              int cpu_threads = 0) {
  const foveal_resources resources =
      given != nullptr ? read("resources", given) : foveal_resources{};
  if (resources.workspace_bytes < needed_bytes) {
    throw WorkspaceTooSmall(concat("workspace_bytes is ", resources.workspace_bytes,
                                   ", but the call needs ", needed_bytes,
                                   ". Pass a workspace of at least that size."));
  }
  return {cpu_threads, resources.stream, resources.workspace};
}

}  // namespace foveal::c
