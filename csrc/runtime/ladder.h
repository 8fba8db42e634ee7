// The launchers of the ladder's steps, and how their plans are read from Python.
#pragma once

#include "runtime/launcher.h"
#include "study/plans.h"

namespace vk::study {

using vk::read;

inline void read(py::handle from, ProductPlan& to) {
  VK_READ(vectors), VK_READ(shared_weights), VK_READ(taps_inside), VK_READ(zero_line), VK_READ(register_tiles);
}

inline void read(py::handle, WinogradPlan&) {}
inline void read(py::handle from, HopperPlan& to) { VK_READ(step), VK_READ(blocks); }

inline void bind_fp32(py::module_& module) {
  module.def("product", planned_launcher<ProductPlan, run_product>);
  module.def("winograd", planned_launcher<WinogradPlan, run_winograd>);
}

inline void bind_hopper(py::module_& module) { module.def("hopper_step", planned_launcher<HopperPlan, run_hopper>); }

}  // namespace vk::study
