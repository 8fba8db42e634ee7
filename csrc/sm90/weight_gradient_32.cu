// The weight gradient in TF32 and in split fp32. Here wgmma reads shared memory only along the sum, and TMA's rows run
// across it. So a unit is M, and goes through registers. The output channels are N, and two warps transpose them in
// place.
//
// A slot holds 32 pixels. Within each eight, the sum takes the even ones and then the odd ones, and M takes a warp's
// even channels and then its odd ones. That way no access has a bank conflict.
#include "sm90/rows.cuh"
#include "sm90/weight_gradient.cuh"
#include "wgmma.cuh"

namespace vk::sm90 {
namespace {

constexpr int kSide = kBoxSide<Math::kTf32>, kBoxBytes = kSide * kRowBytes;
constexpr int kStepPixels = 8, kSteps = kSide / kStepPixels;
constexpr int kTransposingWarps = 2, kHelperRegisters = 80;

// Split rows are as in rows.cuh, except that the corrections have rows of their own.
__device__ __forceinline__ uint4 high_parts(uint4 v) {
  const auto high = [](uint32_t bits) { return __float_as_uint(Split(bits).high); };
  return {high(v.x), high(v.y), high(v.z), high(v.w)};
}

__device__ __forceinline__ uint4 corrections(uint4 v, Role role) {
  const auto word = [&](uint32_t bits) { return correction(Split(bits), role); };
  return {word(v.x), word(v.y), word(v.z), word(v.w)};
}

// A lane takes two blocks of four pixels by four channels.
template <Math kMath, int kOutputs>
__device__ __forceinline__ void transpose_box(uint32_t box) {
  const int quad = lane_index() % 8, first_pixel = quad / 2 * kStepPixels + quad % 2;
  const auto vector_of = [&](int block) { return (lane_index() / 8 + block * 4) ^ (quad / 2 * 2); };
  uint4 pixels[2][kQuad];
  VK_EACH(block, 2) {
    VK_EACH(i, kQuad)
    pixels[block][i] = load_shared(vector_address(box + (first_pixel + 2 * i) * kRowBytes, vector_of(block)));
  }
  __syncwarp();
  VK_EACH(block, 2) {
    const auto [a, b, c, d] = pixels[block];
    const uint4 channels[] = {{a.x, b.x, c.x, d.x}, {a.y, b.y, c.y, d.y}, {a.z, b.z, c.z, d.z}, {a.w, b.w, c.w, d.w}};
    VK_EACH(i, kQuad) {
      const uint32_t to = vector_address(box + (vector_of(block) * kQuad + i) * kRowBytes, quad);
      store_shared(to, kMath == Math::kSplit ? high_parts(channels[i]) : channels[i]);
      if (kMath == Math::kSplit) store_shared(to + kOutputs * kRowBytes, corrections(channels[i], Role::kWeight));
    }
  }
}

// `transposed` has the same slots as `copied`, and barriers of its own.
template <Math kMath, int kOutputs>
__device__ __forceinline__ void transpose_gradient(int loads, Pipeline copied, Pipeline transposed, int warp) {
  VK_ROLLED
  for (; loads > 0; --loads, copied.advance(), transposed.advance()) {
    copied.await_filled();
    VK_ROLLED
    for (int box = warp; box < kOutputs / kSide; box += kTransposingWarps) {
      transpose_box<kMath, kOutputs>(copied.data() + box * kBoxBytes);
    }
    fence_async_proxy();
    __syncwarp();
    if (lane_index() == 0) mbarrier_arrive(transposed.full());
  }
}

template <Math kMath, int kUnits, int kOutputs>
class Multiplier {
 public:
  __device__ __forceinline__ Multiplier(const WeightGradientArguments& a, int warp)
      : group_(warp / kGroupWarps), channel_(warp % kGroupWarps * 16 + lane_index() / 4 * 2) {
    const int box_bytes = kTiled ? tile_box_bytes(kSteps) : kBoxBytes;
    const int of_group = group_ * (kTiled ? kStepOffset : kUnits * kUnitOffset);
    input_ = a.input_offset + of_group + channel_ / kSide * box_bytes + lane_index() % 4 * 2 * kRowBytes +
             channel_ % kSide * sizeof(float);
  }

