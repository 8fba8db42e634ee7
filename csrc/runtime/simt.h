// The direct kernels' launchers, and how their plans are read from Python.
#pragma once

#include "runtime/cast.h"
#include "runtime/distance.h"
#include "runtime/launcher.h"
#include "simt/plans.h"

namespace vk::simt {

using vk::read;

inline void read(py::handle from, DirectPointwisePlan& to) { VK_READ(float_input), VK_READ(channel_sums); }

inline void read(py::handle from, ThreadGroup& to) {
  VK_READ(columns), VK_READ(lanes), VK_READ(adjacent_lanes), VK_READ(rounds);
}

inline void read(py::handle from, View& to) { VK_READ(stride), VK_READ(access); }

inline void read(py::handle from, PointwisePlan& to) {
  read(from, static_cast<DirectPointwisePlan&>(to));
  VK_READ(threads), VK_READ(size), VK_READ(input), VK_READ(output), VK_READ(residual), VK_READ(kept),
      VK_READ(mask_stride);
}

inline void read(py::handle from, DepthwisePlan& to) {
  VK_READ(threads), VK_READ(vectors), VK_READ(width), VK_READ(segment_taps), VK_READ(along_y), VK_READ(spread);
  VK_READ(parts);
}

inline void read(py::handle from, StencilPlan& to) { VK_READ(threads), VK_READ(planar); }

inline void read(py::handle from, RowGrid& to) {
  VK_READ(vectors), VK_READ(columns), VK_READ(lanes), VK_READ(slabs), VK_READ(chunks);
}

inline void read(py::handle from, NormPlan& to) {
  VK_READ(grid), VK_READ(momentum), VK_READ(float_shift), VK_READ(epsilon), VK_READ(given_moments);
  VK_READ(scale_image_stride), VK_READ(bias_image_stride), VK_READ(over_channels), VK_READ(image_sums);
}

inline void read(py::handle from, ChannelNormPlan& to) {
  VK_READ(vectors), VK_READ(centres), VK_READ(share), VK_READ(epsilon), VK_READ(floor), VK_READ(lanes), VK_READ(blocks);
}

inline void read(py::handle from, FactorsPlan& to) { VK_READ(reach); }

inline void read(py::handle from, ResamplePlan& to) { VK_READ(method), VK_READ(grid), VK_READ(value); }

template <void (*kRun)(const Problem&, const Call&)>
Launcher unplanned_launcher(py::handle, py::handle problem, int device) {
  return {[p = parse<Problem>(problem)](const Call& call) { kRun(p, call); }, device};
}

inline void bind(py::module_& module) {
  bind_cast(module);
  bind_distance(module);
  module.def("direct", unplanned_launcher<run_direct>);
  module.def("narrow_weights", unplanned_launcher<run_narrow_weights>);
  module.def("factors", planned_launcher<FactorsPlan, run_factors>);
  module.def("direct_pointwise", planned_launcher<DirectPointwisePlan, run_direct_pointwise>);
  module.def("pointwise", planned_launcher<PointwisePlan, run_pointwise>);
  module.def("statistics", planned_launcher<NormPlan, run_statistics>);
  module.def("norm_gradient", planned_launcher<NormPlan, run_norm_gradient>);
  module.def("norm", planned_launcher<NormPlan, run_norm>);
  module.def("channel_norm", planned_launcher<ChannelNormPlan, run_channel_norm>);
  module.def("channel_norm_terms", planned_launcher<ChannelNormPlan, run_channel_norm_terms>);
  module.def("resample", planned_launcher<ResamplePlan, run_resample>);
  module.def("resample_gradient", planned_launcher<ResamplePlan, run_resample_gradient>);
  module.def("stencil", planned_launcher<StencilPlan, run_stencil>);
  module.def("depthwise", planned_launcher<DepthwisePlan, run_depthwise>);
  module.def("depthwise_gradient", planned_launcher<DepthwisePlan, run_depthwise_gradient>);
}

}  // namespace vk::simt
