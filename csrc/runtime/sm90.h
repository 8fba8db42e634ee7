// The Hopper kernels' launchers, and how their plans are read from Python.
#pragma once

#include "runtime/launcher.h"
#include "sm90/plans.h"

namespace vk::sm90 {

using vk::read;

inline void read(py::handle from, PipelinePlan& to) { VK_READ(offset), VK_READ(slot_bytes), VK_READ(slots); }
inline void read(py::handle from, StreamPlan& to) { VK_READ(math), VK_READ(outputs), VK_READ(warps); }
inline void read(py::handle from, MatvecPlan& to) { VK_READ(outputs), VK_READ(warps); }
inline void read(py::handle from, FirstLayerPlan& to) { VK_READ(blocks); }

inline void read_cluster(py::handle from, int& columns, int& rows) {
  read(from.attr("columns"), columns), read(from.attr("rows"), rows);
}

inline void read_loading(py::handle from, TiledPlan& to) {
  VK_READ(loader), VK_READ(input_warps), VK_READ(input_mask), VK_READ(chunks), VK_READ(last_steps);
  VK_READ(pack_input), VK_READ(pack_weight), VK_READ(weights_across), VK_READ(packed_input_offset);
}

inline void read_tiling(py::handle from, TiledPlan& to) {
  VK_READ(columns), VK_READ(tile), VK_READ(part), VK_READ(second_part), VK_READ(tiles), VK_READ(column_step);
  VK_READ(box), VK_READ(row_step), VK_READ(octet_step), VK_READ(shifts), VK_READ(dense), VK_READ(transposed);
}

inline void read_shared_memory(py::handle from, TiledPlan& to) {
  VK_READ(inputs), VK_READ(weights), VK_READ(stages), VK_READ(raw_boxes), VK_READ(raw_box_width);
  VK_READ(resident), VK_READ(barrier_offset);
  read(from.attr("bytes"), to.shared_bytes);
}

inline void read(py::handle from, TiledPlan& to) {
  VK_READ(math), VK_READ(schedule), VK_READ(blocks), VK_READ(ranks), VK_READ(store), VK_READ(float_stage);
  VK_READ(stages_residual), VK_READ(mixed), VK_READ(run_taps), VK_READ(interleaves);
  read_loading(from.attr("loading"), to);
  read_tiling(from.attr("tiling"), to);
  read_shared_memory(from.attr("shared"), to);
}

inline void read(py::handle from, WeightGradientPlan& to) {
  VK_READ(math), VK_READ(groups), VK_READ(units), VK_READ(outputs), VK_READ(share_outputs), VK_READ(tile_rows);
  VK_READ(splits), VK_READ(through_workspace), VK_READ(overhangs);
  read_cluster(from.attr("cluster"), to.gradient_readers, to.input_readers);
  VK_READ(pipeline), VK_READ(barrier_offset), VK_READ(shared_bytes);
}

inline void read_access(py::handle from, SingleTapPlan& to) {
  VK_READ(planar), VK_READ(weights_across), VK_READ(packed_bytes), VK_READ(row_bytes), VK_READ(input_vectors);
  VK_READ(output_vectors), VK_READ(output_pairs), VK_READ(tma_store);
}

inline void read(py::handle from, SingleTapPlan& to) {
  VK_READ(math), VK_READ(groups), VK_READ(columns), VK_READ(resident), VK_READ(walkers), VK_READ(stage_offset);
  VK_READ(pipeline), VK_READ(barrier_offset), VK_READ(shared_bytes);
  read_access(from.attr("access"), to);
  read_cluster(from.attr("cluster"), to.pixel_readers, to.weight_readers);
}

inline void bind(py::module_& module) {
  module.def("tiled", planned_launcher<TiledPlan, run_tiled>);
  module.def("weight_gradient", planned_launcher<WeightGradientPlan, run_weight_gradient>);
  module.def("single_tap", planned_launcher<SingleTapPlan, run_single_tap>);
  module.def("stream", planned_launcher<StreamPlan, run_stream>);
  module.def("matvec", planned_launcher<MatvecPlan, run_matvec>);
  module.def("first_layer", planned_launcher<FirstLayerPlan, run_first_layer>);
}

}  // namespace vk::sm90
