// The moments of what one warp stores, so that a norm after the layer needs no pass of its own for its statistics.
#pragma once

#include "sm90/stage.cuh"

namespace vk::sm90 {

// A lane keeps one vector of channels. It sums distances from the warp's first pixel, so a large mean cancels nothing.
template <typename T>
class WarpMoments {
 public:
  // All lanes call this together. A pixel is negative if it does not exist.
  __device__ __forceinline__ void add(const uint4 (&values)[kStoreBatch], const int (&pixels)[kStoreBatch]) {
    if (!started_) choose_pivots(values, pixels);
    VK_EACH(i, kStoreBatch) {
      if (pixels[i] < 0) continue;
      float floats[kWidth];
      unpack_vector<T>(values[i], floats);
      VK_EACH(c, kWidth) {
        const float distance = floats[c] - pivots_[c];
        sums_[c] += distance, squares_[c] += distance * distance;
      }
      count_ += 1;
    }
  }

  // `channel` is this lane's first.
  __device__ __forceinline__ void store(float* row, int channel, int channels) {
    count_ = total(count_);
    VK_EACH(c, kWidth) sums_[c] = total(sums_[c]), squares_[c] = total(squares_[c]);
    if (group_lane() >= kVectors || channel >= channels) return;
    const float share = reciprocal(max(count_, 1.f));
    const auto mean = [&](int c) { return pivots_[c] + sums_[c] * share; };
    const auto squares = [&](int c) { return squares_[c] - sums_[c] * share * sums_[c]; };
    VK_EACH(i, kWidth / 2) {
      reinterpret_cast<float4*>(row + 2 * channel)[i] = {mean(2 * i), squares(2 * i), mean(2 * i + 1),
                                                         squares(2 * i + 1)};
    }
    if (channel == 0) row[2 * channels] = count_;
  }

 private:
  static constexpr int kWidth = kPerVector<T>, kVectors = kGroupChannels / kWidth;

  __device__ __forceinline__ void choose_pivots(const uint4 (&values)[kStoreBatch], const int (&pixels)[kStoreBatch]) {
    uint4 own{};
    bool any = false;
    VK_EACH(i, kStoreBatch) {
      if (pixels[i] >= 0) own = values[i], any = true;
    }
    const uint32_t holders = __ballot_sync(~0u, any);
    const int source = max(__ffs(holders) - 1, 0) / kVectors * kVectors + group_lane() % kVectors;
    const auto fetch = [&](uint32_t word) { return __shfl_sync(~0u, word, source); };
    unpack_vector<T>({fetch(own.x), fetch(own.y), fetch(own.z), fetch(own.w)}, pivots_);
    started_ = holders != 0;
  }

  // Over the lanes that have the same channels, in a fixed order.
  static __device__ __forceinline__ float total(float value) {
    VK_UNROLL
    for (int distance = kVectors; distance < kWarp; distance *= 2) value += __shfl_xor_sync(~0u, value, distance);
    return value;
  }

  float pivots_[kWidth] = {}, sums_[kWidth] = {}, squares_[kWidth] = {}, count_ = 0;
  bool started_ = false;
};

}  // namespace vk::sm90
