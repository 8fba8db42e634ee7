// The mma.sync kernel's results pass through shared memory, where they are pooled and leave in whole lines.
#pragma once

#include "sm80/mma/shapes.cuh"
#include "sm80/ptx.cuh"

namespace vk::sm80 {

template <typename T, typename Shape>
class Store {
 public:
  __device__ __forceinline__ Store(const MmaArguments& a, const Job& job) : a_(a), job_(job) {}

  // Adds the second warp set's sums to the first's. They pass through the memory behind the stage.
  __device__ __forceinline__ void unite(Sums<Shape>& sums) const {
    static_assert(Shape::kWarpSets == 2);
    constexpr int kAcross = Shape::kWarpChannels / 8, kTiles = Shape::kWarpPixels / kSide * kAcross;
    float4* passed = reinterpret_cast<float4*>(staged(Shape::kWarpPixels * Shape::kPixelWarps, 0)) +
                     threadIdx.x % Shape::kWarpSetThreads;
    if (Shape::warp_set() == 1) {
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        const float* own = sums[tile / kAcross][tile % kAcross];
        passed[tile * Shape::kWarpSetThreads] = {own[0], own[1], own[2], own[3]};
      }
    }
    __syncthreads();
    if (Shape::warp_set() == 1) return;
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      float* own = sums[tile / kAcross][tile % kAcross];
      const float4 other = passed[tile * Shape::kWarpSetThreads];
      own[0] += other.x, own[1] += other.y, own[2] += other.z, own[3] += other.w;
    }
  }

  // Applies the epilogue and rounds, which does not change which value of a window is the largest.
  __device__ __forceinline__ void stage(const Sums<Shape>& sums) const {
    const Epilogue<T> epilogue = a_.epilogue.as<T>();
    const int lane = threadIdx.x % kWarp, last = a_.problem.output.size.c - 1;
#pragma unroll
    for (int j = 0; j < Shape::kWarpChannels / 8; ++j) {
      const int channel = Shape::first_channel() + j * 8 + lane % 4 * 2;
      const auto low = epilogue.channel(lesser(job_.channel + channel, last));
      const auto high = epilogue.channel(lesser(job_.channel + channel + 1, last));
#pragma unroll
      for (int octet = 0; octet < Shape::kWarpPixels / 8; ++octet) {
        const float* pair = &sums[octet / 2][j][octet % 2 * 2];
        *reinterpret_cast<Vector<T, 2>*>(staged(Shape::first_pixel() + octet * 8 + lane / 4, channel)) = {
            {T(epilogue.template apply<Floors>(pair[0], low)), T(epilogue.template apply<Floors>(pair[1], high))}};
      }
    }
  }

  // Threads run along channels where those are stored in vectors, and otherwise along pixels.
  __device__ __forceinline__ void empty_stage() const {
    const int pixels = a_.pooled_tile.count;
    if (a_.plan.vector_output) {
      for (int pixel = threadIdx.x / kVectors; pixel < pixels; pixel += Shape::kThreads / kVectors) {
        store(pixel, threadIdx.x % kVectors * kPerVector<T>);
      }
    } else {
      for (int channel = threadIdx.x / kWarp * kPerVector<T>; channel < Shape::kChannels;
           channel += Shape::kThreads / kWarp * kPerVector<T>) {
        for (int pixel = threadIdx.x % kWarp; pixel < pixels; pixel += kWarp) store(pixel, channel);
      }
    }
  }

 private:
  static constexpr int kVectors = Shape::kChannels / kPerVector<T>;

  __device__ __forceinline__ static char* staged(int pixel, int channel) {
    return shared_memory() + pixel * (kVectors + 1) * kVectorBytes + channel * sizeof(T);
  }

  __device__ __forceinline__ Vector<T> pooled(Pixels at, int channel) const {
    const int pool = a_.problem.pool, width = a_.plan.tile.x;
    const int first = (at.n * a_.plan.tile.y + at.y * pool) * width + at.x * pool;
    Vector<T> best = *reinterpret_cast<Vector<T>*>(staged(first, channel));
#pragma unroll 1
    for (int corner = 1; corner < pool * pool; ++corner) {
      const Vector<T> other = *reinterpret_cast<Vector<T>*>(staged(first + corner / 2 * width + corner % 2, channel));
#pragma unroll
      for (int c = 0; c < kPerVector<T>; ++c) {
        best.at[c] = static_cast<T>(max_keeping_nan<float>(best.at[c], other.at[c]));
      }
    }
    return best;
  }

  __device__ __forceinline__ void store(int pixel, int channel) const {
    const Layout& output = a_.problem.output;
    const int halvings = a_.problem.pool / 2;
    const Pixels at = a_.pooled_tile.pixel(pixel);
    const Pixels to = at + Pixels{job_.corner.n, job_.corner.y >> halvings, job_.corner.x >> halvings};
    const int left = output.size.c - job_.channel - channel;
    if (to.n >= output.size.n || to.y >= output.size.y || to.x >= output.size.x || left <= 0) return;

    const Vector<T> values = pooled(at, channel);
    T* first = static_cast<T*>(a_.epilogue.outputs) + output.offset(to.n, job_.channel + channel, to.y, to.x);
    if (a_.plan.vector_output) {
      *reinterpret_cast<Vector<T>*>(first) = values;
      return;
    }
#pragma unroll
    for (int c = 0; c < kPerVector<T>; ++c) {
      if (c < left) first[c * output.stride.c] = values.at[c];
    }
  }

  const MmaArguments& a_;
  const Job& job_;
};

}  // namespace vk::sm80
