// The twin of csrc/common/launch.cuh.
#pragma once

#include "threads.h"

namespace vk {

enum class Start { kSerial, kOverlapped };

inline void await_previous_kernel() {}
inline void await_previous_kernel_alone() {}

struct DeviceScope {
  explicit DeviceScope(int) {}
};

inline int thread_here() { return threadIdx.x; }

struct LaunchShape {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
};

template <auto kKernel, Start kStart = Start::kSerial, typename Arguments>
void launch(const LaunchShape& shape, const Call&, const Arguments& arguments) {
  simulator::run_grid(shape.blocks, shape.threads, shape.shared_bytes, [&] { kKernel(arguments); });
}

}  // namespace vk
