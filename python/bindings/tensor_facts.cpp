#include "tensor_facts.hpp"

#include <set>
#include <string>
#include <unordered_map>

#include "arguments.hpp"
#include "core/text.hpp"

namespace nb = nanobind;

namespace foveal::python {
namespace {

nb::handle interned(const char* name) { return PyUnicode_InternFromString(name); }

/// Looking an attribute up by a C string would take longer than reading it.
struct Attributes {
  nb::handle is_neg = interned("is_neg"), data_ptr = interned("data_ptr"),
             shape = interned("shape"), stride = interned("stride"), dtype = interned("dtype"),
             is_cuda = interned("is_cuda"), is_cpu = interned("is_cpu"),
             get_device = interned("get_device");
};

// The interpreter's lock guards the tables.

std::string_view lasting(std::string_view text) {
  static auto& texts = *new std::set<std::string, std::less<>>();
  return *texts.emplace(text).first;
}

/// A type that redefines PyTorch's operators decides what its memory means, if it has any.
void refuse_redefining_type(nb::handle type) {
  static auto& plain = *new std::set<PyObject*>();
  if (plain.contains(type.ptr())) return;
  const nb::object usual = nb::module_::import_("torch").attr("Tensor").attr("__torch_dispatch__");
  if (!type.attr("__torch_dispatch__").is(usual)) {
    fail(ErrorCode::unsupported, "this call reads its tensors' memory, so it cannot take a ",
         text_of(nb::str(type.attr("__name__"))), ". Pass a plain torch.Tensor.");
  }
  plain.insert(type.inc_ref().ptr());
}

/// Where there is no storage, as after FSDP has freed it, a view's address is its offset.
void refuse_view_of_nothing(nb::handle tensor, uintptr_t address) {
  constexpr uint64_t kMostOffset = uint64_t{1}
                                   << 44;  // Most addresses lie above, and cost nothing.
  if (address == 0 || address > kMostOffset) return;
  if (address == nb::cast<uintptr_t>(tensor.attr("storage_offset")() * tensor.attr("itemsize")))
    fail(ErrorCode::invalid_argument, "a tensor has no memory. Pass an allocated tensor.");
}

}  // namespace

std::string_view dtype_name(nb::handle dtype) {
  static auto& names = *new std::unordered_map<PyObject*, std::string_view>();
  if (const auto known = names.find(dtype.ptr()); known != names.end()) return known->second;
  constexpr std::string_view kPrefix = "torch.";
  const nb::str whole(dtype);
  const std::string_view text = text_of(whole);
  if (!text.starts_with(kPrefix)) return lasting(text);
  return names[dtype.inc_ref().ptr()] = lasting(text.substr(kPrefix.size()));
}

TensorFacts facts_of(nb::handle tensor) {
  const auto tuple = [](const nb::object& object) { return nb::cast<nb::tuple>(object); };
  if (nb::isinstance<nb::tuple>(tensor)) {
    return {nb::cast<uintptr_t>(tensor[0]),
            tuple(tensor[1]),
            tuple(tensor[2]),
            text_of(tensor[3]),
            text_of(tensor[4]),
            nb::cast<int>(tensor[5])};
  }
  static const Attributes kThe;
  refuse_redefining_type(tensor.type());
  if (tensor.attr(kThe.is_neg)().is(Py_True)) {
    fail(ErrorCode::unsupported,
         "a tensor is lazily negated, so its memory has the wrong sign. Pass x.resolve_neg().");
  }
  TensorFacts facts{nb::cast<uintptr_t>(tensor.attr(kThe.data_ptr)()),
                    tuple(tensor.attr(kThe.shape)),
                    tuple(tensor.attr(kThe.stride)()),
                    dtype_name(tensor.attr(kThe.dtype)),
                    "cpu",
                    -1};
  if (nb::getattr(tensor, kThe.is_cuda).is(Py_True)) {
    facts.device_kind = "cuda";
    facts.device_index = nb::cast<int>(tensor.attr(kThe.get_device)());
  } else if (!nb::getattr(tensor, kThe.is_cpu).is(Py_True)) {
    facts.device_kind = lasting(text_of(nb::getattr(tensor.attr("device"), "type")));
    return facts;
  }
  refuse_view_of_nothing(tensor, facts.address);
  return facts;
}

}  // namespace foveal::python
