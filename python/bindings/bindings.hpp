#pragma once

#include <nanobind/nanobind.h>

namespace foveal::python {

void bind_attention(nanobind::module_& module);
void bind_backward(nanobind::module_& module);
void bind_cache(nanobind::module_& module);
void bind_fp8(nanobind::module_& module);
void bind_gemm(nanobind::module_& module);
void bind_mask(nanobind::module_& module);
void bind_merge(nanobind::module_& module);
void bind_quantize(nanobind::module_& module);
void bind_staging(nanobind::module_& module);
void bind_system(nanobind::module_& module);

}  // namespace foveal::python
