// The direct kernels' launchers, and how their plans are read from Python.
#pragma once

#include "direct/direct.h"
#include "launcher.h"

namespace vk::direct {

using vk::read;

inline void read(py::handle from, FinishPlan& to) { VK_READ(float_input), VK_READ(channel_sums); }

inline void bind(py::module_& module) {
  module.def("direct", [](py::handle, py::handle problem, int device) {
    return launcher([p = parse<Problem>(problem)](const Call& call) { run_direct(p, call); }, device);
  });
  module.def("finish", planned_launcher<FinishPlan, run_finish>);
}

}  // namespace vk::direct