  // Full fp32 adds each slot's products here, since the tensor cores would truncate every addition to the total.
  __device__ __forceinline__ void add(uint32_t slot) {
    if constexpr (kSplit) {
      float own[kUnits][kOutputs / 2];
      VK_EACH(batch, kSteps / kBatch) multiply(own, slot, batch * kBatch);
      VK_EACH(unit, kUnits) VK_EACH(i, kOutputs / 2) sums_[unit][i] += own[unit][i];
    } else {
      VK_EACH(batch, kSteps / kBatch) multiply(sums_, slot, batch * kBatch);
    }
  }

  __device__ __forceinline__ void store(const WeightGradientArguments& a, const Share& share) const {
    const int first = share.output + lane_index() % 4 * 2;
    VK_EACH(own, kUnits) {
      const int unit = share.unit + group_ * kUnits + own;
      float* const to = static_cast<float*>(a.result) + share.offset(a, unit, first) + channel_;
      const int outputs = a.taps.quotient(unit) * kUnit + channel_ < a.inputs ? a.outputs - first : 0;
      VK_EACH(i, kOutputs / 4) {
        const int output = i / 2 * 8 + i % 2, at = i / 2 * 4 + i % 2;
        if (output < outputs)
          *reinterpret_cast<float2*>(to + output * a.stride_output) = {sums_[own][at], sums_[own][at + 2]};
      }
    }
  }

 private:
  static constexpr bool kSplit = kMath == Math::kSplit, kTiled = kUnits == kTileUnits;
  static constexpr int kBatch = kTiled ? 1 : 2;  // steps whose units the registers hold
  static constexpr int kStepOffset = (kStepPixels + kTiled * kHalo) * kRowBytes;
  static constexpr int kUnitOffset = kTiled ? kRowBytes : kUnit / kSide * kBoxBytes;

  // Two channels of one pixel.
  static __device__ __forceinline__ uint2 pair_at(uint32_t unswizzled) {
    return load_shared_pair(unswizzled ^ (unswizzled / kRowBytes % 8 * kVectorBytes));
  }

  // In a tile, one tap's second pixel is the next tap's first.
  __device__ __forceinline__ void load(uint4 (&units)[kUnits], uint32_t at) const {
    uint2 second;
    VK_EACH(unit, kUnits) {
      const uint2 first = kTiled && unit > 0 ? second : pair_at(at + unit * kUnitOffset);
      second = pair_at(at + unit * kUnitOffset + kRowBytes);
      units[unit] = {first.x, first.y, second.x, second.y};
    }
  }

  // The other warpgroups keep the tensor cores busy while this one loads.
  __device__ __forceinline__ void multiply(float (&sums)[kUnits][kOutputs / 2], uint32_t slot, int first_step) const {
    const Matrix gradient{slot & Matrix::kAddressMask, 8 * kRowBytes};
    uint4 units[kBatch][kUnits], lows[kBatch][kUnits];
    VK_EACH(i, kBatch) {
      load(units[i], slot + input_ + (first_step + i) * kStepOffset);
      if constexpr (kSplit) {
        VK_EACH(unit, kUnits)
        lows[i][unit] = corrections(units[i][unit], Role::kInput), units[i][unit] = high_parts(units[i][unit]);
      }
    }
    wgmma_fence();
    VK_EACH(i, kBatch) {
      const int step = first_step + i;
      VK_EACH(unit, kUnits) {
        if constexpr (kSplit) {
          wgmma(AsBfloat16{}, sums[unit], lows[i][unit], gradient.descriptor(kOutputs * kRowBytes + step * kStepBytes),
                step > 0);
        }
        wgmma(AsTf32{}, sums[unit], units[i][unit], gradient.descriptor(step * kStepBytes), true);
      }
    }
    wgmma_commit();
    VK_EACH(unit, kUnits) wgmma_await_all(sums[unit]);
  }

