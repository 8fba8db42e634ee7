// What the ladder's fp32 kernels share. Eight neighbouring lanes, a thread group, work on the same outputs. They divide
// the input channels, so that together they read whole cache lines, and add up their sums at the end.
#pragma once

#include "common/divisor.h"
#include "common/epilogue.h"
#include "sm80/ptx.cuh"

namespace vk::study {
namespace {

// As in vggkernels/planner/study/product.py.
constexpr int kLanes = 8,
              kChunk = kLanes * kQuad;  // the lanes of a thread group, and the inputs that they read at once
constexpr int kPixelThreadGroups = 16, kChannelThreadGroups = 2;
constexpr int kThreads = kPixelThreadGroups * kChannelThreadGroups * kLanes;

__device__ float4 zeros[kLanes];

struct Operands {
  Problem problem;
  const float *input, *weight;
  Epilogue<float> epilogue;

  static Operands of(const Problem& problem, const Call& call) {
    Floors::require(problem.activation);
    return {problem, static_cast<const float*>(call.input), static_cast<const float*>(call.weight),
            Epilogue<float>::of(problem, call)};
  }

  __device__ __forceinline__ void store(Pixels at, int channel, float sum) const {
    epilogue.store(problem.output.offset(at.n, channel, at.y, at.x),
                   epilogue.apply<Floors>(sum, epilogue.channel(channel)));
  }
};

template <bool kVectors>
__device__ __forceinline__ float4 load_quad(const float* from) {
  if constexpr (kVectors) return *reinterpret_cast<const float4*>(from);
  return {from[0], from[1], from[2], from[3]};
}

// This lane's part of a line of weights in shared memory.
__device__ __forceinline__ float4& staged_quad(int line) {
  return reinterpret_cast<float4*>(sm80::shared_memory())[line * kLanes + threadIdx.x % kLanes];
}

__device__ __forceinline__ void add_products(float& sum, float4 v, float4 w) {
  sum = fmaf(v.w, w.w, fmaf(v.z, w.z, fmaf(v.y, w.y, fmaf(v.x, w.x, sum))));
}

// Adds up each channel's sums over the thread group. Lane j gets the total of channel j.
template <int kChannels>
__device__ __forceinline__ float own_total(const float (&sums)[kChannels]) {
  float total = 0;
  VK_EACH(j, kChannels) {
    float sum = sums[j];
    for (int distance = kLanes / 2; distance > 0; distance /= 2) sum += __shfl_xor_sync(~0u, sum, distance);
    if (j == threadIdx.x % kLanes) total = sum;
  }
  return total;
}

}  // namespace
}  // namespace vk::study
