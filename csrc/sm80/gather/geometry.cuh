// Where the elements of a convolution's matrices lie, without the matrices ever being built.
//
// A pixel and a term (a tap and a channel) each have a site. Their element lies at the sum of the two offsets, and it
// exists if the sum of the two `bounds` words has every guard bit set. So an element costs two additions and one
// test, whatever the rank, stride and dilation.
//
// A transposed convolution is cut into phases: the fine pixels that are equal modulo the stride. Each phase is a
// plain convolution of stride 1 with some of the taps. The other forms have one phase.
#pragma once

#include <algorithm>
#include <numeric>

#include "common/divisor.h"

namespace vk::gather {

constexpr int kAxes = 3;  // z, y, x
constexpr int kThreads = 256;

inline int64_t along(const Triple& triple, int axis) { return axis == 0 ? triple.z : axis == 1 ? triple.y : triple.x; }
inline int64_t along(const Dims& dims, int axis) { return along(Triple{dims.z, dims.y, dims.x}, axis); }

inline int floor_div(int value, int divisor) { return value / divisor - (value % divisor < 0); }

// A tensor's strides. Offsets wrap around 32 bits, and the planner sees to it that those of real elements fit.
struct Steps {
  uint32_t n, c, group, axis[kAxes];

  static Steps of(const Dims& stride, int64_t group) {
    const auto [n, c, z, y, x] = stride;
    return {uint32_t(n), uint32_t(c), uint32_t(group), {uint32_t(z), uint32_t(y), uint32_t(x)}};
  }

  static Steps of_activations(const Layout& layout, int64_t groups) {
    return of(layout.stride, layout.size.c / groups * layout.stride.c);
  }
};

// An image and a pixel of it, or a channel and a tap.
struct Point {
  int lead, at[kAxes];

  __device__ __forceinline__ uint32_t offset(uint32_t lead_step, const Steps& steps) const {
    return lead * lead_step + at[0] * steps.axis[0] + at[1] * steps.axis[1] + at[2] * steps.axis[2];
  }
};

// Numbers the points of boxes row by row, one box after another.
struct Box {
  Divisor sides[kAxes];
  int volume;

  template <typename Size>
  static Box of(const Size& size) {
    return {{Divisor(size.z), Divisor(size.y), Divisor(size.x)}, int(size.z * size.y * size.x)};
  }

  __device__ __forceinline__ Point point(int index) const {
    Point point;
#pragma unroll
    for (int i = kAxes - 1; i >= 0; --i) point.at[i] = sides[i].take(index);
    point.lead = index;
    return point;
  }
};

struct alignas(8) Site {
  uint32_t offset, bounds;
};

// Both sites add this if they are real, which carries into the top bit. One that is not real is all zeros.
constexpr uint32_t kReal = 1u << 30, kBothReal = 1u << 31;

__device__ __forceinline__ Site plain_site(uint32_t offset, bool real) { return {offset, real ? kReal : 0}; }

// Along one axis, tap j of pixel q reads the input at origin + q * pixel_step + j * tap_step.
struct Phase {
  Divisor taps;  // at least 1, even where `count` is 0
  int count, origin, first_tap, first_pixel;
};

struct Axis {
  Divisor phases, pixels, tap_step;
  Divisor most_taps, fewer_taps;  // of a phase
  int taps, padding, dilation, input_size, output_size;
  int pixel_step, tap_skip;  // the skip is between a phase's taps in the filter; a transposed one is walked backwards

  // A bounds word has two fields for this axis. With j the tap and [low, high) the taps that land inside the input,
  // they hold range + j - low and range + high - 1 - j. Each has the bit `range` set exactly if j is on its side.
  uint32_t range, low_unit, high_unit;

  __device__ __forceinline__ uint32_t tap_bounds(int tap) const { return tap * (low_unit - high_unit); }

  __device__ __forceinline__ uint32_t pixel_bounds(int corner) const {
    return (range - taps_before(0, corner)) * low_unit + (range + taps_before(input_size, corner) - 1) * high_unit;
  }

  __device__ __forceinline__ Phase phase(int index) const {
    if (tap_skip > 0) return {most_taps, taps, -padding, 0, 0};
    for (int tap = taps - 1; tap >= 0 && tap >= taps + tap_skip; --tap) {
      const int reach = index + padding - tap * dilation, distance = reach < 0 ? -reach : reach;
      if (phases.remainder(distance) != 0) continue;
      const bool most = tap + tap_skip * (most_taps.value - 1) >= 0;
      const int origin = reach < 0 ? -phases.quotient(distance) : phases.quotient(distance);
      return {most ? most_taps : fewer_taps, most_taps.value - !most, origin, tap, index};
    }
    return {most_taps, 0, 0, 0, index};
  }

