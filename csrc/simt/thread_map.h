// Blocks of threads that share memory, on a GPU or on the host.
//
// A body has `before`, `work` and `after` phases, with a barrier between them. A thread keeps nothing from one phase
// to the next, so the host runs a phase for one thread after another, and the same source is tested without a GPU.
#pragma once

#include <algorithm>
#include <cmath>

#include "common/divisor.h"
#include "common/grid.h"
#include "simt/plans.h"

namespace vk::simt {

constexpr int kGroupThreads = 256;

// A thread's place. Blocks side by side take the `column_blocks`, and blocks behind them the next share of items.
struct ThreadPlace {
  int column_block, share, column, lane;
};

struct ThreadMap {
  Divisor adjacent_lanes, columns, column_blocks;
  int lanes, rounds, items;

  ThreadMap(const ThreadGroup& thread_group, int64_t block_count, int64_t item_count)
      : adjacent_lanes(thread_group.adjacent_lanes),
        columns(thread_group.columns),
        column_blocks(block_count),
        lanes(thread_group.lanes),
        rounds(thread_group.rounds),
        items(item_count) {}

  VK_PORTABLE int threads() const { return columns.value * lanes; }
  VK_PORTABLE int shares() const { return ceil_div(items, lanes * rounds); }
  Grid grid() const { return {int64_t{column_blocks.value} * shares(), threads()}; }

  VK_PORTABLE ThreadPlace place_of(int block, int thread) const {
    const int column_block = column_blocks.take(block), near = adjacent_lanes.take(thread),
              column = columns.take(thread);
    return {column_block, block, column, thread * adjacent_lanes.value + near};
  }

  VK_PORTABLE int first_item(const ThreadPlace& place) const { return place.share * lanes * rounds + place.lane; }
  VK_PORTABLE int end_item(const ThreadPlace& place) const { return lesser((place.share + 1) * lanes * rounds, items); }

  // Each thread leaves its totals in shared memory, value by value, for `total` to add up. The pitch is odd.
  VK_PORTABLE int pitch() const { return threads() | 1; }
  VK_PORTABLE int slot(int value, int column, int lane) const { return value * pitch() + column * lanes + lane; }

  VK_PORTABLE float total(const float* totals, int value, int column) const {
    const float* terms = totals + slot(value, column, 0);
    float even = 0, odd = 0;
    for (int lane = 0; lane + 1 < lanes; lane += 2) even += terms[lane], odd += terms[lane + 1];
    return even + odd + (lanes % 2 ? terms[lanes - 1] : 0);
  }
};

// A body overrides the phases that it has.
struct Phases {
  static constexpr bool kBefore = false, kAfter = false;
  VK_PORTABLE void before(float*, int, int) const {}
  VK_PORTABLE void after(float*, int, int) const {}
};

#ifdef __CUDACC__
template <typename Body>
__global__ void __launch_bounds__(kGroupThreads, Body::kResidentBlocks) in_phases(const __grid_constant__ Body body) {
  extern __shared__ __align__(16) float group_memory[];
  await_previous_kernel();
  body.before(group_memory, blockIdx.x, threadIdx.x);
  if (Body::kBefore) __syncthreads();
  body.work(group_memory, blockIdx.x, threadIdx.x);
  if (Body::kAfter) __syncthreads();
  body.after(group_memory, blockIdx.x, threadIdx.x);
}
#endif

template <typename Body>
struct HostBlock {
  const Body& body;
  Grid grid;
  int shared_floats;

  VK_PORTABLE int64_t items() const { return grid.blocks; }

  VK_PORTABLE void operator()(int64_t block) const {
#ifndef __CUDA_ARCH__
    std::vector<float> shared(shared_floats, NAN);
    for (int thread = 0; thread < grid.threads; ++thread) body.before(shared.data(), block, thread);
    for (int thread = 0; thread < grid.threads; ++thread) body.work(shared.data(), block, thread);
    for (int thread = 0; thread < grid.threads; ++thread) body.after(shared.data(), block, thread);
#endif
  }
};

template <typename Body>
void run_phases(const Body& body, Grid grid, int shared_floats, const Call& call) {
  if (call.device == kHost) {
    return run_on_host(HostBlock<Body>{body, grid, shared_floats}, {grid.blocks, 1}, call.host_threads);
  }
#ifdef __CUDACC__
  launch<in_phases<Body>, Start::kOverlapped>({grid.blocks, grid.threads, int(shared_floats * sizeof(float))}, call, body);
#else
  refuse_gpu();
#endif
}

}  // namespace vk::simt
