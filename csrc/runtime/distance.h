// The distance kernels' launcher.
#pragma once

#include <array>
#include <bit>

#include "runtime/launcher.h"
#include "simt/distance.h"

namespace vk::simt {

using vk::read;

inline void read(py::handle from, DistanceProblem& to) {
  VK_READ(metric), VK_READ(dtype), VK_READ(images), VK_READ(channels), VK_READ(pixels), VK_READ(vectors);
  VK_READ(narrow), VK_READ(rows), VK_READ(scale), VK_READ(inner_epsilon), VK_READ(outer_epsilon);
}

// The addresses are the fields of DistanceOperands, in order.
inline void bind_distance(py::module_& module) {
  module.def("distance", [](py::handle from, int device) {
    DistanceProblem problem{};
    read(from, problem);
    return py::cpp_function([problem, device](std::array<uintptr_t, 9> addresses, uintptr_t stream, int threads) {
      const py::gil_scoped_release unlocked;
      run_distance(problem, std::bit_cast<DistanceOperands>(addresses),
                   {.device = device, .stream = pointer(stream), .host_threads = threads});
    });
  });
}

}  // namespace vk::simt
