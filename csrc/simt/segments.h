// The geometry of the depthwise kernels.
//
// A thread's eight output pixels lie along one axis, spaced so that a tap of one pixel reads the same input as the
// next tap of the pixel before it. Such taps form a segment: with n taps it needs 7 + n inputs for 8n products.
// Strides, dilations and transposition only change which taps form a segment and how far apart its inputs lie.
#pragma once

#include <numeric>

#include "simt/partials.h"
#include "simt/tile.h"

namespace vk::simt {

// The taps of one output pixel that meet an input pixel, or padding: the first of them, and that pixel.
struct Reach {
  int tap, pixel;
};

// Tap t of output pixel p reads input pixel (p * up - padding + t * dilation) / down, where that is whole.
// For a transposed problem that takes the taps in reverse.
struct Axis {
  int taps, inputs, outputs, input_stride, output_stride, residual_stride;
  int up, padding, dilation;
  Divisor down;
  int lift;  // a multiple of `down` keeps numerators positive: this many
  Divisor tap_step;
  int pixel_step;  // from one tap that meets a pixel to the next

  static Axis of(const Problem& p, int64_t Dims::* dim, int64_t Triple::* axis) {
    const int stride = p.stride.*axis, dilation = p.dilation.*axis, taps = p.weight.size.*dim;
    const bool transposed = p.form == Form::kTransposed;
    const int padding = transposed ? (taps - 1) * dilation - p.padding.*axis : p.padding.*axis;
    const int down = transposed ? stride : 1, common = std::gcd(down, dilation);
    return {taps,
            static_cast<int>(p.input.size.*dim),
            static_cast<int>(p.output.size.*dim),
            static_cast<int>(p.input.stride.*dim),
            static_cast<int>(p.output.stride.*dim),
            static_cast<int>(p.extras.residual.stride.*dim),
            transposed ? 1 : stride,
            padding,
            dilation,
            down,
            ceil_div(std::max(padding, 0), down),
            down / common,
            dilation / common};
  }

  VK_PORTABLE Reach reach(int output) const {
    if (down.value == 1) return {0, output * up - padding};
    VK_ROLLED
    for (int tap = 0; tap < tap_step.value; ++tap) {
      int pixel = output - padding + tap * dilation + lift * down.value;
      if (down.take(pixel) == 0) return {tap, pixel - lift};
    }
    return {taps, 0};
  }

  VK_PORTABLE bool has_input(int pixel) const { return static_cast<unsigned>(pixel) < static_cast<unsigned>(inputs); }
};

// The first of a thread's eight output pixels.
struct Run {
  int n, z, across, along;
};

struct Geometry {
  Axis depth, across, along;
  Divisor output_step, input_step, segment_tap_step;  // along a run
  int hop;                                            // of the taps that meet pixels, every hop-th is in one segment
  Divisor across_count, set_count, depth_count;       // runs come in sets of `output_step` that interleave
  int64_t runs, input_image_stride, output_image_stride;
  int channels, group_inputs, input_channel_stride, output_channel_stride;
  Filters filters;

  Geometry(const DepthwisePlan& plan, const Problem& p)
      : depth(Axis::of(p, &Dims::z, &Triple::z)),
        across(Axis::of(p, &Dims::y, &Triple::y)),
        along(Axis::of(p, &Dims::x, &Triple::x)),
        input_image_stride(p.input.stride.n),
        output_image_stride(p.output.stride.n),
        channels(p.output.size.c),
        group_inputs(p.weight.size.c),
        input_channel_stride(p.input.stride.c),
        output_channel_stride(p.output.stride.c) {
    if (plan.along_y) std::swap(across, along);
    hop = plan.spread * along.up / std::gcd(along.up, along.dilation);
    input_step = hop * along.pixel_step, segment_tap_step = hop * along.tap_step.value;
    output_step = input_step.value / along.up * along.down.value;
    across_count = across.outputs, depth_count = depth.outputs;
    set_count = ceil_div(along.outputs, output_step.value * kTilePixels);
    runs = p.output.size.n * depth.outputs * across.outputs * set_count.value * output_step.value;
    filters = filters_of(plan, p);
  }

