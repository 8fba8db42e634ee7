// Blocks of threads that share memory, on a GPU or on the host.
//
// A body has `before`, `work` and `after` phases, with a barrier between them. A thread keeps nothing from one phase
// to the next, so the host runs a phase for one thread after another, and the same source is tested without a GPU.
#pragma once

#include <cmath>

#include "common/grid.h"

namespace vk {

constexpr int kGroupThreads = 256;  // the most in a block

// A body overrides the phases that it has. It may also `fetch` something from global memory first of all, which `work`
// then gets in place of the thread's number.
struct Phases {
  static constexpr bool kBefore = false, kAfter = false;
  VK_PORTABLE void before(float*, int, int) const {}
  VK_PORTABLE void after(float*, int, int) const {}
};

template <typename Body>
concept Fetches = requires(const Body& body) { body.fetch(0, 0); };

#ifdef __CUDACC__
template <typename Body>
__global__ void __launch_bounds__(kGroupThreads, Body::kResidentBlocks) in_phases(const __grid_constant__ Body body) {
  extern __shared__ __align__(16) float group_memory[];
  Fetches<Body> ? await_previous_kernel_alone() : await_previous_kernel();  // such blocks are few and short
  const auto before = [&] {
    body.before(group_memory, blockIdx.x, threadIdx.x);
    if (Body::kBefore) __syncthreads();
  };
  if constexpr (Fetches<Body>) {
    const auto fetched = body.fetch(blockIdx.x, threadIdx.x);
    before(), body.work(group_memory, fetched);
  } else {
    before(), body.work(group_memory, blockIdx.x, threadIdx.x);
  }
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
    for (int thread = 0; thread < grid.threads; ++thread) {
      if constexpr (Fetches<Body>) {
        body.work(shared.data(), body.fetch(block, thread));
      } else {
        body.work(shared.data(), block, thread);
      }
    }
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
  launch<in_phases<Body>, Start::kOverlapped>({grid.blocks, grid.threads, int(shared_floats * sizeof(float))}, call,
                                              body);
#else
  refuse_gpu();
#endif
}

}  // namespace vk
