// The gathering kernels' launchers, and how their plans are read from Python.
#pragma once

#include "gather/plans.h"
#include "launcher.h"

namespace vk::gather {

using vk::read;

inline void read(py::handle from, Source& to) { VK_READ(feed), VK_READ(offset); }

inline void read(py::handle from, GemmPlan& to) {
  VK_READ(math), VK_READ(shape), VK_READ(stages), VK_READ(splits), VK_READ(channels), VK_READ(stride);
  VK_READ(input), VK_READ(other), VK_READ(shared_bytes);
}

inline void bind(py::module_& module) {
  module.def("gather_convolution", planned_launcher<GemmPlan, run_convolution>);
  module.def("gather_weight_gradient", planned_launcher<GemmPlan, run_weight_gradient>);
}

}  // namespace vk::gather