  // Neighbouring runs lie side by side, so that they share their inputs in L1.
  VK_PORTABLE Run locate(int index) const {
    const int side = across_count.take(index), within = output_step.take(index), set = set_count.take(index);
    const int z = depth_count.take(index);
    return {index, z, side, set * output_step.value * kTilePixels + within};
  }

  // How many of a run's pixels exist.
  VK_PORTABLE int length(const Run& run) const {
    return run.along < along.outputs ? lesser(output_step.ceiling(along.outputs - run.along), kTilePixels) : 0;
  }

  // A bit for each of `count` inputs from `first` on that is not padding.
  VK_PORTABLE uint32_t real_inputs(int first, int count) const {
    if (first >= along.inputs) return 0;
    return bit_range(first < 0 ? input_step.ceiling(-first) : 0,
                     lesser(input_step.ceiling(along.inputs - first), count));
  }

  // The input channel that output channel c + i reads first. A thread of width 4 reads a whole quad for all four.
  template <int kWidth>
  VK_PORTABLE int input_channel(int c, int i) const {
    if (kWidth == kQuad) return filters.group_channels.quotient(c) * group_inputs + i;
    return filters.group_channels.quotient(lesser(c + i, channels - 1)) * group_inputs;
  }

 private:
  Filters filters_of(const DepthwisePlan& plan, const Problem& p) const {
    const Dims &size = p.weight.size, &stride = p.weight.stride;
    const bool reversed = p.form == Form::kTransposed;
    const int sign = reversed ? -1 : 1, y = sign * stride.y, x = sign * stride.x;
    return {along.taps,
            across.taps,
            depth.taps,
            size.c * size.z * size.y * size.x,
            channels / p.groups,
            plan.along_y ? y : x,
            plan.along_y ? x : y,
            static_cast<int>(sign * stride.z),
            static_cast<int>(stride.c),
            static_cast<int>(stride.n),
            static_cast<int>(p.group_stride),
            reversed ? static_cast<int>(p.weight.offset(0, 0, size.z - 1, size.y - 1, size.x - 1)) : 0};
  }
};

// Four channels of a line of pixels, of which kCount are loaded at once.
template <typename T, bool kVectors, int kCount>
struct Line {
  std::conditional_t<kVectors, Packed<T>, Scattered<T>> pixels[kCount];

  // `channels` are offsets from `first`. Vectors need only the first of them.
  VK_PORTABLE Line(const T* first, const int (&channels)[kQuad], int step, uint32_t valid) {
    const T* starts[kQuad];
    VK_EACH(c, kQuad) starts[c] = stepped(first, 1, channels[c]);
    VK_EACH(i, kCount) {
      if constexpr (kVectors) {
        pixels[i] = Packed<T>::load(starts[0], i, step, valid & 1u << i);
      } else {
        pixels[i] = Scattered<T>::load(starts, i, step, valid & 1u << i);
      }
    }
  }
};

// Calls `action.template operator()<T, kVectors, kWidth, kTaps>()` for the plan's instance.
template <typename Action>
void with_instance(const DepthwisePlan& plan, Dtype dtype, Action action) {
  constexpr int kShort = 3, kMedium = 5, kLong = 7;
  with_float_dtype(dtype, [&]<typename T>() {
    const auto with_access = [&]<bool kVectors>() {
      if (plan.width == kQuad) return action.template operator()<T, kVectors, kQuad, kShort>();
      if (plan.segment_taps == kShort) return action.template operator()<T, kVectors, 1, kShort>();
      if (plan.segment_taps == kMedium) return action.template operator()<T, kVectors, 1, kMedium>();
      action.template operator()<T, kVectors, 1, kLong>();
    };
    plan.vectors ? with_access.template operator()<true>() : with_access.template operator()<false>();
  });
}

}  // namespace vk::simt
