// Each thread computes four channels of one output pixel, or of one weight, straight from the definition.
// Without weights it takes its sums from the input, and so is the pointwise pass for any layout and dtype.
#include "common/elements.h"
#include "common/grid.h"
#include "simt/plans.h"
#include "simt/windows.h"

namespace vk::simt {
namespace {

constexpr int kRun = 32;  // products summed in working precision before they join a double total

// Where four adjacent output channels find their group's input and their weights. A channel beyond the last
// repeats the last, so that inner loops need no test.
struct Channels {
  Quad<int64_t> input, weight, output;
  bool share_input;

  VK_PORTABLE Channels(const Problem& p, int64_t first) {
    const int64_t per_group = p.output.size.c / p.groups;
    int64_t group = first / per_group, within = first % per_group, c = first;
    for (int i = 0; i < kQuad; ++i) {
      input.at[i] = group * p.weight.size.c * p.input.stride.c;
      weight.at[i] = group * p.group_stride + within * p.weight.stride.n;
      output.at[i] = c * p.output.stride.c;
      if (c + 1 == p.output.size.c) continue;
      ++c;
      if (++within == per_group) within = 0, ++group;
    }
    share_input = input.at[0] == input.at[kQuad - 1];
  }
};

// Four sums whose error does not grow with their length, at the cost of one double add every kRun products.
template <typename T>
struct Sums {
  using Real = RealOf<T>;

  double total[kQuad] = {};
  Real run[kQuad] = {};
  int length = 0;

  // Adds `count` products to each sum. Those of sum i start at inputs[channels.input.at[i]] and others[offsets.at[i]].
  VK_PORTABLE void add(const Channels& channels, const T* inputs, int64_t input_step, const Quad<int64_t>& offsets,
                       const T* others, int64_t other_step, int64_t count) {
    while (count > 0) {
      const int steps = lesser<int64_t>(count, kRun - length);
      for (int step = 0; step < steps; ++step, inputs += input_step, others += other_step) {
        const Real first = static_cast<Real>(inputs[channels.input.at[0]]);
        for (int i = 0; i < kQuad; ++i) {
          const Real input = channels.share_input ? first : static_cast<Real>(inputs[channels.input.at[i]]);
          run[i] += input * static_cast<Real>(others[offsets.at[i]]);
        }
      }
      count -= steps, length += steps;
      if (length == kRun) settle();
    }
  }

  VK_PORTABLE void settle() {
    for (int i = 0; i < kQuad; ++i) total[i] += run[i], run[i] = 0;
    length = 0;
  }
};

// The taps along one axis that join an output pixel to the input, in equal steps.
struct Taps {
  int64_t tap, end, tap_step, pixel, pixel_step, limit;

  VK_PORTABLE Taps(const Problem& p, int64_t Triple::* axis, int64_t taps, int64_t inputs, int64_t output)
      : tap(0), end(taps), tap_step(1), pixel_step(p.dilation.*axis), limit(inputs) {
    const int64_t stride = p.stride.*axis, padding = p.padding.*axis, dilation = p.dilation.*axis;
    if (p.form == Form::kForward) {
      pixel = output * stride - padding;
    } else if (stride == 1) {
      pixel = output + padding, pixel_step = -dilation;
    } else {
      while (tap < end && (output + padding - tap * dilation) % stride != 0) ++tap;
      while (tap_step < end && tap_step * dilation % stride != 0) ++tap_step;
      pixel = (output + padding - tap * dilation) / stride, pixel_step = -(tap_step * dilation / stride);
    }
  }

  template <typename Action>
  VK_PORTABLE void each(const Action& action, int64_t first = 0) const {
    for (int64_t t = tap, at = pixel; t < end; t += tap_step, at += pixel_step) {
      if (at >= first && at < limit) action(t, at);
    }
  }
};

template <typename T>
struct Convolution {
  static constexpr int kMaxThreads = 128;
  using Real = RealOf<T>;

  Problem p;
  Windows<T> windows;
  const T *input, *weight;
  bool pointwise = false, float_input = false;
  const T* earlier = nullptr;  // the frames before the input, of a layer that has one group
  const void* guard = nullptr;

  VK_PORTABLE int64_t items() const { return windows.pixels() * windows.count.c; }

