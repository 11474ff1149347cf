// The machine, the compiler and the cache, for `foveal info` and the tests.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "api/catalogue.hpp"
#include "bindings.hpp"
#include "cpu/backend.hpp"
#include "cuda/runtime/architectures.hpp"
#include "cuda/runtime/device.hpp"
#include "cuda/runtime/disk_cache.hpp"
#include "cuda/runtime/embedded_sources.hpp"
#include "cuda/runtime/nvrtc.hpp"
#include "cuda/runtime/toolkit.hpp"

namespace nb = nanobind;

namespace foveal::python {
namespace {

void bind_devices(nb::module_& module) {
  nb::class_<DeviceInfo>(module, "DeviceInfo")
      .def_ro("name", &DeviceInfo::name)
      .def_prop_ro("isa", [](const DeviceInfo& self) { return cpu::name_of(self.isa); })
      .def_ro("sm", &DeviceInfo::sm)
      .def_ro("multiprocessors", &DeviceInfo::multiprocessors)
      .def_ro("shared_memory_bytes", &DeviceInfo::shared_memory_bytes)
      .def_ro("memory_bytes", &DeviceInfo::memory_bytes);
  module.def("cpu", [] { return cpu::device_info(); });
  module.def("cpu_isas", [] {
    std::vector<std::string_view> names;
    for (const CpuIsa isa : cpu::available_isas()) names.push_back(cpu::name_of(isa));
    return names;
  });
  module.def("described_cpus", &cpu::described_cpus);
  module.def("gpus", [] { return std::vector(cuda::devices().begin(), cuda::devices().end()); });
  module.def("architectures", &cuda::known_architectures);
  module.def("described_gpu", &cuda::described_gpu);
  module.def("driver_version", &cuda::driver_version);
}

void bind_compiler(nb::module_& module) {
  using cuda::Nvrtc;
  using cuda::Program;
  const nb::call_guard<nb::gil_scoped_release> without_gil;

  module.def("prefer_toolkit_folders", &cuda::prefer_toolkit_folders);
  module.def("nvrtc", [] { return std::pair(Nvrtc::get().path(), Nvrtc::get().version()); });
  module.def("cache", [] {
    const auto cache = cuda::DiskCache::from_environment();
    const auto usage = cache.usage();
    return std::tuple(cache.folder().string(), usage.files, usage.bytes);
  });

  module.def("cache_is_trusted", [] { return cuda::DiskCache::from_environment().is_trusted(); });

  nb::class_<Program>(module, "Program")
      .def_ro("source", &Program::source)
      .def_ro("target", &Program::target)
      .def_ro("shared_bytes", &Program::shared_bytes)
      .def(
          "compiler_log",
          [](const Program& self) { return Nvrtc::get().compile(self.source, self.target).log; },
          without_gil)
      .def("fill_cache", &cuda::fill_cache, without_gil)
      .def("cubin", [](const Program& self) {
        const std::string cubin = cuda::cubin_of(self);
        return nb::bytes(cubin.data(), cubin.size());
      });
  module.def("programs", &cuda::sample_programs);
  module.def("embedded_sources", [] {
    std::vector<std::pair<std::string_view, std::string_view>> sources;
    for (const auto& source : cuda::embedded_sources())
      sources.emplace_back(source.name, source.text);
    return sources;
  });
}

}  // namespace

void bind_system(nb::module_& module) {
  bind_devices(module);
  bind_compiler(module);
}

}  // namespace foveal::python
