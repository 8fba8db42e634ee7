// The gathering kernels' launchers, and how their plans are read from Python.
#pragma once

#include "launcher.h"

namespace vk::gather {

inline void bind(py::module_& module) {}

}  // namespace vk::gather
