// The epilogue as a pass of its own, for any layout and dtype.
#include "common/grid.h"
#include "common/elements.h"
#include "simt/plans.h"
#include "simt/windows.h"

namespace vk::simt {
namespace {

// An item is four channels of a slice of the pixels.
template <typename T>
struct Finish {
  static constexpr int kWidth = kQuad;
  static constexpr int64_t kSlicePixels = 2048;
  using Real = RealOf<T>;

  Windows<T> windows;
  Layout layout;
  const void* input;
  bool float_input, channel_sums;
  void* sums;

  VK_PORTABLE int64_t slice_pixels() const { return channel_sums ? windows.pixels() : kSlicePixels; }
  VK_PORTABLE int64_t items() const {
    return windows.count.c * (channel_sums ? 1 : ceil_div(windows.pixels(), kSlicePixels));
  }

  VK_PORTABLE Quad<Real> load(const Place& pixel) const {
    Quad<Real> values{};
    VK_UNROLL
    for (int i = 0; i < kQuad; ++i) {
      if (windows.has_channel(pixel.c + i)) values.at[i] = Epilogue<T>::load(input, pixel.in(layout, i), float_input);
    }
    return values;
  }

  VK_PORTABLE void add(double (&totals)[kWidth], int64_t item, int lane, int lanes) const {
    const int64_t first = item / windows.count.c * slice_pixels();
    const int64_t end = lesser(first + slice_pixels(), windows.pixels());
    for (int64_t index = first + lane; index < end; index += lanes) {
      const Place window = windows.locate(item % windows.count.c, index);
      const Quad<Real> result = windows.finish(window, [&](const Place& pixel) { return load(pixel); });
      for (int i = 0; i < kQuad; ++i) totals[i] += result.at[i];
    }
  }

  VK_PORTABLE void store(const double (&totals)[kWidth], int64_t item) const {
    VK_UNROLL
    for (int i = 0; i < kQuad; ++i) {
      const int64_t c = item * kQuad + i;
      if (!channel_sums || !windows.has_channel(c)) continue;
      Epilogue<T>::store(sums, c, windows.epilogue.float_channels, static_cast<Real>(totals[i]));
    }
  }
};

}  // namespace

void run_direct_pointwise(const DirectPointwisePlan& plan, const Problem& problem, const Call& call) {
  with_dtype(problem.dtype, [&]<typename T>() {
    Finish<T> body{Windows<T>::of(problem, call, problem.input.size),
                   problem.input,
                   call.input,
                   plan.float_input,
                   plan.channel_sums,
                   call.bias};
    if (plan.channel_sums) body.windows.epilogue.biases = nullptr;
    run_reduction(body, body.slice_pixels(), call);
  });
}

}  // namespace vk::simt
