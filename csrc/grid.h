// Runs a barrier-free kernel body on a GPU or on the host's cores.
//
// A body has `items()` independent work items and does one in `operator()(item)`. Every thread of the
// grid walks the items in steps of the grid's size, so any amount of work runs on any grid.
#pragma once

#include <atomic>
#include <future>
#include <stdexcept>
#include <vector>

#include "problem.h"

#ifdef __CUDACC__
#include "device.cuh"
#endif

namespace vk {

struct Grid {
  int64_t blocks;  // 0: as many as give each thread one item
  int threads;
};

template <typename Body>
VK_PORTABLE void run_thread(const Body& body, int64_t thread, int64_t grid_size) {
  const int64_t items = body.items();
  for (int64_t item = thread; item < items; item += grid_size) body(item);
}

// The host's cores take blocks one at a time, as a GPU's multiprocessors do.
template <typename Body>
void run_on_host(const Body& body, Grid grid, int cores) {
  std::atomic<int64_t> next_block{0};
  const auto work = [&] {
    for (int64_t block; (block = next_block++) < grid.blocks;) {
      for (int thread = 0; thread < grid.threads; ++thread) {
        run_thread(body, block * grid.threads + thread, grid.blocks * grid.threads);
      }
    }
  };
  std::vector<std::future<void>> others;  // each waits for its thread when destroyed
  for (int core = 1; core < cores && core < grid.blocks; ++core) others.push_back(std::async(std::launch::async, work));
  work();
}

#ifdef __CUDACC__
template <typename Body>
__global__ void __launch_bounds__(Body::kMaxThreads, 1) grid_stride(const __grid_constant__ Body body) {
  run_thread(body, int64_t{blockIdx.x} * blockDim.x + threadIdx.x, int64_t{gridDim.x} * blockDim.x);
}
#endif

template <typename Body>
void run_grid(const Body& body, Grid grid, const Call& call) {
  constexpr int64_t kMaxBlocks = INT32_MAX;
  const int64_t needed = lesser(ceil_div<int64_t>(body.items(), grid.threads), kMaxBlocks);
  if (needed == 0) return;
  if (grid.blocks == 0) grid.blocks = needed;
  if (call.device == kHost) return run_on_host(body, {lesser(grid.blocks, needed), grid.threads}, call.host_threads);
#ifdef __CUDACC__
  const DeviceScope scope(call.device);
  grid_stride<<<grid.blocks, grid.threads, 0, static_cast<cudaStream_t>(call.stream)>>>(body);
  check(cudaGetLastError(), "launching a portable kernel");
#else
  throw std::runtime_error("vggkernels was built without nvcc and has no GPU kernels");
#endif
}

}  // namespace vk
