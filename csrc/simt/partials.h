// Where the partial sums of a depthwise weight gradient, or of a bias gradient, go once they are added up.
#pragma once

#include "common/split_sums.h"
#include "simt/thread_map.h"

namespace vk::simt {

// Numbers the weights channel by channel. Within a channel, a term is a tap of one input channel.
struct Filters {
  Divisor along, across, depth;  // taps; the first is the fastest
  Divisor terms, group_channels;
  int along_stride, across_stride, depth_stride, input_stride, channel_stride, group_stride, origin;

  VK_PORTABLE int term_offset(int term) const {
    const int a = along.take(term), b = across.take(term), z = depth.take(term);
    return origin + a * along_stride + b * across_stride + z * depth_stride + term * input_stride;
  }

  VK_PORTABLE int channel_offset(int channel) const {
    const int within = group_channels.take(channel);
    return within * channel_stride + channel * group_stride;
  }
};

template <typename T>
struct FilterSink {
  static constexpr int kWidth = 1;
  Filters filters;
  T* target;

  VK_PORTABLE int place(int item) const { return item; }

  VK_PORTABLE void store(int item, Vector<float, 1> sum) const {
    const int term = filters.terms.take(item);
    target[filters.channel_offset(item) + filters.term_offset(term)] = static_cast<T>(sum.at[0]);
  }
};

// The workspace holds `shares` rows of `count` floats.
inline void sum_partials(const Filters& filters, void* target, Dtype dtype, int count, int shares, const Call& call) {
  with_float_dtype(
      dtype, [&]<typename T>() { add_splits(FilterSink<T>{filters, static_cast<T*>(target)}, count, shares, call); });
}

}  // namespace vk::simt
