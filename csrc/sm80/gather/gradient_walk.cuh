// What the weight gradients that read a patch share: a block walks over tiles of the output's gradient, and keeps its
// sums in registers until the end.
#pragma once

#include "sm80/gather/parts.h"
#include "sm80/gather/patch.cuh"
#include "sm80/gather/tile.cuh"

namespace vk::gather {

template <typename T>
struct GradientArguments {
  Tiling tiling;
  Operand input, gradient;
  Target<T> target;
  Divisor channel_sets, tap_sets;  // the digits of a block's index, least first. What is left is its split
  int inputs, outputs, splits;

  static GradientArguments of(const PatchGradientPlan& plan, const Problem& problem, const Call& call) {
    const Matrix result = Matrix::of_weight(problem);
    return {Tiling::of(problem, plan.tile, plan.images),
            {call.input, Steps::of(problem.input.stride, 0), 0, plan.input},
            {call.output, Steps::of(problem.output.stride, 0), kBothReal, plan.other},
            plan.split_k > 1 ? target_of_parts<T>(part_of(result), call.workspace)
                             : Target<T>::of(epilogue(problem, call), result),
            Divisor(ceil_div<int>(problem.output.size.c, plan.channels)),
            Divisor(plan.tap_sets),
            int(problem.input.size.c),
            int(problem.output.size.c),
            plan.split_k};
  }

  static Epilogue<T> epilogue(const Problem& problem, const Call& call) {
    return {.outputs = call.weight, .alpha = 1, .wide = problem.extras.wide};
  }
};

template <auto kKernel, typename T>
void run_walk(const PatchGradientPlan& plan, const Problem& problem, const Call& call) {
  const auto a = GradientArguments<T>::of(plan, problem, call);
  launch<kKernel, Start::kOverlapped>(
      {int64_t{plan.split_k} * a.channel_sets.value * plan.tap_sets, kThreads, plan.shared_bytes}, call, a);
  const Matrix result = Matrix::of_weight(problem);
  if (plan.split_k > 1) add_parts(result, part_of(result), a.epilogue(problem, call), plan.split_k, call);
}

template <typename T, Side kSideOf, int kChannels>
class GradientWalk {
 public:
  using Tile = TileAcrossSum<T, kSideOf, kChannels, kThreads>;
  static constexpr int kSlicePixels = kSliceBytes / sizeof(T);
  static constexpr int kNoPixel = 1 << 24;  // a place far past the patch, so that its reader takes zeros

  // The start of shared memory. The patch follows.
  struct alignas(kVectorBytes) Shared {
    Site pixels[kThreads], channels[kChannels];
    int places[kThreads];  // of the tile's pixels in the patch, in bytes
    char tile[Tile::kBytes];
  };

  __device__ __forceinline__ explicit GradientWalk(const GradientArguments<T>& a) : a_(a) {
    split = blockIdx.x;
    first_channel = a.channel_sets.take(split) * kChannels;
    tap_set = a.tap_sets.take(split);
  }

  __device__ __forceinline__ static Shared& shared() { return *reinterpret_cast<Shared*>(sm80::shared_memory()); }
  __device__ __forceinline__ static char* patch() { return reinterpret_cast<char*>(&shared() + 1); }
  __device__ __forceinline__ int slices() const { return ceil_div(a_.tiling.tile_pixels, kSlicePixels); }

  // For each of this block's tiles, calls `fill_patch(corner)` and then, with everything in place, `multiply()`.
  template <typename FillPatch, typename Multiply>
  __device__ __forceinline__ void run(int pixel_bytes, FillPatch fill_patch, Multiply multiply) const {
    if (const int channel = first_channel + threadIdx.x; threadIdx.x < kChannels) {
      shared().channels[threadIdx.x] = plain_site(channel * a_.gradient.steps.c, channel < a_.outputs);
    }
    const int place = a_.tiling.pixel_place(threadIdx.x) * pixel_bytes;
    locate(split);
    await_previous_kernel_alone();
#pragma unroll 1
    for (int tile = split; tile < a_.tiling.count; tile += a_.splits) {
      __syncthreads();
      Tile::fill(shared().tile, a_.gradient, shared().channels, shared().pixels);
      shared().places[thread_here()] = shared().pixels[thread_here()].bounds != 0 ? place : kNoPixel;
      fill_patch(a_.tiling.corner(tile));
      sm80::commit_copies();
      sm80::await_copies<0>();
      __syncthreads();
      locate(tile + a_.splits);
      multiply();
    }
  }

  __device__ __forceinline__ void store(const Point& term, int group, int column, float sum) const {
    const Target<T>& target = a_.target;
    const int offset = target.spot(term, group, true).output + column * target.steps.c;
    target.epilogue.store(split * target.split_stride + offset, sum);
  }

  int first_channel, tap_set, split;

 private:
  __device__ __forceinline__ void locate(int tile) const {
    Point pixel;
    const bool real = a_.tiling.find_coarse(a_.tiling.corner(tile), thread_here(), pixel);
    shared().pixels[thread_here()] = plain_site(pixel.offset(a_.gradient.steps.n, a_.gradient.steps), real);
  }

  const GradientArguments<T>& a_;
};

}  // namespace vk::gather