  VK_PORTABLE Quad<Real> load(const Place& pixel) const {
    Quad<Real> sums{};
    VK_EACH(i, kQuad) {
      if (windows.has_channel(pixel.c + i)) sums.at[i] = Epilogue<T>::load(input, pixel.in(p.input, i), float_input);
    }
    return sums;
  }

  VK_PORTABLE Quad<Real> convolve(const Channels& channels, const Place& pixel) const {
    const Taps slices(p, &Triple::z, p.weight.size.z, p.input.size.z, pixel.z);
    const Taps rows(p, &Triple::y, p.weight.size.y, p.input.size.y, pixel.y);
    const Taps columns(p, &Triple::x, p.weight.size.x, p.input.size.x, pixel.x);
    Sums<T> sums;
    const int64_t earlier_frames = p.extras.second.size.z;
    const auto add_slice = [&](int64_t tap_z, int64_t z) {
      const Layout& layout = z < 0 ? p.extras.second : p.input;
      const T* slice = (z < 0 ? earlier : input) + layout.offset(pixel.n, 0, z < 0 ? z + earlier_frames : z, 0, 0);
      rows.each([&](int64_t tap_y, int64_t y) {
        columns.each([&](int64_t tap_x, int64_t x) {
          sums.add(channels, slice + layout.offset(0, 0, y, x), layout.stride.c, channels.weight,
                   weight + p.weight.offset(0, 0, tap_z, tap_y, tap_x), p.weight.stride.c, p.weight.size.c);
        });
      });
    };
    slices.each(add_slice, -earlier_frames);
    sums.settle();
    Quad<Real> result;
    for (int i = 0; i < kQuad; ++i) result.at[i] = static_cast<Real>(sums.total[i]);
    return result;
  }

  // Neighbouring threads take neighbouring pixels and the same channels, so a warp shares its weights.
  VK_PORTABLE void operator()(int64_t index) const {
    if (guard && !is_raised(guard)) return;
    const Place window = windows.locate(index / windows.pixels(), index % windows.pixels());
    const Channels channels(p, window.c);
    windows.run(window, [&](const Place& pixel) { return pointwise ? load(pixel) : convolve(channels, pixel); });
  }
};

// An item is one tap of one input channel, for four output channels.
template <typename T>
struct WeightGradient {
  static constexpr int kWidth = kQuad;

  Problem p;
  const T *input, *gradient;
  void* weight;

  VK_PORTABLE int64_t items() const {
    const Dims& size = p.weight.size;
    return ceil_div<int64_t>(p.output.size.c, kQuad) * size.c * size.z * size.y * size.x;
  }

  // `n` is the first output channel.
  VK_PORTABLE Dims locate(int64_t item) const {
    const Dims& size = p.weight.size;
    const int64_t row = item / size.x, slice = row / size.y, filter = slice / size.z;
    return {filter / size.c * kQuad, filter % size.c, slice % size.z, row % size.y, item % size.x};
  }

  // The lanes stand side by side along a row, and those that are left over take the next rows.
  VK_PORTABLE void add(double (&totals)[kWidth], int64_t item, int lane, int lanes) const {
    const Dims tap = locate(item), &size = p.output.size;
    const Channels channels(p, tap.n);
    int across = 1;
    while (across < lanes && across < size.x) across *= 2;
    const int64_t shift = tap.x * p.dilation.x - p.padding.x;
    const int64_t first = (shift < 0 ? ceil_div(-shift, p.stride.x) : 0) + lane % across;
    const int64_t end = shift < p.input.size.x ? lesser(size.x, ceil_div(p.input.size.x - shift, p.stride.x)) : 0;
    if (first >= end) return;
    const int64_t count = ceil_div<int64_t>(end - first, across);
    Sums<T> sums;
    for (int64_t row = lane / across; row < size.n * size.z * size.y; row += lanes / across) {
      const int64_t y = row % size.y, z = row / size.y % size.z, n = row / size.y / size.z;
      const int64_t in_z = z * p.stride.z - p.padding.z + tap.z * p.dilation.z;
      const int64_t in_y = y * p.stride.y - p.padding.y + tap.y * p.dilation.y;
      if (in_z < 0 || in_z >= p.input.size.z || in_y < 0 || in_y >= p.input.size.y) continue;
      sums.add(channels, input + p.input.offset(n, tap.c, in_z, in_y, first * p.stride.x + shift),
               p.input.stride.x * p.stride.x * across, channels.output, gradient + p.output.offset(n, 0, z, y, first),
               p.output.stride.x * across, count);
    }
    sums.settle();
    for (int i = 0; i < kQuad; ++i) totals[i] = sums.total[i];
  }

