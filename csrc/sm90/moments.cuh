// The moments of what a warpgroup has staged, so that a norm after the layer needs no pass of its own for its
// statistics.
//
// Each thread reads back what it wrote, now rounded: two channels, and two columns of every eight. It sums distances
// from the channel's first pixel, so a large mean cancels nothing.
#pragma once

#include "sm90/stage.cuh"

namespace vk::sm90 {

template <typename T>
class Moments {
 public:
  __device__ __forceinline__ Moments(const TileScheduler& s, const Job& part, uint32_t buffer)
      : a_(s.a), origin_(s.voxel(part.origin)), first_channel_(part.channel), buffer_(buffer) {}

  __device__ __forceinline__ void run(int part_number) {
    const Fragments<T> fragments(a_.plan.columns, a_.plan.has_tma_stage(), buffer_);
    const int last_octet = a_.plan.columns / 8 - 1;
    VK_ROLLED
    for (int first = 0; first < a_.plan.columns; first += kWarp) {
      const uint32_t real = __ballot_sync(~0u, is_output(first + group_lane()));
      if (count_ == 0 && real != 0) choose_pivots(first + __ffs(real) - 1);
      count_ += __popc(real);
      float4 values[kWarp / 8];
      VK_EACH(i, kWarp / 8) values[i] = fragments.read(min(first / 8 + i, last_octet));
      VK_EACH(i, kWarp / 8) add(values[i], real >> group_lane() % 4 * 2 >> i * 8);
    }
    store(a_.output.moments + part_number * moments_pitch(a_.output.channels));
  }

 private:
  // Some columns lie between a tile's rows, or beyond the image. A part has no more than one image.
  __device__ __forceinline__ bool is_output(int column) const {
    const Destination& out = a_.output;
    if (out.unfolded) {
      const Voxel at = a_.unfolding.output_pixel(origin_.n + origin_.x + column, a_.unfolding.remainders(origin_.y));
      return column < out.part.count && within(at, out.size);
    }
    const int line = out.line_columns.quotient(column), along = out.line_columns.remainder(column);
    const int y = a_.plan.transposed ? along : line, x = a_.plan.transposed ? line : along;
    return y < a_.plan.part.y && x < a_.plan.part.x &&
           within({origin_.n, origin_.z, origin_.y + y, origin_.x + x}, out.size);
  }

  __device__ __forceinline__ void choose_pivots(int column) {
    VK_EACH(i, 2) {
      const int channel = first_channel_of_thread() + 8 * i, vector = channel / kPerVector<T>;
      const uint32_t at = buffer_ + stage_offset<T>(a_.plan.columns, column, vector, a_.plan.has_tma_stage());
      const uint32_t word = load_shared_word(at + channel % kPerVector<T> * sizeof(T) / 4 * 4);
      pivots_[i] = same_bits<T>(sizeof(T) == 2 ? word >> channel % 2 * 16 : word);
    }
  }

  // The two lowest bits of `real` say which of the columns count.
  __device__ __forceinline__ void add(float4 fragment, uint32_t real) {
    const float values[] = {fragment.x, fragment.y, fragment.z, fragment.w};
    VK_EACH(i, 4) {
      const float distance = real >> i % 2 & 1 ? values[i] - pivots_[i / 2] : 0;
      sums_[i / 2] += distance, squares_[i / 2] += distance * distance;
    }
  }

  __device__ __forceinline__ void store(float* row) const {
    const float share = reciprocal(float(max(count_, 1)));
    VK_EACH(i, 2) {
      const float sum = total(sums_[i]), squares = total(squares_[i]);
      const int channel = first_channel_ + first_channel_of_thread() + 8 * i;
      if (group_lane() % 4 == 0 && channel < a_.output.channels)
        reinterpret_cast<float2*>(row)[channel] = {pivots_[i] + sum * share, squares - sum * share * sum};
      if (channel + group_lane() == 0) row[2 * a_.output.channels] = count_;
    }
  }

  // Over the four lanes that have the same channels, in a fixed order.
  static __device__ __forceinline__ float total(float value) {
    value += __shfl_xor_sync(~0u, value, 1);
    return value + __shfl_xor_sync(~0u, value, 2);
  }

  const TiledArguments& a_;
  Voxel origin_;
  int first_channel_, count_ = 0;
  uint32_t buffer_;
  float pivots_[2] = {}, sums_[2] = {}, squares_[2] = {};
};

}  // namespace vk::sm90
