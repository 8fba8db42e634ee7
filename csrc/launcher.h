// Turns a plan and a problem from Python into a function that launches their kernel.
#pragma once

#include <pybind11/pybind11.h>

#include <functional>

#include "hopper/plans.h"
#include "microbench.h"
#include "portable/plans.h"
#include "study.h"

namespace vk {

namespace py = pybind11;

// Each struct is filled from the Python object that has the same field names.
#define VK_READ(field) read(from.attr(#field), to.field)

template <typename T>
inline void read(py::handle from, T& to) {
  if constexpr (std::is_enum_v<T>) {
    to = static_cast<T>(from.attr("value").cast<int>());
  } else {
    to = from.cast<T>();
  }
}

inline void read(py::handle from, Pair& to) { VK_READ(y), VK_READ(x); }
inline void read(py::handle from, Dims& to) { VK_READ(n), VK_READ(c), VK_READ(y), VK_READ(x); }
inline void read(py::handle from, Layout& to) { VK_READ(size), VK_READ(stride); }

inline void read(py::handle from, Problem& to) {
  VK_READ(dtype), VK_READ(input), VK_READ(weight), VK_READ(output);
  VK_READ(stride), VK_READ(padding), VK_READ(dilation), VK_READ(groups);
  VK_READ(bias_stride), VK_READ(pool), VK_READ(relu);
}

inline void read(py::handle from, StudyLaunch& to) {
  VK_READ(tn), VK_READ(ti), VK_READ(tx), VK_READ(ty), VK_READ(block);
  to.grid = from.attr("grid").is_none() ? 0 : from.attr("grid").cast<int64_t>();
}

inline void read(py::handle from, Pixels& to) { VK_READ(n), VK_READ(y), VK_READ(x); }
inline void read(py::handle from, hopper::RingPlan& to) { VK_READ(offset), VK_READ(slot_bytes), VK_READ(slots); }
inline void read(py::handle from, hopper::StreamPlan& to) { VK_READ(math), VK_READ(outputs), VK_READ(warps); }
inline void read(py::handle from, hopper::MatvecPlan& to) { VK_READ(outputs), VK_READ(warps); }
inline void read(py::handle from, hopper::FirstLayerPlan& to) { VK_READ(blocks); }

inline void read_feed(py::handle from, hopper::TiledPlan& to) {
  VK_READ(loader), VK_READ(input_warps), VK_READ(chunks), VK_READ(half_last_chunk);
  VK_READ(pack_input), VK_READ(pack_weight), VK_READ(packed_input_offset);
}

inline void read_tiling(py::handle from, hopper::TiledPlan& to) {
  VK_READ(columns), VK_READ(tile), VK_READ(part), VK_READ(second_part), VK_READ(tiles), VK_READ(column_step);
  VK_READ(box), VK_READ(row_step), VK_READ(octet_step), VK_READ(shifts), VK_READ(transposed);
}

inline void read_shared_memory(py::handle from, hopper::TiledPlan& to) {
  VK_READ(inputs), VK_READ(weights), VK_READ(stages), VK_READ(slabs), VK_READ(slab_width);
  VK_READ(resident), VK_READ(barrier_offset);
  read(from.attr("bytes"), to.shared_bytes);
}

inline void read(py::handle from, hopper::TiledPlan& to) {
  VK_READ(math), VK_READ(teaming), VK_READ(blocks), VK_READ(ranks);
  read_feed(from.attr("feed"), to);
  read_tiling(from.attr("tiling"), to);
  read_shared_memory(from.attr("shared"), to);
}

inline void read(py::handle from, portable::MmaPlan& to) {
  VK_READ(math), VK_READ(shape), VK_READ(tile), VK_READ(tiles), VK_READ(patch), VK_READ(sample), VK_READ(patch_slots);
  VK_READ(gather), VK_READ(pack_weight), VK_READ(vector_output), VK_READ(table_offset), VK_READ(shared_bytes);
}

inline void read(py::handle from, portable::ProductPlan& to) {
  VK_READ(vectors), VK_READ(shared_weights), VK_READ(taps_inside), VK_READ(zero_line);
}

inline void read(py::handle from, MicrobenchPlan& to) {
  VK_READ(kind), VK_READ(blocks), VK_READ(threads), VK_READ(rounds), VK_READ(vectors);
}

template <typename T>
T parse(py::handle from) {
  T to{};
  read(from, to);
  return to;
}

using Kernel = std::function<void(const Call&)>;

// Binds a kernel to its problem and device once, so that a call passes only what changes.
inline py::cpp_function launcher(Kernel kernel, int device) {
  return py::cpp_function([kernel, device](uintptr_t input, uintptr_t weight, uintptr_t bias, uintptr_t output,
                                           uintptr_t workspace, uintptr_t stream, bool overlap, int host_threads) {
    const auto pointer = [](uintptr_t address) { return reinterpret_cast<void*>(address); };
    const py::gil_scoped_release unlocked;
    kernel({pointer(input), pointer(weight), pointer(bias), pointer(output), pointer(workspace), device,
            pointer(stream), overlap, host_threads});
  });
}

template <typename Plan, void (*kRun)(const Plan&, const Problem&, const Call&)>
py::cpp_function planned_launcher(py::handle plan, py::handle problem, int device) {
  return launcher([p = parse<Plan>(plan), q = parse<Problem>(problem)](const Call& call) { kRun(p, q, call); }, device);
}

}  // namespace vk
