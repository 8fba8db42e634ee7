// The one main loop. Output channels are wgmma's M and pixels its N, so a filter tap is only a shift of
// the input's descriptor: each input pixel enters shared memory once and is read by every tap.
#pragma once

#include "sm90/operands.cuh"
#include "sm90/scheduler.cuh"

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
    short_taps_ = plan.last_steps < kRowSteps && s.rank == plan.ranks - 1 ? s.rounds_per_chunk(job) * a_.taps : 0;
  }

  __device__ __forceinline__ bool done() const { return remaining_ == 0; }
  __device__ __forceinline__ const TiledPlan& plan() const { return a_.plan; }

  template <typename Sums>
  __device__ __forceinline__ void step(Sums& d, bool accumulate) {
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

  // At most that many taps, and at least one. The first may start from zero.
  template <typename Sums>
  __device__ __forceinline__ void run(Sums& d, int taps, bool accumulate) {
    int tap = 0;
#pragma unroll 1
    do step(d, accumulate || tap > 0);
    while (++tap < taps && !done());
  }

  template <typename Sums>
  __device__ __forceinline__ void await_sums(Sums& d) {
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
  template <typename Sums>
  __device__ __forceinline__ void multiply(Sums& d, Matrix weight, Matrix input, bool accumulate) const {
    using Main = OperandsOf<kMath>;
    if constexpr (kMath == Math::kSplit) {
      // Corrections come first, while the sum is small and truncating it costs least.
      wgmma_fence();
      half_row(AsBfloat16{}, d, weight, input, kHalfRow, accumulate);
      half_row(Main{}, d, weight, input, 0, true);
      wgmma_commit();
    } else if (sizeof(Element<kMath>) == 2 && a_.plan.weights_across) {
      if constexpr (sizeof(Element<kMath>) == 2) multiply_across(d, weight, input);
    } else if (remaining_ > short_taps_) {
      wgmma_fence();
      half_row(Main{}, d, weight, input, 0, accumulate);
      half_row(Main{}, d, weight, input, kHalfRow, true);
      wgmma_commit();
    } else if (sizeof(Element<kMath>) == 1 && a_.plan.last_steps == 3) {
      wgmma_fence();
      half_row(Main{}, d, weight, input, 0, accumulate);
      wgmma(Main{}, d, weight.descriptor(kHalfRow), input.descriptor(kHalfRow), true);
      wgmma_commit();
    } else {
      wgmma_fence();
      half_row(Main{}, d, weight, input, 0, accumulate);
      wgmma_commit();
    }
  }

  template <typename Sums>
  static __device__ __forceinline__ void multiply_across(Sums& d, Matrix weight, Matrix input) {
    using Across = std::conditional_t<kMath == Math::kFloat16, AsFloat16WeightsAcross, AsBfloat16WeightsAcross>;
    wgmma_fence();
    VK_EACH(k, kRowSteps) {
      wgmma(Across{}, d, weight.descriptor(k * kStepRows * kRowBytes), input.descriptor(k * kStepBytes), true);
    }
    wgmma_commit();
  }

  template <typename Type, typename Sums>
  static __device__ __forceinline__ void half_row(Type type, Sums& d, Matrix weight, Matrix input, int start,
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
  int remaining_, short_taps_, tap_ = 0;
  uint32_t input_offset_, weight_offset_, tap_offset_ = a_.tap[0].offset;
  bool fresh_ = true;  // the next tap is the first of its load
  Held held_;          // of the tap that may still be running
};

// The tensor cores truncate their running sum, so its error grows with its length. For full fp32, short
// runs are summed there and added up in ordinary rounded arithmetic.
constexpr int kSplitRunTaps = 3;

// In FP8 they keep only 14 bits of the running sum, and cut each product to match. So between runs, the upper half of
// each sum's word waits outside, and the tensor cores go on from the small rest. That takes half as many registers
// again as the sums, where a second set of floats would not fit beside the widest tiles.
template <int kCount>
class UpperHalves {
 public:
  __device__ __forceinline__ void take_from(float (&sums)[kCount]) {
    VK_EACH(i, kCount / 2)
    words_[i] = __byte_perm(__float_as_uint(sums[2 * i]), __float_as_uint(sums[2 * i + 1]), 0x7632);
    VK_EACH(i, kCount) sums[i] -= half(i);
  }

  __device__ __forceinline__ void add_to(float (&sums)[kCount]) const { VK_EACH(i, kCount) sums[i] += half(i); }

 private:
  // Volatile, or the compiler would keep the floats from one run to the next.
  __device__ __forceinline__ float half(int i) const {
    uint32_t bits = words_[i / 2];
    if (i % 2 == 0) asm volatile("shl.b32 %0, %0, 16;" : "+r"(bits));
    if (i % 2 == 1) asm volatile("and.b32 %0, %0, 0xffff0000;" : "+r"(bits));
    return __uint_as_float(bits);
  }

  uint32_t words_[kCount / 2] = {};
};

template <Math kMath, typename Sums>
__device__ __forceinline__ void accumulate_at_once(Sums& sums, TapWalk<kMath>& walk, const Turn& turn) {
  turn.take();
#pragma unroll 1
  do walk.step(sums, true);
  while (!walk.done());
  turn.pass();
  walk.await_sums(sums);
}

// Adds one job's products to `sums`, which start as zeros.
template <Math kMath, int kCount>
__device__ __forceinline__ void accumulate_job(float (&sums)[kCount], TapWalk<kMath> walk, const Turn& turn) {
  if constexpr (kMath == Math::kSplit) {
    float run[kCount] = {};
    turn.take();
    do {
      walk.run(run, kSplitRunTaps, false);
      if (walk.done()) turn.pass();
      walk.await_sums(run);
      VK_EACH(i, kCount) sums[i] += run[i];
    } while (!walk.done());
  } else if constexpr (kMath == Math::kFloat8) {
    UpperHalves<kCount> halves;
    turn.take();
    while (true) {
      walk.run(sums, walk.plan().run_taps, true);
      if (walk.done()) turn.pass();
      walk.await_sums(sums);
      halves.add_to(sums);
      if (walk.done()) break;
      halves.take_from(sums);
    }
  } else if constexpr (kMath == Math::kInt8) {
    int exact[kCount] = {};
    accumulate_at_once(exact, walk, turn);
    VK_EACH(i, kCount) sums[i] = exact[i];
  } else {
    accumulate_at_once(sums, walk, turn);
  }
}

}  // namespace vk::sm90
