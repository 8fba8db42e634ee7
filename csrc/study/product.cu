// The middle of the optimisation ladder: fp32 convolution as accumulated matrix products, channels innermost.
//
// In that layout each tap is a product of [pixels][inputs] and [outputs][inputs] as they lie in memory. Eight
// neighbouring lanes divide the inputs, so that together they read whole lines, and add up their sums at the end.
#include "common/divisor.h"
#include "common/epilogue.h"
#include "sm80/mma/plans.h"
#include "sm80/ptx.cuh"

namespace vk::sm80 {
namespace {

// As in vggkernels/planner/study/product.py.
constexpr int kLanes = 8, kChunk = kLanes * kQuad;  // lanes that share a pixel, and their inputs
constexpr int kPixels = 4, kChannels = 8;           // of one thread
constexpr int kBlockPixels = 64, kBlockChannels = 16;
constexpr int kPixelThreadGroups = kBlockPixels / kPixels;
constexpr int kThreads = kPixelThreadGroups * kBlockChannels / kChannels * kLanes;
constexpr int kStagedSteps = 18;  // whose weights shared memory holds at once

__device__ float4 zeros[kLanes];

struct Arguments {
  Problem problem;
  const float *input, *weight;
  Epilogue<float> epilogue;
  Raster pixels, taps;
  Divisor channel_blocks, inner_steps;
  int steps;
  bool taps_inside;
};

// One tap of one chunk of inputs, as this lane sees it.
struct Step {
  int y, x, channel;

  __device__ __forceinline__ Step(const Arguments& a, int index) {
    const int outer = a.inner_steps.quotient(index), inner = a.inner_steps.remainder(index);
    const Pixels tap = a.taps.pixel(a.taps_inside ? inner : outer);
    y = tap.y, x = tap.x, channel = (a.taps_inside ? outer : inner) * kChunk + threadIdx.x % kLanes * kQuad;
  }
};

template <bool kVectors>
__device__ __forceinline__ float4 load_quad(const float* from) {
  if constexpr (kVectors) return *reinterpret_cast<const float4*>(from);
  return {from[0], from[1], from[2], from[3]};
}

template <bool kVectors, bool kSharedWeights, bool kZeroLine>
class Product {
 public:
  __device__ __forceinline__ explicit Product(const Arguments& a) : a_(a), p_(a.problem) {
    const int thread_group = threadIdx.x / kLanes;
    block_channel_ = a.channel_blocks.remainder(blockIdx.x) * kBlockChannels;
    own_channel_ = thread_group / kPixelThreadGroups * kChannels;
    first_pixel_ = a.channel_blocks.quotient(blockIdx.x) * kBlockPixels + thread_group % kPixelThreadGroups * kPixels;
#pragma unroll
    for (int i = 0; i < kPixels; ++i) {
      const Pixels at = a.pixels.pixel(first_pixel_ + i);
      corners_[i] = {at.n, int(at.y * p_.stride.y - p_.padding.y), int(at.x * p_.stride.x - p_.padding.x)};
      offsets_[i] = p_.input.offset(at.n, 0, corners_[i].y, corners_[i].x);
    }
  }

  __device__ __forceinline__ void accumulate() {
    for (int first = 0; first < a_.steps; first += kStagedSteps) {
      const int count = lesser(a_.steps - first, +kStagedSteps);
      if constexpr (kSharedWeights) stage_weights(first, count);
#pragma unroll 1
      for (int slot = 0; slot < count; ++slot) multiply(Step(a_, first + slot), slot);
    }
  }

  // Each of the eight lanes stores one of the eight channels.
  __device__ __forceinline__ void store() const {
    const int lane = threadIdx.x % kLanes, channel = block_channel_ + own_channel_ + lane;
#pragma unroll
    for (int i = 0; i < kPixels; ++i) {
      float value = 0;
#pragma unroll
      for (int j = 0; j < kChannels; ++j) {
        float sum = sums_[i][j];
        for (int distance = kLanes / 2; distance > 0; distance /= 2) sum += __shfl_xor_sync(~0u, sum, distance);
        if (j == lane) value = sum;
      }
      if (first_pixel_ + i >= a_.pixels.count || channel >= p_.output.size.c) continue;
      const Pixels at = a_.pixels.pixel(first_pixel_ + i);
      a_.epilogue.store(p_.output.offset(at.n, channel, at.y, at.x),
                        a_.epilogue.apply<Floors>(value, a_.epilogue.channel(channel)));
    }
  }

 private:
  __device__ __forceinline__ static float4& staged(int slot, int channel) {
    return reinterpret_cast<float4*>(
        shared_memory())[(slot * kBlockChannels + channel) * kLanes + threadIdx.x % kLanes];
  }

