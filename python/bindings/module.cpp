// foveal._core. Private: python/foveal/_core.pyi describes it.
#include <exception>

#include "bindings.hpp"
#include "foveal/error.hpp"

namespace nb = nanobind;

namespace {

const char* exception_name(foveal::ErrorCode code) {
  if (code == foveal::ErrorCode::invalid_argument) return "InvalidArgumentError";
  if (code == foveal::ErrorCode::cache_full) return "CacheFullError";
  return code == foveal::ErrorCode::unsupported ? "UnsupportedError" : "BackendError";
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const foveal::Error& error) {
    const nb::object type =
        nb::module_::import_("foveal._errors").attr(exception_name(error.code()));
    PyErr_Format(type.ptr(), "%s", error.what());  // Survives a path that is not UTF-8.
  }
}

}  // namespace

NB_MODULE(_core, module) {
  nb::register_exception_translator(translate);
  foveal::python::bind_attention(module);
  foveal::python::bind_backward(module);
  foveal::python::bind_cache(module);
  foveal::python::bind_fp8(module);
  foveal::python::bind_gemm(module);
  foveal::python::bind_mask(module);
  foveal::python::bind_merge(module);
  foveal::python::bind_quantize(module);
  foveal::python::bind_staging(module);
  foveal::python::bind_system(module);
}