 private:
  __device__ __forceinline__ uint32_t taps_before(int edge, int corner) const {
    return edge <= corner ? 0 : lesser<uint32_t>(tap_step.quotient(edge - corner + tap_step.value - 1), range);
  }
};

struct Geometry {
  Axis axes[kAxes];
  Divisor channels;  // between one tap and the next in the order of terms
  int real_channels, pixels, phases;
  uint32_t guards;

  static Geometry of(const Problem& problem, const Triple& strides, int padded_channels) {
    Geometry g = {{}, Divisor(padded_channels), int(problem.weight.size.c), int(problem.input.size.n), 1, kBothReal};
    uint32_t unit = 1;
    for (int i = 0; i < kAxes; ++i) {
      Axis& axis = g.axes[i] = axis_of(problem, along(strides, i), i);
      axis.range = std::bit_ceil<uint32_t>(axis.most_taps.value);
      axis.low_unit = unit, axis.high_unit = 2 * axis.range * unit;
      unit = 2 * axis.range * axis.high_unit;
      g.guards |= axis.range * (axis.low_unit + axis.high_unit);
      g.pixels *= axis.pixels.value, g.phases *= axis.phases.value;
    }
    return g;
  }

  int most_terms() const {
    return channels.value * axes[0].most_taps.value * axes[1].most_taps.value * axes[2].most_taps.value;
  }

  // One axis of the phase that has this index.
  __device__ __forceinline__ Phase phase(int index, int axis) const {
    for (int i = kAxes - 1; i > axis; --i) index = axes[i].phases.quotient(index);
    return axes[axis].phase(axes[axis].phases.remainder(index));
  }

  __device__ __forceinline__ int terms(const Phase* phase) const {
    return channels.value * phase[0].count * phase[1].count * phase[2].count;
  }

  __device__ __forceinline__ Point pixel(int index) const {
    Point pixel;
#pragma unroll
    for (int i = kAxes - 1; i >= 0; --i) pixel.at[i] = axes[i].pixels.take(index);
    pixel.lead = index;
    return pixel;
  }

  __device__ __forceinline__ Point term(int index, const Phase* phase) const {
    Point term;
    term.lead = channels.take(index);
#pragma unroll
    for (int i = kAxes - 1; i > 0; --i) term.at[i] = phase[i].taps.take(index);
    term.at[0] = index;
    return term;
  }

  __device__ __forceinline__ bool is_real(const Point& term, const Phase* phase) const {
    return term.lead < real_channels && term.at[0] < phase[0].count;
  }

  __device__ __forceinline__ Site pixel_site(Point pixel, bool real, const Phase* phase, const Steps& input) const {
    uint32_t bounds = kReal;
#pragma unroll
    for (int i = 0; i < kAxes; ++i) {
      pixel.at[i] = phase[i].origin + pixel.at[i] * axes[i].pixel_step;
      bounds += axes[i].pixel_bounds(pixel.at[i]);
    }
    return real ? Site{pixel.offset(input.n, input), bounds} : Site{};
  }

  __device__ __forceinline__ Site term_site(Point term, bool real, const Steps& input) const {
    uint32_t bounds = kReal;
#pragma unroll
    for (int i = 0; i < kAxes; ++i) {
      bounds += axes[i].tap_bounds(term.at[i]);
      term.at[i] *= axes[i].tap_step.value;
    }
    return real ? Site{term.offset(input.c, input), bounds} : Site{};
  }

 private:
  static Axis axis_of(const Problem& problem, int stride, int i) {
    const int taps = along(problem.weight.size, i), dilation = along(problem.dilation, i);
    const int output_size = along(problem.output.size, i);
    const bool phased = problem.form == Form::kTransposed;
    const int common = phased ? std::gcd(stride, dilation) : 1, phases = phased ? stride : 1;
    const int skip = phases / common, most = ceil_div(taps, skip);
    return {Divisor(phases),
            Divisor(ceil_div(output_size, phases)),
            Divisor(dilation / common),
            Divisor(most),
            Divisor(std::max(most - 1, 1)),
            taps,
            int(along(problem.padding, i)),
            dilation,
            int(along(problem.input.size, i)),
            output_size,
            phased ? 1 : stride,
            phased ? -skip : 1};
  }
};

// With a stride of 1, a forward convolution is a transposed one with a flipped filter, and the other way round.
inline void turn_into(Form form, Problem& problem, Call& call) {
  if (problem.form == form) return;
  const auto flip = [&](int64_t taps, int64_t dilation, int64_t& step, int64_t& padding) {
    call.weight = static_cast<char*>(call.weight) + (taps - 1) * step * element_bytes(problem.dtype);
    step = -step, padding = (taps - 1) * dilation - padding;
  };
  auto& [size, stride] = problem.weight;
  flip(size.z, problem.dilation.z, stride.z, problem.padding.z);
  flip(size.y, problem.dilation.y, stride.y, problem.padding.y);
  flip(size.x, problem.dilation.x, stride.x, problem.padding.x);
  problem.form = form;
}

}  // namespace vk::gather
