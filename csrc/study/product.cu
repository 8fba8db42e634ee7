// The middle of the optimisation ladder: fp32 convolution as accumulated matrix products, channels innermost.
//
// In that layout each tap is a product of [pixels][inputs] and [outputs][inputs] as they lie in memory. The loads are
// coalesced as lanes.cuh describes, and every later step is one switch of ProductPlan.
#include "study/lanes.cuh"
#include "study/plans.h"
#include "study/winograd.cuh"

namespace vk::study {
namespace {

constexpr int kStagedSteps = 18;  // whose weights shared memory holds at once

struct Arguments : Operands {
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

template <bool kRegisterTiles, bool kVectors, bool kSharedWeights, bool kZeroLine>
class Product {
 public:
  static constexpr int kPixels = kRegisterTiles ? 4 : 1, kChannels = kRegisterTiles ? 8 : 1;  // of one thread
  static constexpr int kBlockPixels = kPixelThreadGroups * kPixels, kBlockChannels = kChannelThreadGroups * kChannels;
  static constexpr int kSharedBytes = kSharedWeights * kStagedSteps * kBlockChannels * kChunk * sizeof(float);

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

  // Each lane stores one channel.
  __device__ __forceinline__ void store() const {
    const int lane = threadIdx.x % kLanes, channel = block_channel_ + own_channel_ + lane;
#pragma unroll
    for (int i = 0; i < kPixels; ++i) {
      const float total = own_total(sums_[i]);
      if (lane >= kChannels || first_pixel_ + i >= a_.pixels.count || channel >= p_.output.size.c) continue;
      a_.store(a_.pixels.pixel(first_pixel_ + i), channel, total);
    }
  }

 private:
  __device__ __forceinline__ static float4& staged(int slot, int channel) {
    return staged_quad(slot * kBlockChannels + channel);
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
      for (int j = 0; j < kChannels; ++j) add_products(sums_[i][j], v, weights[j]);
    }
  }

  const Arguments& a_;
  const Problem& p_;
  int block_channel_, own_channel_, first_pixel_;
  Pixels corners_[kPixels];  // the input pixel under each output's first tap
  int64_t offsets_[kPixels];
  float sums_[kPixels][kChannels] = {};
};

template <bool... kSwitches>
__global__ void __launch_bounds__(kThreads, 2) matrix_products(const __grid_constant__ Arguments a) {
  Product<kSwitches...> product(a);
  product.accumulate();
  product.store();
}

// Turns the plan's switches into template arguments, one at a time.
template <bool... kSwitches>
void run_with(const ProductPlan& plan, Arguments a, const Call& call) {
  if constexpr (sizeof...(kSwitches) == 4) {
    using Block = Product<kSwitches...>;
    a.channel_blocks = Divisor(ceil_div<int64_t>(a.problem.output.size.c, Block::kBlockChannels));
    const int64_t blocks = int64_t{ceil_div(a.pixels.count, Block::kBlockPixels)} * a.channel_blocks.value;
    launch<matrix_products<kSwitches...>>({blocks, kThreads, Block::kSharedBytes}, call, a);
  } else {
    const bool switches[] = {plan.register_tiles, plan.vectors, plan.shared_weights, plan.zero_line};
    if (switches[sizeof...(kSwitches)]) return run_with<kSwitches..., true>(plan, a, call);
    run_with<kSwitches..., false>(plan, a, call);
  }
}

}  // namespace

void run_product(const ProductPlan& plan, const Problem& problem, const Call& call) {
  const Dims outputs = problem.output.size, filter = problem.weight.size;
  const int chunks = ceil_div<int64_t>(filter.c, kChunk);
  Arguments a = {Operands::of(problem, call)};
  a.pixels = Raster::of({int(outputs.n), int(outputs.y), int(outputs.x)});
  a.taps = Raster::of({1, int(filter.y), int(filter.x)});
  a.inner_steps = Divisor(plan.taps_inside ? a.taps.count : chunks);
  a.steps = a.taps.count * chunks;
  a.taps_inside = plan.taps_inside;
  run_with<>(plan, a, call);
}

void run_winograd(const WinogradPlan&, const Problem& problem, const Call& call) {
  const Dims outputs = problem.output.size;
  const int down = ceil_div<int>(outputs.y, Winograd::kTile), across = ceil_div<int>(outputs.x, Winograd::kTile);
  const Winograd::Arguments a = {Operands::of(problem, call), Raster::of({int(outputs.n), down, across}),
                                 Divisor(ceil_div<int64_t>(outputs.c, Winograd::kBlockChannels))};
  const int64_t blocks = int64_t{ceil_div(a.tiles.count, kPixelThreadGroups)} * a.channel_blocks.value;
  launch<winograd_products>({blocks, kThreads, Winograd::kSharedBytes}, call, a);
}

}  // namespace vk::study
