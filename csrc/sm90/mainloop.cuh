// The one main loop. Output channels are wgmma's M and pixels its N, so a filter tap is only a shift of
// the input's descriptor: each input pixel enters shared memory once and is read by every tap.
#pragma once

#include "sm90/scheduler.cuh"
#include "wgmma.cuh"

namespace vk::sm90 {

constexpr int kHalfRow = 2 * kStepBytes;

// Lets the two warpgroups use the tensor cores strictly in turn. `name` and `name + 1` are its named barriers.
struct Turn {
  int name, group;
  bool follows, followed;  // whether the other warpgroup comes just before, and just after

  __device__ __forceinline__ void take() const {
    if (follows) named_sync(name + group, kGroups * kWarpgroup);
  }
  __device__ __forceinline__ void pass() const {
    if (followed) named_arrive(name + (group ^ 1), kGroups * kWarpgroup);
  }
};

// Issues the wgmmas of one job a tap at a time, and frees each slot once the tensor cores are past it.
template <Math kMath>
class TapWalk {
 public:
  __device__ __forceinline__ TapWalk(const TileScheduler& s, int job, uint32_t first_round, int group, Pipeline inputs,
                                     Pipeline weights)
      : a_(s.a), inputs_(inputs), weights_(weights), remaining_(s.rounds(job) * s.a.taps) {
    const TiledPlan& plan = a_.plan;
    inputs_.seek(first_round * a_.loads, a_.input_slots);
    weights_.seek(plan.resident ? 0 : first_round * a_.taps, a_.weight_slots);
    const uint32_t block_bits = inputs.data() & ~Matrix::kAddressMask;
    input_offset_ = group * dot(plan.second_part, plan.row_step) * kRowBytes - block_bits;
    weight_offset_ =
        (plan.schedule == Schedule::kCooperativeChannels ? group * kGroupChannels * kRowBytes : 0) - block_bits;
    half_empty_taps_ = plan.half_last_chunk && s.rank == plan.ranks - 1 ? s.rounds_per_chunk(job) * a_.taps : 0;
  }

  __device__ __forceinline__ bool done() const { return remaining_ == 0; }

  template <int kCount>
  __device__ __forceinline__ void step(float (&d)[kCount], bool accumulate) {
    const Matrix weight{weights_.data() + weight_offset_, 8 * kRowBytes};
    const Matrix input{inputs_.data() + input_offset_ + tap_offset_, uint32_t(a_.plan.octet_step) * kRowBytes};
    if (fresh_) inputs_.await_filled();
    weights_.await_filled();
    multiply(d, weight, input, accumulate);
    const Held now = advance();  // while the tensor cores work
    wgmma_wait<1>();
    release();
    held_ = now;
  }

  template <int kCount>
  __device__ __forceinline__ void await_sums(float (&d)[kCount]) {
    wgmma_await_all(d);
    release();
    held_ = {};
  }

 private:
  // The barriers that free the slots of which a tap is the last reader; 0 for none.
  struct Held {
    uint32_t weight = 0, input = 0;
  };

  __device__ __forceinline__ Held advance() {
    const bool last_tap = fresh_ = a_.tap[tap_].last;
    const Held held{a_.plan.resident ? 0 : weights_.empty(), last_tap ? inputs_.empty() : 0};
    weights_.advance();
    if (last_tap) inputs_.advance();
    tap_ = tap_ + 1 == a_.taps ? 0 : tap_ + 1;
    tap_offset_ = a_.tap[tap_].offset;
    --remaining_;
    return held;
  }

  // Each branch holds a whole group, from fence to commit. Otherwise ptxas makes a group of every wgmma.
  template <int kCount>
  __device__ __forceinline__ void multiply(float (&d)[kCount], Matrix weight, Matrix input, bool accumulate) const {
    using Main = std::conditional_t<kMath == Math::kFloat16, AsFloat16,
                                    std::conditional_t<kMath == Math::kBfloat16, AsBfloat16, AsTf32>>;
    if constexpr (kMath == Math::kSplit) {
      // Corrections come first, while the sum is small and truncating it costs least.
      wgmma_fence();
      half_row(AsBfloat16{}, d, weight, input, kHalfRow, accumulate);
      half_row(Main{}, d, weight, input, 0, true);
      wgmma_commit();
    } else if (kMath != Math::kTf32 && a_.plan.weights_across) {
      using Across = std::conditional_t<kMath == Math::kFloat16, AsFloat16WeightsAcross, AsBfloat16WeightsAcross>;
      wgmma_fence();
#pragma unroll
      for (int k = 0; k < kRowBytes / kStepBytes; ++k) {
        wgmma(Across{}, d, weight.descriptor(k * kStepRows * kRowBytes), input.descriptor(k * kStepBytes), true);
      }
      wgmma_commit();
    } else if (remaining_ > half_empty_taps_) {
      wgmma_fence();
      half_row(Main{}, d, weight, input, 0, accumulate);
      half_row(Main{}, d, weight, input, kHalfRow, true);
      wgmma_commit();
    } else {
      wgmma_fence();
      half_row(Main{}, d, weight, input, 0, accumulate);
      wgmma_commit();
    }
  }

  template <typename Type, int kCount>
  static __device__ __forceinline__ void half_row(Type type, float (&d)[kCount], Matrix weight, Matrix input, int start,
                                                  bool accumulate) {
    wgmma(type, d, weight.descriptor(start), input.descriptor(start), accumulate);
    wgmma(type, d, weight.descriptor(start + kHalfRow / 2), input.descriptor(start + kHalfRow / 2), true);
  }

  __device__ __forceinline__ void release() const {
    if (lane_index() == 0 && held_.weight != 0) mbarrier_arrive(held_.weight);
    if (lane_index() == 0 && held_.input != 0) mbarrier_arrive(held_.input);
  }

  const TiledArguments& a_;
  Pipeline inputs_, weights_;
  int remaining_, half_empty_taps_, tap_ = 0;
  uint32_t input_offset_, weight_offset_, tap_offset_ = a_.tap[0].offset;
  bool fresh_ = true;  // the next tap is the first of its load
  Held held_;          // of the tap that may still be running
};

// The tensor cores truncate their running sum, so its error grows with its length. For full fp32, short
// runs are summed there and added up in ordinary rounded arithmetic.
constexpr int kSplitRunTaps = 3;

// Adds one job's products to `sums`.
template <Math kMath, int kCount>
__device__ __forceinline__ void accumulate_job(float (&sums)[kCount], TapWalk<kMath> walk, const Turn& turn) {
  if constexpr (kMath == Math::kSplit) {
    float run[kCount] = {};
    turn.take();
    do {
      int tap = 0;
#pragma unroll 1
      do walk.step(run, tap > 0);
      while (++tap < kSplitRunTaps && !walk.done());
      if (walk.done()) turn.pass();
      walk.await_sums(run);
#pragma unroll
      for (int i = 0; i < kCount; ++i) sums[i] += run[i];
    } while (!walk.done());
  } else {
    turn.take();
#pragma unroll 1
    do walk.step(sums, true);
    while (!walk.done());
    turn.pass();
    walk.await_sums(sums);
  }
}

}  // namespace vk::sm90
