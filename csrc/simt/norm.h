// What the launches of GroupNorm share. Their definition is
//
//   activation(alpha * scale * norm(input + beta * shift) + bias + residual)
//
// The shift has a value for each image and channel, the layout of the problem's weight, and the slopes' address.
// The statistics are written in the place of the kept tensor, and read in that of the mask.
#pragma once

#include "simt/rows.h"

namespace vk::simt {

// Of one image and group.
struct Statistics {
  double mean, inverse_deviation;
};

// Of one pixel of a norm over channels. With n = (input - mean) * inverse, and g the gradient before the activation,
// the input's gradient is inverse * (scale * g - constant - slope * n).
template <typename Real>
struct alignas(kVectorBytes) PixelTerms {
  Real mean, inverse, constant, slope;
};

template <typename T, int kWidth>
struct NormInput : RowWalk<T, kWidth> {
  using typename RowWalk<T, kWidth>::Real;

  // The value before the residual is (input - mean) * scale + bias.
  struct Channel {
    Real mean, scale, bias;
  };

  Rows<T, kWidth> input;
  Epilogue<T> epilogue;
  const void* shifts;
  Layout shift_layout;
  NormPlan plan;
  int groups, group_channels;

  NormInput(const NormPlan& norm_plan, const Problem& problem, const Call& call)
      : RowWalk<T, kWidth>(norm_plan.grid, problem.input.size),
        input(call.input, problem.input),
        epilogue(Epilogue<T>::of(problem, call)),
        shifts(call.extras.slopes),
        shift_layout(problem.weight),
        plan(norm_plan),
        groups(problem.groups),
        group_channels(problem.input.size.c / problem.groups) {}

  VK_PORTABLE int64_t group_of(int64_t image, int channel) const { return image * groups + channel / group_channels; }

  VK_PORTABLE double shift(int64_t image, int64_t channel) const {
    return shifts ? epilogue.beta * epilogue.load(shifts, shift_layout.offset(image, channel, 0, 0), plan.float_shift)
                  : 0;
  }

  VK_PORTABLE Real gain(int64_t image, int64_t channel) const {
    const int64_t at = image * plan.scale_image_stride + channel * epilogue.scale_stride;
    return epilogue.alpha * (epilogue.scales ? epilogue.load(epilogue.scales, at, epilogue.float_channels) : 1);
  }

  // `statistics` may be null. An absent bias is -0, which changes no sign.
  VK_PORTABLE Channel channel_of(const Statistics* statistics, int64_t image, int64_t channel) const {
    const Statistics group = statistics ? statistics[group_of(image, channel)] : Statistics{0, 1};
    const int64_t at = image * plan.bias_image_stride + channel * epilogue.bias_stride;
    return {Real(group.mean - shift(image, channel)), Real(group.inverse_deviation) * gain(image, channel),
            epilogue.biases ? epilogue.load(epilogue.biases, at, epilogue.float_channels) : -0.f};
  }
};

}  // namespace vk::simt