  int group_, channel_;  // the first of this lane's two, within a unit
  uint32_t input_;       // where they lie in a slot, before the swizzle
  float sums_[kUnits][kOutputs / 2] = {};
};

constexpr int threads_for(int groups) {
  return groups * kWarpgroup + (kCopyingWarps<Math::kTf32> + kTransposingWarps) * kWarp;
}

// Registers allow three warpgroups of up to three times 64 by 64 sums, and otherwise two.
constexpr int most_groups(Math math, int units, int outputs) {
  return units * outputs * (math == Math::kSplit ? 2 : 1) <= kTileUnits * kUnit ? 3 : 2;
}

template <Math kMath, int kUnits, int kOutputs>
__global__ void __launch_bounds__(threads_for(most_groups(kMath, kUnits, kOutputs)), 1)
    weight_gradient_32(const __grid_constant__ WeightGradientArguments a) {
  extern __shared__ __align__(1024) char memory[];
  const uint32_t shared = shared_address(memory);
  Pipeline copied(a.plan.pipeline, shared, shared + a.plan.barrier_offset);
  Pipeline transposed(a.plan.pipeline, shared, shared + a.plan.barrier_offset + kPipelineBarrierBytes);
  const int warp = warp_index(), helper = warp - a.plan.groups * kGroupWarps;
  const Share share(a);
  if (warp == 0) transposed.initialize(kTransposingWarps, 1);
  set_up(a, copied, warp);
  if (helper >= 0) {
    if constexpr (kUnits > 1) shrink_registers<kHelperRegisters>();
    if (helper < kCopyingWarps<kMath>) return copy_operands<kMath>(a, share, copied, helper);
    transpose_gradient<kMath, kOutputs>(share.loads, copied, transposed, helper - kCopyingWarps<kMath>);
  } else {
    // These shapes always have as many warpgroups as they can.
    if constexpr (kUnits > 1) grow_registers<kUnits == kTileUnits ? 144 : 208>();
    Multiplier<kMath, kUnits, kOutputs> multiplier(a, warp);
    await_previous_kernel();
    VK_ROLLED
    for (int loads = share.loads; loads > 0; --loads, copied.advance(), transposed.advance()) {
      copied.await_filled(), transposed.await_filled();
      multiplier.add(copied.data());
      if (lane_index() == 0) mbarrier_arrive(copied.empty());
    }
    multiplier.store(a, share);
  }
}

template <Math kMath, int kUnits, int kOutputs>
bool launch_if_planned(const WeightGradientArguments& a, const Call& call) {
  if (a.plan.math != kMath || a.plan.units != kUnits || a.plan.outputs != kOutputs) return false;
  launch<weight_gradient_32<kMath, kUnits, kOutputs>, Start::kOverlapped>(
      {int64_t{a.jobs.value} * a.plan.splits, threads_for(a.plan.groups), a.plan.shared_bytes}, call, a);
  return true;
}

}  // namespace

void launch_32_bits(const WeightGradientArguments& a, const Call& call) {
  const bool launched =
      launch_if_planned<Math::kTf32, kTileUnits, 64>(a, call) || launch_if_planned<Math::kTf32, 1, 64>(a, call) ||
      launch_if_planned<Math::kTf32, 1, 128>(a, call) || launch_if_planned<Math::kTf32, 2, 128>(a, call) ||
      launch_if_planned<Math::kTf32, 1, 256>(a, call) || launch_if_planned<Math::kSplit, 1, 64>(a, call) ||
      launch_if_planned<Math::kSplit, 1, 128>(a, call);
  if (!launched) throw std::invalid_argument("no 32-bit weight gradient kernel was built for this plan");
}

}  // namespace vk::sm90
