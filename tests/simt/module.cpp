// The portable block kernels, compiled for the CPU.
#include "launcher.h"

PYBIND11_MODULE(simulated_kernels, module) {
  module.def("mma", vk::planned_launcher<vk::portable::MmaPlan, vk::portable::run_mma>);
  module.def("product", vk::planned_launcher<vk::portable::ProductPlan, vk::portable::run_product>);
}
