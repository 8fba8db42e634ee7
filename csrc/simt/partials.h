// Adding up the partial sums that blocks leave in the workspace, in a fixed order.
#pragma once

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

// The workspace holds `shares` rows of `count` floats. Each column's sum goes to its place in `target`.
struct Partials {
  int shares, count;
  Filters filters;
  void* target;
  Dtype dtype;
};

void sum_partials(const Partials& partials, const Call& call);

}  // namespace vk::simt