  // A channel past the last reads the last, and is never stored.
  __device__ __forceinline__ float4 load_weights(const Step& step, int channel) const {
    const int output = lesser<int>(block_channel_ + channel, p_.weight.size.n - 1);
    return load_quad<kVectors>(a_.weight + p_.weight.offset(output, 0, step.y, step.x) + step.channel);
  }

  __device__ __forceinline__ void stage_weights(int first, int count) const {
    __syncthreads();
#pragma unroll 3
    for (int row = threadIdx.x / kLanes; row < count * kBlockChannels; row += kThreads / kLanes) {
      Step step(a_, first + row / kBlockChannels);
      step.channel = lesser<int>(step.channel, p_.input.size.c - kQuad);  // a lane past the last input sits out
      staged(row / kBlockChannels, row % kBlockChannels) = load_weights(step, row % kBlockChannels);
    }
    __syncthreads();
  }

  __device__ __forceinline__ void multiply(const Step& step, int slot) {
    if (step.channel >= p_.input.size.c || first_pixel_ >= a_.pixels.count) return;
    float4 weights[kChannels];
#pragma unroll
    for (int j = 0; j < kChannels; ++j) {
      weights[j] = kSharedWeights ? staged(slot, own_channel_ + j) : load_weights(step, own_channel_ + j);
    }
    const int dy = step.y * p_.dilation.y, dx = step.x * p_.dilation.x;
    const float* tap = a_.input + p_.input.offset(0, 0, dy, dx) + step.channel;
#pragma unroll
    for (int i = 0; i < kPixels; ++i) {
      const bool inside = (first_pixel_ + i < a_.pixels.count) &
                          (unsigned(corners_[i].y + dy) < unsigned(p_.input.size.y)) &
                          (unsigned(corners_[i].x + dx) < unsigned(p_.input.size.x));
      if (!kZeroLine && !inside) continue;
      const float4 v = load_quad<kVectors>(inside ? tap + offsets_[i] : &zeros[threadIdx.x % kLanes].x);
#pragma unroll
      for (int j = 0; j < kChannels; ++j) {
        const float4 w = weights[j];
        sums_[i][j] = fmaf(v.w, w.w, fmaf(v.z, w.z, fmaf(v.y, w.y, fmaf(v.x, w.x, sums_[i][j]))));
      }
    }
  }

  const Arguments& a_;
  const Problem& p_;
  int block_channel_, own_channel_, first_pixel_;
  Pixels corners_[kPixels];  // the input pixel under each output's first tap
  int64_t offsets_[kPixels];
  float sums_[kPixels][kChannels] = {};
};

template <bool kVectors, bool kSharedWeights, bool kZeroLine>
__global__ void __launch_bounds__(kThreads, 2) matrix_products(const __grid_constant__ Arguments a) {
  Product<kVectors, kSharedWeights, kZeroLine> product(a);
  product.accumulate();
  product.store();
}

// Turns the plan's switches into template arguments, one at a time.
template <bool... kSwitches>
void run_with(const ProductPlan& plan, const Arguments& a, const Call& call) {
  if constexpr (sizeof...(kSwitches) == 3) {
    const int64_t blocks = int64_t{ceil_div(a.pixels.count, kBlockPixels)} * a.channel_blocks.value;
    const int shared_bytes = plan.shared_weights * kStagedSteps * kBlockChannels * kChunk * sizeof(float);
    launch<matrix_products<kSwitches...>>({blocks, kThreads, shared_bytes}, call, a);
  } else {
    const bool switches[] = {plan.vectors, plan.shared_weights, plan.zero_line};
    if (switches[sizeof...(kSwitches)]) return run_with<kSwitches..., true>(plan, a, call);
    run_with<kSwitches..., false>(plan, a, call);
  }
}

}  // namespace

void run_product(const ProductPlan& plan, const Problem& problem, const Call& call) {
  const Dims outputs = problem.output.size, filter = problem.weight.size;
  const int chunks = ceil_div<int64_t>(filter.c, kChunk);
  Arguments a = {problem, static_cast<const float*>(call.input), static_cast<const float*>(call.weight),
                 Epilogue<float>::of(problem, call)};
  Floors::require(problem.activation);
  a.pixels = Raster::of({int(outputs.n), int(outputs.y), int(outputs.x)});
  a.taps = Raster::of({1, int(filter.y), int(filter.x)});
  a.channel_blocks = Divisor(ceil_div<int64_t>(outputs.c, kBlockChannels));
  a.inner_steps = Divisor(plan.taps_inside ? a.taps.count : chunks);
  a.steps = a.taps.count * chunks;
  a.taps_inside = plan.taps_inside;
  run_with<>(plan, a, call);
}

}  // namespace vk::sm80
