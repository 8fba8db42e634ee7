// Along each axis an output pixel reads a few evenly spaced input pixels, its taps. The arithmetic is PyTorch's.
#pragma once

#include "common/divisor.h"
#include "simt/rows.h"

namespace vk::simt {

template <typename Real>
struct Taps {
  int first, count;
  Real weight = 1, later_weight = 1;

  VK_PORTABLE Real weight_of(int tap) const { return tap ? later_weight : weight; }
};

template <typename Real>
struct Axis {
  Divisor outputs;
  int inputs, taps;
  Divisor stride;
  int padding, dilation;
  int64_t input_step, output_step;
  float scale;  // of nearest interpolation, which PyTorch computes in floats whatever the dtype
  Real linear_scale;

  Axis(const Problem& problem, Resampling method, int64_t Dims::* side, int64_t Triple::* axis)
      : outputs(problem.output.size.*side),
        inputs(problem.input.size.*side),
        taps(problem.weight.size.*side),
        stride(problem.stride.*axis),
        padding(problem.padding.*axis),
        dilation(problem.dilation.*axis),
        input_step(problem.input.stride.*side),
        output_step(problem.output.stride.*side),
        scale(float(inputs) / outputs.value),
        linear_scale(Real(inputs) / outputs.value) {
    if (method == Resampling::kLinearAligned)
      linear_scale = outputs.value > 1 ? Real(inputs - 1) / (outputs.value - 1) : 0;
  }

  // The one input pixel that is copied; outside the image for constant padding.
  VK_PORTABLE int source(Resampling method, int output) const {
    const int at = output - padding, last = inputs - 1;
    switch (method) {
      case Resampling::kReflect:
        return at < 0 ? -at : at > last ? 2 * last - at : at;
      case Resampling::kReplicate:
        return at < 0 ? 0 : lesser(at, last);
      case Resampling::kCircular:
        return at < 0 ? at + inputs : at > last ? at - inputs : at;
      case Resampling::kNearest:
        return lesser(int(output * scale), last);
      case Resampling::kNearestExact:
        return lesser(int((output + .5f) * scale), last);
      default:
        return at;
    }
  }

  VK_PORTABLE Taps<Real> between(Real position) const {
    const int first = lesser(int(position), inputs - 1);
    if (first == inputs - 1) return {first, 1};
    return {first, 2, 1 - (position - first), position - first};
  }

  VK_PORTABLE Taps<Real> window(Resampling method, int output) const {
    if (method == Resampling::kLinearAligned) return between(output * linear_scale);
    if (method == Resampling::kLinear)
      return between(std::fmax((output + Real(.5)) * linear_scale - Real(.5), Real(0)));
    int first = output * int(stride.value) - padding, end = first + (taps - 1) * dilation + 1;
    if (method >= Resampling::kAdaptiveMax) {
      first = outputs.quotient(output * inputs), end = outputs.ceiling((output + 1) * inputs);
    }
    const int padded = lesser(end, inputs + padding) - first;
    while (first < 0) first += dilation;
    const int length = lesser(end, inputs) - first, count = dilation == 1 ? length : ceil_div(length, dilation);
    const Real weight = Real(1) / (method == Resampling::kMean ? padded : count);
    return {first, count, weight, weight};
  }
};

// A thread takes one vector of channels of one pixel, of the problem's output or of its input.
template <typename T, int kWidth>
struct PixelWalk : Phases {
  using Real = RealOf<T>;
  using Values = Vector<T, kWidth>;
  using Winners = Vector<uint8_t, kWidth>;  // of a max-pool: each one's number among its window's taps

  struct Spot {
    int image, z, y, x, channel;
  };

  Resampling method;
  Axis<Real> z, y, x;
  Divisor vectors, columns, rows, image_blocks;
  int items;  // of an image
  int64_t images, channels, input_image_step, output_image_step;

  PixelWalk(Resampling how, const Problem& problem, const Dims& walked)
      : method(how),
        z(problem, how, &Dims::z, &Triple::z),
        y(problem, how, &Dims::y, &Triple::y),
        x(problem, how, &Dims::x, &Triple::x),
        vectors(walked.c / kWidth),
        columns(walked.x),
        rows(walked.y),
        image_blocks(ceil_div<int64_t>(walked.z * walked.y * walked.x * walked.c / kWidth, kGroupThreads)),
        items(walked.z * walked.y * walked.x * walked.c / kWidth),
        images(walked.n),
        channels(walked.c),
        input_image_step(problem.input.stride.n),
        output_image_step(problem.output.stride.n) {}

  Grid blocks() const { return {images * image_blocks.value, kGroupThreads}; }

  // Returns whether the thread has one.
  VK_PORTABLE bool locate(int block, int thread, Spot& at) const {
    int item = image_blocks.take(block) * kGroupThreads + thread;
    if (item >= items) return false;
    at.channel = vectors.take(item) * kWidth, at.x = columns.take(item), at.y = rows.take(item);
    at.z = item, at.image = block;
    return true;
  }

  VK_PORTABLE int64_t in_input(const Spot& at) const {
    return at.image * input_image_step + at.z * z.input_step + at.y * y.input_step + at.x * x.input_step + at.channel;
  }
  VK_PORTABLE int64_t in_output(const Spot& at) const {
    return at.image * output_image_step + at.z * z.output_step + at.y * y.output_step + at.x * x.output_step +
           at.channel;
  }
  // The winners are dense and channels-last.
  VK_PORTABLE int64_t in_winners(const Spot& at) const {
    return (((int64_t{at.image} * z.outputs.value + at.z) * y.outputs.value + at.y) * x.outputs.value + at.x) *
               channels +
           at.channel;
  }
  VK_PORTABLE int number_of_tap(int plane, int row, int column) const {
    return (plane * y.taps + row) * x.taps + column;
  }

  static VK_PORTABLE Values rounded(const Real (&reals)[kWidth]) {
    Values values;
    VK_EACH(c, kWidth) values.at[c] = T(reals[c]);
    return values;
  }
};

}  // namespace vk::simt