  VK_PORTABLE void store(const double (&totals)[kWidth], int64_t item) const {
    const Dims tap = locate(item);
    const Channels channels(p, tap.n);
    const int64_t first = p.weight.offset(0, tap.c, tap.z, tap.y, tap.x);
    for (int i = 0; i < kQuad; ++i) {
      if (tap.n + i < p.output.size.c)
        Epilogue<T>::store(weight, first + channels.weight.at[i], p.extras.wide, totals[i]);
    }
  }
};

// An item is one channel of a tensor.
template <typename T>
struct ChannelSums {
  static constexpr int kWidth = 1;

  Layout layout;
  const void* tensor;
  void* sums;
  bool float_tensor, float_sums;

  VK_PORTABLE int64_t items() const { return layout.size.c; }
  VK_PORTABLE int64_t pixels() const { return layout.size.n * layout.size.z * layout.size.y * layout.size.x; }

  VK_PORTABLE void add(double (&total)[1], int64_t c, int lane, int lanes) const {
    const Dims& size = layout.size;
    for (int64_t pixel = lane; pixel < pixels(); pixel += lanes) {
      const int64_t row = pixel / size.x, slice = row / size.y;
      total[0] += Epilogue<T>::load(
          tensor, layout.offset(slice / size.z, c, slice % size.z, row % size.y, pixel % size.x), float_tensor);
    }
  }

  VK_PORTABLE void store(const double (&total)[1], int64_t c) const {
    Epilogue<T>::store(sums, c, float_sums, total[0]);
  }
};

// The output's size before pooling drops a row or a column. A transposed layer's geometry does not tell it.
Dims before_pooling(const Problem& p) {
  if (p.extras.has_residual) return p.extras.residual.size;
  Dims size = p.output.size;
  size.y *= p.pool, size.x *= p.pool;
  if (p.form == Form::kTransposed) return size;
  const auto fits = [](int64_t input, int64_t taps, int64_t stride, int64_t padding, int64_t dilation) {
    return (input + 2 * padding - dilation * (taps - 1) - 1) / stride + 1;
  };
  size.y = std::max(size.y, fits(p.input.size.y, p.weight.size.y, p.stride.y, p.padding.y, p.dilation.y));
  size.x = std::max(size.x, fits(p.input.size.x, p.weight.size.x, p.stride.x, p.padding.x, p.dilation.x));
  return size;
}

}  // namespace

void run_direct(const Problem& problem, const Call& call) {
  with_dtype(problem.dtype, [&]<typename T>() {
    const T* input = static_cast<const T*>(call.input);
    T* weight = static_cast<T*>(call.weight);
    if (problem.form == Form::kWeightGradient) {
      const Dims& size = problem.output.size;
      const WeightGradient<T> body{problem, input, static_cast<const T*>(call.output), weight};
      return run_reduction(body, size.n * size.z * size.y * size.x, call);
    }
    Convolution<T> body{problem, Windows<T>::of(problem, call, before_pooling(problem)), input, weight};
    body.earlier = static_cast<const T*>(call.extras.second);
    if (problem.extras.guarded) body.guard = call.extras.control;
    run_grid(body, {0, body.kMaxThreads}, call);
  });
}

void run_direct_pointwise(const DirectPointwisePlan& plan, const Problem& problem, const Call& call) {
  with_dtype(problem.dtype, [&]<typename T>() {
    Convolution<T> body{problem,
                        Windows<T>::of(problem, call, problem.input.size),
                        static_cast<const T*>(call.input),
                        nullptr,
                        true,
                        plan.float_input};
    ChannelSums<T> sums{problem.input, call.input, call.bias, plan.float_input, problem.extras.float_channels};
    if (plan.channel_sums) body.windows.epilogue.biases = nullptr;
    if (call.output) {
      run_grid(body, {0, body.kMaxThreads}, call);
      sums.layout = problem.output, sums.tensor = call.output, sums.float_tensor = problem.extras.wide;
    }
    if (plan.channel_sums) run_reduction(sums, sums.pixels(), call);
  });
}

}  // namespace vk::simt
