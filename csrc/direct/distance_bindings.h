// The distance kernels' launcher.
#pragma once

#include <array>

#include "direct/distance.h"
#include "launcher.h"

namespace vk::direct {

using vk::read;

inline void read(py::handle from, DistanceProblem& to) {
  VK_READ(metric), VK_READ(dtype), VK_READ(images), VK_READ(channels), VK_READ(pixels), VK_READ(vectors);
  VK_READ(rows), VK_READ(scale), VK_READ(inner_epsilon), VK_READ(outer_epsilon);
}

// The addresses are the fields of DistanceOperands, in order.
inline void bind_distance(py::module_& module) {
  module.def("distance", [](py::handle from, std::array<uintptr_t, 8> at, int device, uintptr_t stream, int threads) {
    DistanceProblem problem{};
    read(from, problem);
    const DistanceOperands operands{pointer(at[0]), pointer(at[1]), pointer(at[2]), pointer(at[3]),
                                    pointer(at[4]), pointer(at[5]), pointer(at[6]), pointer(at[7])};
    const py::gil_scoped_release unlocked;
    run_distance(problem, operands, {.device = device, .stream = pointer(stream), .host_threads = threads});
  });
}

}  // namespace vk::direct
