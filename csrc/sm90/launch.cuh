// Launching a Hopper kernel: overlapped with its predecessor, and in clusters.
#pragma once

#include "common/device.cuh"
#include "common/problem.h"

namespace vk::sm90 {

struct LaunchShape {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
  int cluster = 1;
};

inline int multiprocessors(int device) {
  int count = 0;
  check(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device), "counting multiprocessors");
  return count;
}

// The blocks of an overlapped launch crowd onto the first multiprocessors that come free. Where they are few, asking
// for this much shared memory spreads them.
inline int spreading_bytes(int64_t blocks, int needed, int device) {
  constexpr int kReservedBytes = 1024;  // for each block
  const int share =
      most_shared_bytes(device) / (ceil_div<int64_t>(blocks, multiprocessors(device)) + 1) + kReservedBytes;
  return share > needed ? share : needed;
}

// The kernel must call await_previous_kernel() before it touches global memory.
template <typename Arguments>
void launch(void (*kernel)(Arguments), const LaunchShape& shape, const Call& call, const Arguments& arguments) {
  cudaLaunchAttribute attributes[2] = {};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = call.overlap;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {static_cast<unsigned>(shape.cluster), 1, 1};

  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(shape.blocks);
  config.blockDim = dim3(shape.threads);
  config.dynamicSmemBytes = shape.shared_bytes;
  config.stream = static_cast<cudaStream_t>(call.stream);
  config.attrs = attributes;
  config.numAttrs = shape.cluster > 1 ? 2 : 1;
  check(cudaLaunchKernelEx(&config, kernel, arguments), "launching a Hopper kernel");
}

}  // namespace vk::sm90
