#include "cpu/backend.hpp"

namespace foveal::cpu {

std::string_view name_of(CpuIsa) { return "portable"; }
std::vector<CpuIsa> available_isas() { return {CpuIsa::portable}; }
const DeviceInfo& device_info() {
  static const DeviceInfo info{.name = "CPU"};
  return info;
}
KernelList kernels() { return {}; }

}  // namespace foveal::cpu
