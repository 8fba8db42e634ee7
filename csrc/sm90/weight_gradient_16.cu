// The weight gradient in 16 bits. Output channels are M and the units are N. wgmma reads both as TMA has brought them.
// The bias is a weight whose input is always one, so its gradient takes one more wgmma, of the narrowest kind.
#include "common/epilogue.h"
#include "sm90/weight_gradient.cuh"
#include "wgmma.cuh"

namespace vk::sm90 {
namespace {

constexpr int kRunPixels = kBoxSide<Math::kFloat16>;
constexpr int kPairPixels = 2 * kStepRows;        // wgmmas go in pairs
constexpr int kWidestUnits = 4, kMostGroups = 3;  // registers allow two warpgroups of the widest

constexpr int kBiasSums = 4;                        // of a thread, in a wgmma of eight columns
constexpr int kOnesOffset = kPipelineBarrierBytes;  // from the barriers

// Without a swizzle and with strides of 0, a descriptor reads the same 128 bytes for all of an operand.
__device__ __forceinline__ uint64_t repeating_descriptor(uint32_t address) {
  return (address & Matrix::kAddressMask) >> 4;
}

template <Math kMath, bool kWithBias, int kCount>
__device__ __forceinline__ void accumulate(const WeightGradientArguments& a, const Share& share, Pipeline pipeline,
                                           int group, uint64_t ones, float (&sums)[kCount], float (&bias)[kBiasSums]) {
  using Type = std::conditional_t<kMath == Math::kFloat16, AsFloat16BothAcross, AsBfloat16BothAcross>;
  const WeightGradientPlan& plan = a.plan;
  const uint32_t octet = (plan.tile_rows ? kTileWidth + kHalo : 8) * kRowBytes;
  const uint32_t unit = (plan.tile_rows ? 1 : kRunPixels) * kRowBytes;
  const uint32_t own_gradient = plan.share_outputs ? 0 : group * kRunPixels * kRowBytes;
  const uint32_t own_input = a.input_offset + plan.share_outputs * group * (plan.tile_rows ? octet : plan.units * unit);
  const Release release(a.cluster.ranks, pipeline.data());
  uint32_t held = 0;  // the barrier of the slot that the tensor cores may still read
  const auto multiply = [&]<int kSteps>(uint32_t done) {
    const uint32_t slot = pipeline.data() & Matrix::kAddressMask;
    const Matrix gradient{slot + own_gradient + done * kRowBytes, 8 * kRowBytes};
    const Matrix input{slot + own_input + done / 8 * octet, octet, unit};
    wgmma_fence();
    VK_EACH(k, kSteps)
    wgmma(Type{}, sums, gradient.descriptor(k * kStepRows * kRowBytes), input.descriptor(2 * k * octet), true);
    if constexpr (kWithBias)
      VK_EACH(k, kSteps) wgmma(Type{}, bias, gradient.descriptor(k * kStepRows * kRowBytes), ones, true);
    wgmma_commit();
    wgmma_wait<1>();
    release(held, held != 0), held = 0;
  };
  const int end = share.first_load + share.loads;
  if (plan.tile_rows == 0) {
    VK_ROLLED
    for (int load = share.first_load; load < end; ++load, held = pipeline.empty(), pipeline.advance()) {
      pipeline.await_filled();
      multiply.template operator()<kRunPixels / kStepRows>(0);
    }
    wgmma_await_all(sums);
    release(held);
  } else {
    VK_ROLLED
    for (int load = share.first_load; load < end; ++load, held = pipeline.empty(), pipeline.advance()) {
      const int pixels = min(a.pixels, (a.height - a.tiles.pixel(load).y * plan.tile_rows) * kTileWidth);
      pipeline.await_filled();
      VK_ROLLED
      for (int done = 0; done < pixels; done += kPairPixels)
        multiply.template operator()<kPairPixels / kStepRows>(done);
    }
    wgmma_await_all(sums);
  }
  if constexpr (kWithBias) wgmma_await_all(bias);
}

// Stores one unit of one output channel, of which this lane has two values in every eight.
template <typename T>
__device__ __forceinline__ void store_unit(const WeightGradientArguments& a, const float* sums, int64_t offset,
                                           int channels) {
  const int lane = lane_index() % 4;
  if (a.float_result) {
    float2* to = reinterpret_cast<float2*>(static_cast<float*>(a.result) + offset) + lane;
#pragma unroll
    for (int octet = 0; octet < kUnit / 8; ++octet) {
      if (octet * 8 < channels) to[octet * 4] = {sums[octet * 4], sums[octet * 4 + 1]};
    }
    return;
  }
#pragma unroll
  for (int octet = 0; octet < kUnit / 8; octet += 2) {  // neighbours swap halves, so that four lanes fill a sector
    const float* v = sums + octet * 4;
    const uint32_t first = pack_pair<T>(v[0], v[1]), second = pack_pair<T>(v[4], v[5]);
    const uint32_t got = __shfl_xor_sync(~0u, lane % 2 ? first : second, 1);
    const int channel = (octet + lane % 2) * 8 + lane / 2 * 4;
    uint2* to = reinterpret_cast<uint2*>(static_cast<T*>(a.result) + offset + channel);
    if (channel < channels) *to = lane % 2 ? uint2{got, second} : uint2{first, got};
  }
}

// All eight columns hold the same sums.
template <typename T>
__device__ __forceinline__ void store_bias(const WeightGradientArguments& a, const Share& share,
                                           const float (&bias)[kBiasSums], int first_output) {
  VK_EACH(i, 2) {
    const int output = first_output + i * 8;
    if (lane_index() % 4 == 0 && output < a.outputs)
      Epilogue<T>::store(a.bias_result, share.split * a.stride_split + output, a.float_bias, bias[2 * i]);
  }
}

template <Math kMath, int kUnits>
__device__ __forceinline__ void multiply_and_store(const WeightGradientArguments& a, const Share& share,
                                                   Pipeline pipeline, int warp, uint64_t ones) {
  const int group = warp / kGroupWarps;
  const int first_output = share.output + (a.plan.share_outputs ? warp % 4 : warp) * 16 + lane_index() / 4;
  float sums[kUnits * kUnit / 2] = {}, bias[kBiasSums] = {};
  await_previous_kernel();
  if (a.bias_result != nullptr && share.unit + a.plan.share_outputs * group == 0) {
    accumulate<kMath, true>(a, share, pipeline, group, ones, sums, bias);
    store_bias<Element<kMath>>(a, share, bias, first_output);
  } else {
    accumulate<kMath, false>(a, share, pipeline, group, ones, sums, bias);
  }
#pragma unroll
  for (int i = 0; i < 2 * kUnits; ++i) {
    const int unit = share.unit + a.plan.share_outputs * group * kUnits + i / 2, output = first_output + i % 2 * 8;
    store_unit<Element<kMath>>(a, sums + i / 2 * kUnit / 2 + i % 2 * 2, share.offset(a, unit, output),
                               output < a.outputs ? a.inputs - a.taps.quotient(unit) * kUnit : 0);
  }
}

constexpr int threads_for(int groups) { return groups * kWarpgroup + kCopyingWarps<Math::kFloat16> * kWarp; }

template <Math kMath, int kUnits>
__global__ void __launch_bounds__(threads_for(kMostGroups - (kUnits == kWidestUnits)), 1)
    weight_gradient(const __grid_constant__ WeightGradientArguments a) {
  extern __shared__ __align__(1024) char memory[];
  const uint32_t shared = shared_address(memory);
  const Pipeline pipeline(a.plan.pipeline, shared, shared + a.plan.barrier_offset);
  const int warp = warp_index(), multiplying_warps = a.plan.groups * kGroupWarps;
  const Share share(a);
  const uint32_t ones = shared + a.plan.barrier_offset + kOnesOffset;
  if (warp == 0) store_shared(ones + lane_index() * sizeof(uint32_t), pack_pair<Element<kMath>>(1, 1), true);
  set_up(a, pipeline, warp);
  if (warp < multiplying_warps) {
    multiply_and_store<kMath, kUnits>(a, share, pipeline, warp, repeating_descriptor(ones));
  } else {
    copy_operands<kMath>(a, share, pipeline, warp - multiplying_warps);
  }
}

template <Math kMath, int kUnits = kWidestUnits>
void launch_with_units(const WeightGradientArguments& a, const Call& call) {
  if constexpr (kUnits > 1) {
    if (a.plan.units < kUnits) return launch_with_units<kMath, kUnits - 1>(a, call);
  }
  const LaunchShape shape{int64_t{a.jobs.value} * a.plan.splits * a.cluster.columns,
                          threads_for(a.plan.groups),
                          a.plan.shared_bytes,
                          a.cluster.columns,
                          a.cluster.rows,
                          a.cluster.rows};
  launch<weight_gradient<kMath, kUnits>, Start::kOverlapped>(shape, call, a);
}

}  // namespace

void launch_16_bits(const WeightGradientArguments& a, const Call& call) {
  a.plan.math == Math::kFloat16 ? launch_with_units<Math::kFloat16>(a, call)
                                : launch_with_units<Math::kBfloat16>(a, call);
}

}  // namespace vk::sm90
