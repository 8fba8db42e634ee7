// Each thread computes a few channels of one output pixel straight from the definition.
#include <type_traits>

#include "direct/direct.h"
#include "grid.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
using Float16 = __half;
using Bfloat16 = __nv_bfloat16;
#else
#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>
using Float16 = c10::Half;
using Bfloat16 = c10::BFloat16;
#endif

namespace vk {
namespace {

constexpr int kChannels = 4;  // output channels that share each input load
constexpr int kRun = 32;      // products summed in working precision before they join a double total

// Sums whose error does not grow with their length, at the cost of one double add every kRun products.
template <typename Real>
struct Sums {
  double total[kChannels] = {};
  Real run[kChannels] = {};
  int length = 0;

  VK_PORTABLE void settle() {
    for (int i = 0; i < kChannels; ++i) {
      total[i] += run[i];
      run[i] = 0;
    }
    length = 0;
  }
};

template <typename T>
struct Direct {
  static constexpr int kMaxThreads = 128;
  using Real = std::conditional_t<std::is_same_v<T, double>, double, float>;

  // Up to kChannels output channels of one pixel, all in one group.
  struct Item {
    int64_t n, y, x, group, channel;
    int channels;
  };

  Problem p;
  const T *input, *weight, *bias;
  T* output;

  VK_PORTABLE int64_t group_channels() const { return p.output.size.c / p.groups; }
  VK_PORTABLE int64_t group_tiles() const { return ceil_div<int64_t>(group_channels(), kChannels); }
  VK_PORTABLE int64_t pixels() const { return p.output.size.n * p.output.size.y * p.output.size.x; }
  VK_PORTABLE int64_t items() const { return pixels() * p.groups * group_tiles(); }

  // Neighbouring threads take neighbouring pixels and the same channels, so a warp shares its weights.
  VK_PORTABLE Item locate(int64_t index) const {
    const int64_t tile = index / pixels(), pixel = index % pixels(), row = pixel / p.output.size.x;
    const int64_t group = tile / group_tiles(), first = tile % group_tiles() * kChannels;
    return {row / p.output.size.y,
            row % p.output.size.y,
            pixel % p.output.size.x,
            group,
            group * group_channels() + first,
            static_cast<int>(lesser<int64_t>(kChannels, group_channels() - first))};
  }

  VK_PORTABLE void add_tap(Sums<Real>& sums, const T* pixel, const T* tap, int channels) const {
    for (int64_t c = 0; c < p.weight.size.c; ++c, pixel += p.input.stride.c, tap += p.weight.stride.c) {
      const Real value = static_cast<Real>(*pixel);
      for (int i = 0; i < kChannels; ++i) {
        if (i < channels) sums.run[i] += value * static_cast<Real>(tap[i * p.weight.stride.n]);
      }
      if (++sums.length == kRun) sums.settle();
    }
  }

  VK_PORTABLE Sums<Real> convolve(const Item& item, int64_t y, int64_t x) const {
    Sums<Real> sums;
    for (int64_t tap_y = 0; tap_y < p.weight.size.y; ++tap_y) {
      const int64_t in_y = y * p.stride.y - p.padding.y + tap_y * p.dilation.y;
      if (in_y < 0 || in_y >= p.input.size.y) continue;
      for (int64_t tap_x = 0; tap_x < p.weight.size.x; ++tap_x) {
        const int64_t in_x = x * p.stride.x - p.padding.x + tap_x * p.dilation.x;
        if (in_x < 0 || in_x >= p.input.size.x) continue;
        add_tap(sums, input + p.input.offset(item.n, item.group * p.weight.size.c, in_y, in_x),
                weight + p.weight.offset(item.channel, 0, tap_y, tap_x), item.channels);
      }
    }
    sums.settle();
    return sums;
  }

  VK_PORTABLE void operator()(int64_t index) const {
    const Item item = locate(index);
    double best[kChannels] = {};
    for (int corner = 0; corner < p.pool * p.pool; ++corner) {
      const Sums<Real> sums = convolve(item, item.y * p.pool + corner / p.pool, item.x * p.pool + corner % p.pool);
      for (int i = 0; i < kChannels; ++i) {
        best[i] = corner == 0 ? sums.total[i] : max_keeping_nan(best[i], sums.total[i]);
      }
    }
    for (int i = 0; i < kChannels; ++i) {
      if (i >= item.channels) continue;
      double value = best[i];
      if (bias != nullptr) value += static_cast<Real>(bias[(item.channel + i) * p.bias_stride]);
      if (p.relu()) value = max_keeping_nan(value, 0.0);
      output[p.output.offset(item.n, item.channel + i, item.y, item.x)] = static_cast<T>(static_cast<Real>(value));
    }
  }
};

template <typename T>
void run_as(const Problem& problem, const Call& call) {
  const Direct<T> body{problem, static_cast<const T*>(call.input), static_cast<const T*>(call.weight),
                       static_cast<const T*>(call.bias), static_cast<T*>(call.output)};
  run_grid(body, {0, Direct<T>::kMaxThreads}, call);
}

}  // namespace

void run_direct(const Problem& problem, const Call& call) {
  switch (problem.dtype) {
    case Dtype::kFloat16:
      return run_as<Float16>(problem, call);
    case Dtype::kBfloat16:
      return run_as<Bfloat16>(problem, call);
    case Dtype::kFloat32:
      return run_as<float>(problem, call);
    case Dtype::kFloat64:
      return run_as<double>(problem, call);
  }
}

}  // namespace vk
