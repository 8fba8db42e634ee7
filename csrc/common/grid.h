// Runs a barrier-free kernel body on a GPU or on the host's cores.
//
// A body has `items()` independent work items and does one in `operator()(item)`. Every thread of the
// grid walks the items in steps of the grid's size, so any amount of work runs on any grid.
#pragma once

#include <atomic>
#include <future>
#include <stdexcept>
#include <vector>

#include "common/problem.h"

#ifdef __CUDACC__
#include "common/launch.cuh"
#endif

namespace vk {

constexpr int64_t kMostBlocks = INT32_MAX;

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
  for (auto& other : others) other.get();
}

#ifdef __CUDACC__
template <typename Body>
__global__ void __launch_bounds__(Body::kMaxThreads, 1) grid_stride(const __grid_constant__ Body body) {
  run_thread(body, int64_t{blockIdx.x} * blockDim.x + threadIdx.x, int64_t{gridDim.x} * blockDim.x);
}
#else
[[noreturn]] inline void refuse_gpu() {
  throw std::runtime_error("vggkernels was built without nvcc and has no GPU kernels");
}
#endif

template <typename Body>
void run_grid(const Body& body, Grid grid, const Call& call) {
  const int64_t needed = lesser(ceil_div<int64_t>(body.items(), grid.threads), kMostBlocks);
  if (needed == 0) return;
  if (grid.blocks == 0) grid.blocks = needed;
  if (call.device == kHost) return run_on_host(body, {lesser(grid.blocks, needed), grid.threads}, call.host_threads);
#ifdef __CUDACC__
  launch<grid_stride<Body>>({grid.blocks, grid.threads}, call, body);
#else
  refuse_gpu();
#endif
}

// A reduction's body has `items()` sums of kWidth doubles. Lane `lane` of `lanes` adds its share of an item's terms
// to zeros in `add(totals, item, lane, lanes)`, and `store(totals, item)` gets all lanes' totals, in a fixed order.
constexpr int kMostLanes = 256;

template <typename Body>
struct SingleLane {
  const Body& body;

  VK_PORTABLE int64_t items() const { return body.items(); }
  VK_PORTABLE void operator()(int64_t item) const {
    double totals[Body::kWidth] = {};
    body.add(totals, item, 0, 1);
    body.store(totals, item);
  }
};

#ifdef __CUDACC__
template <typename Body>
__global__ void __launch_bounds__(kMostLanes, 1) block_reduction(const __grid_constant__ Body body) {
  __shared__ double of_warps[kMostLanes / kWarp][Body::kWidth];
  await_previous_kernel();
  const int64_t items = body.items();
  for (int64_t item = blockIdx.x; item < items; item += gridDim.x) {
    double totals[Body::kWidth] = {};
    body.add(totals, item, threadIdx.x, blockDim.x);
#pragma unroll
    for (int i = 0; i < Body::kWidth; ++i) {
      for (int distance = kWarp / 2; distance > 0; distance /= 2)
        totals[i] += __shfl_xor_sync(~0u, totals[i], distance);
      if (threadIdx.x % kWarp == 0) of_warps[threadIdx.x / kWarp][i] = totals[i];
    }
    __syncthreads();
    if (threadIdx.x == 0) {
      for (int warp = 1; warp < blockDim.x / kWarp; ++warp) {
        for (int i = 0; i < Body::kWidth; ++i) totals[i] += of_warps[warp][i];
      }
      body.store(totals, item);
    }
    __syncthreads();
  }
}
#endif

// On a GPU a block takes an item, with as many lanes as `terms` keep busy. On the host one thread does.
template <typename Body>
void run_reduction(const Body& body, int64_t terms, const Call& call) {
  if (body.items() == 0) return;
  if (call.device == kHost) return run_on_host(SingleLane<Body>{body}, {body.items(), 1}, call.host_threads);
#ifdef __CUDACC__
  constexpr int kTermsPerLane = 8;
  int lanes = kWarp;
  while (lanes < kMostLanes && lanes * kTermsPerLane < terms) lanes *= 2;
  launch<block_reduction<Body>, Start::kOverlapped>({lesser(body.items(), kMostBlocks), lanes}, call, body);
#else
  refuse_gpu();
#endif
}

}  // namespace vk
