#include "common/epilogue.h"
#include "common/split_sums.h"
#include "sm90/reduce_splits.h"

namespace vk::sm90 {
namespace {

struct ReduceArguments {
  Problem problem;
  const void *input, *gradient;
  void *weight, *bias;
  int weight_items;  // those of the bias follow
  Divisor quads;
  Raster taps;
  Divisor all_taps;
  bool overhangs, vectors, taps_innermost;
};

// A 3x3 tile that overhangs the image multiplies its zeros of the gradient with real input. Should that input not be
// finite, a NaN arises in a tap that never reads it. So a NaN is summed again if it could have come from there.
template <typename T>
struct Recount {
  const ReduceArguments& a;
  int output, channel;

  VK_PORTABLE float input(int n, int z, int y, int x) const {
    const Layout& layout = a.problem.input;
    const bool inside = uint32_t(z) < layout.size.z && uint32_t(y) < layout.size.y && uint32_t(x) < layout.size.x;
    return inside ? float(static_cast<const T*>(a.input)[layout.offset(n, channel, z, y, x)]) : 0;
  }

  VK_PORTABLE bool edge_is_finite() const {
    const Problem& p = a.problem;
    const int bottom = p.output.size.y - p.padding.y, right = p.output.size.x - p.padding.x, depth = p.input.size.z;
    for (int plane = 0; plane < p.input.size.n * depth; ++plane) {
      for (int y = 0; y < p.input.size.y; ++y) {
        VK_ROLLED
        for (int x = y < bottom ? right : 0; x < p.input.size.x; ++x) {
          if (!std::isfinite(input(plane / depth, plane % depth, y, x))) return false;
        }
      }
    }
    return true;
  }

  VK_PORTABLE float sum(Pixels tap) const {
    const Problem& p = a.problem;
    const int depth = p.output.size.z;
    double total = 0;
    for (int plane = 0; plane < p.output.size.n * depth; ++plane) {
      const int n = plane / depth, z = plane % depth, input_z = z * p.stride.z + tap.n * p.dilation.z - p.padding.z;
      for (int y = 0; y < p.output.size.y && total == total; ++y) {
        VK_ROLLED
        for (int x = 0; x < p.output.size.x; ++x) {
          const float gradient = static_cast<const T*>(a.gradient)[p.output.offset(n, output, z, y, x)];
          total += gradient * input(n, input_z, y + tap.y - p.padding.y, x + tap.x - p.padding.x);
        }
      }
    }
    return total;
  }
};

// An item is four input channels of one tap. Neighbouring items are neighbours in the weights, so that stores fill
// lines.
template <typename T, typename Stored>
struct WeightSink : ReduceArguments {
  static constexpr int kWidth = kQuad;

  VK_PORTABLE int place(int item) const {
    if (!taps_innermost || item >= weight_items) return item;
    const int tap = all_taps.take(item), quad = quads.take(item);
    return (item * all_taps.value + tap) * quads.value + quad;
  }

  VK_PORTABLE void store_bias(int quad, Vector<float, kQuad> sums) const {
    VK_EACH(i, kQuad) Epilogue<T>::store(bias, quad * kQuad + i, problem.extras.float_channels, sums.at[i]);
  }

  VK_PORTABLE void store(int item, Vector<float, kQuad> sums) const {
    if (item >= weight_items) return store_bias(item - weight_items, sums);
    item = place(item);
    const int channel = quads.take(item) * kQuad;
    const Pixels tap = taps.pixel(all_taps.take(item));
    Stored* to = static_cast<Stored*>(weight) + problem.weight.offset(item, channel, tap.n, tap.y, tap.x);
    auto& [a, b, c, d] = sums.at;
    if (vectors && !std::isnan(a + b + c + d)) {
      *reinterpret_cast<Vector<Stored, kQuad>*>(to) = {Stored(a), Stored(b), Stored(c), Stored(d)};
      return;
    }
    if (!std::isnan(a + b + c + d)) {
      VK_EACH(i, kQuad) to[i * problem.weight.stride.c] = Stored(sums.at[i]);
      return;
    }
    VK_ROLLED
    for (int i = 0; i < kQuad; ++i, a = b, b = c, c = d) {
      const Recount<T> again{*this, item, channel + i};
      const bool doubtful = overhangs && std::isnan(a) && !again.edge_is_finite();
      to[i * problem.weight.stride.c] = Stored(doubtful ? again.sum(tap) : a);
    }
  }
};

}  // namespace

void run_reduce_splits(const WeightGradientPlan& plan, const Problem& problem, const Call& call) {
  const auto [size, stride] = problem.weight;
  ReduceArguments a{problem, call.input, call.output, call.weight, call.bias};
  a.quads = Divisor(size.c / kQuad);
  a.taps = Raster::of({int(size.z), int(size.y), int(size.x)});
  a.all_taps = Divisor(a.taps.count);
  a.overhangs = plan.overhangs;
  const int bytes = problem.extras.wide || problem.dtype == Dtype::kFloat32 ? 4 : 2;
  const int64_t starts = stride.n | stride.z | stride.y | stride.x | reinterpret_cast<int64_t>(call.weight) / bytes;
  a.taps_innermost = stride.c > 1;
  a.vectors = stride.c == 1 && starts % kQuad == 0;
  a.weight_items = size.n * a.taps.count * a.quads.value;
  const int64_t items = a.weight_items + (call.bias ? size.n / kQuad : 0);
  with_float_dtype(problem.dtype, [&]<typename T>() {
    if (problem.extras.wide) return add_splits(WeightSink<T, float>{a}, items, plan.splits, call);
    add_splits(WeightSink<T, T>{a}, items, plan.splits, call);
  });
}

}  // namespace vk::sm90
