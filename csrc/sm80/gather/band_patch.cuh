// The patch of a layer with narrow groups: a row of 32 channels for each pixel, which make up whole groups.
#pragma once

#include "sm80/gather/patch.cuh"

namespace vk::gather {

constexpr int kBandChannels = 32;

template <typename T>
struct BandPatch {
  static constexpr int kVectors = kBandChannels / kPerVector<T>, kPitch = (kVectors + 1) * kVectorBytes;

  // The band starts at channel `first` of `channels`. Vectors are copied asynchronously.
  __device__ __forceinline__ static void fill(char* rows, const Tiling& t, const Point& corner, const Operand& input,
                                              int first, int channels) {
    if (input.load_mode == LoadMode::kVectors) {
      copy_vectors(rows, t, corner, input, first, channels - first);
    } else {
      copy_elements(rows, t, corner, input, first, channels - first);
    }
  }

 private:
  // Each lane finds one pixel. The warp then visits those in turn, and four lanes take two adjacent sectors at a time.
  __device__ __forceinline__ static void copy_vectors(char* rows, const Tiling& t, const Point& corner,
                                                      const Operand& input, int first, int count) {
    constexpr int kLanes = 4, kTogether = kWarp / kLanes, kNowhere = INT32_MIN;
    const int thread = thread_here(), lane = thread % kWarp, channel = lane % kLanes * kPerVector<T>;
#pragma unroll 1
    for (int start = thread - lane; start < t.patch_pixels; start += kThreads) {
      Point pixel;
      const bool real = t.find_fine(corner, start + lane, pixel);
      const int found = real ? int(pixel.offset(input.steps.n, input.steps) + first) : kNowhere;
      VK_EACH(round, kLanes) {
        const int source = round * kTogether + lane / kLanes, offset = __shfl_sync(~0u, found, source);
        const T* from = static_cast<const T*>(input.data) + (offset + channel);
        char* to = rows + (start + source) * kPitch + channel * sizeof(T);
#pragma unroll
        for (int c = 0; c < kBandChannels; c += kLanes * kPerVector<T>) {
          if (start + source < t.patch_pixels)
            sm80::copy_async<uint4>(to + c * sizeof(T), from + c, offset != kNowhere && channel + c < count);
        }
      }
    }
  }

  __device__ __forceinline__ static void copy_elements(char* rows, const Tiling& t, const Point& corner,
                                                       const Operand& input, int first, int count) {
#pragma unroll 1
    for (int index = thread_here(); index < t.patch_pixels; index += kThreads) {
      Point pixel;
      const bool real = t.find_fine(corner, index, pixel);
      Strided<BitsOf<T>, kBandChannels> row;
      row.load(static_cast<const BitsOf<T>*>(input.data),
               pixel.offset(input.steps.n, input.steps) + first * input.steps.c, input.steps.c, real ? count : 0);
#pragma unroll
      for (int v = 0; v < kVectors; ++v) reinterpret_cast<uint4*>(rows + index * kPitch)[v] = row.vector(v);
    }
  }
};

}  // namespace vk::gather
