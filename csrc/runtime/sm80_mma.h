// The mma.sync kernel's launcher, and how its plan is read from Python.
#pragma once

#include "runtime/launcher.h"
#include "sm80/mma/plans.h"

namespace vk::sm80 {

using vk::read;

inline void read(py::handle from, MmaPlan& to) {
  VK_READ(math), VK_READ(shape), VK_READ(tile), VK_READ(tiles), VK_READ(patch), VK_READ(sample), VK_READ(patch_slots);
  VK_READ(gather), VK_READ(pack_weight), VK_READ(vector_output), VK_READ(table_offset), VK_READ(shared_bytes);
}

inline void bind(py::module_& module) { module.def("mma", planned_launcher<MmaPlan, run_mma>); }

}  // namespace vk::sm80
