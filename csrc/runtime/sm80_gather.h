// The gathering kernels' launchers, and how their plans are read from Python.
#pragma once

#include "runtime/launcher.h"
#include "sm80/gather/plans.h"

namespace vk::gather {

using vk::read;

inline void read(py::handle from, Source& to) { VK_READ(load_mode), VK_READ(offset); }

inline void read(py::handle from, GemmPlan& to) {
  VK_READ(math), VK_READ(shape), VK_READ(stages), VK_READ(split_k), VK_READ(channels), VK_READ(stride);
  VK_READ(planar), VK_READ(parts), VK_READ(input), VK_READ(other), VK_READ(shared_bytes);
}

inline void read(py::handle from, StemPlan& to) {
  VK_READ(math), VK_READ(channels), VK_READ(tile), VK_READ(images), VK_READ(blocks), VK_READ(shared_bytes);
}

inline void read(py::handle from, ScatterPlan& to) {
  VK_READ(math), VK_READ(columns), VK_READ(tile), VK_READ(blocks), VK_READ(vectors), VK_READ(shared_bytes);
}

inline void read(py::handle from, BandPlan& to) {
  VK_READ(math), VK_READ(tile), VK_READ(images), VK_READ(input), VK_READ(other), VK_READ(shared_bytes);
}

inline void read(py::handle from, PatchGradientPlan& to) {
  VK_READ(math), VK_READ(channels), VK_READ(tile), VK_READ(images), VK_READ(tap_sets), VK_READ(split_k);
  VK_READ(input), VK_READ(other), VK_READ(shared_bytes);
}

inline void bind(py::module_& module) {
  module.def("gather_band", planned_launcher<BandPlan, run_band>);
  module.def("gather_band_gradient", planned_launcher<PatchGradientPlan, run_band_gradient>);
  module.def("gather_stem_gradient", planned_launcher<PatchGradientPlan, run_stem_gradient>);
  module.def("gather_stem", planned_launcher<StemPlan, run_stem>);
  module.def("gather_scatter", planned_launcher<ScatterPlan, run_scatter>);
  module.def("gather_convolution", planned_launcher<GemmPlan, run_convolution>);
  module.def("gather_weight_gradient", planned_launcher<GemmPlan, run_weight_gradient>);
}

}  // namespace vk::gather
