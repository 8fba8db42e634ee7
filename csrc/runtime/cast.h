// The launcher of the kernel that casts weights.
#pragma once

#include <array>

#include "runtime/launcher.h"
#include "simt/cast.h"

namespace vk::simt {

// Each weight has its offset in the buffer in bytes, its elements, its channels and its taps.
inline void bind_cast(py::module_& module) {
  module.def("cast", [](std::vector<std::array<int64_t, 4>> weights, py::handle dtype, int device) {
    return py::cpp_function([weights, type = parse<Dtype>(dtype), device](uintptr_t buffer,
                                                                          std::vector<uintptr_t> sources,
                                                                          uintptr_t stream, int threads, bool overlap) {
      const py::gil_scoped_release unlocked;
      std::vector<Cast> casts;
      for (const auto [offset, elements, channels, taps] : weights) {
        casts.push_back({static_cast<float*>(pointer(sources.at(casts.size()))), pointer(buffer + offset),
                         int(elements), int(channels), int(taps)});
      }
      run_casts(casts, type,
                {.device = device, .stream = pointer(stream), .overlap = overlap, .host_threads = threads});
    });
  });
}

}  // namespace vk::simt
