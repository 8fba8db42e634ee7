// Padding, interpolation, pools and pixel shuffles in channels_last. A max-pool can keep its winners for its gradient.
#include "simt/resample.h"

namespace vk::simt {
namespace {

// What becomes of the taps.
enum class Combine { kCopy, kSum, kMax, kShuffle };

template <typename T, int kWidth, Combine kCombine>
struct Resample : PixelWalk<T, kWidth> {
  using Base = PixelWalk<T, kWidth>;
  using Base::method, Base::x, Base::y, Base::z, typename Base::Real, typename Base::Spot, typename Base::Values;
  static constexpr int kResidentBlocks = kCombine == Combine::kCopy ? 6 : 3;

  const T* inputs;
  T* outputs;
  uint8_t* winners;  // may be null
  T value;

  VK_PORTABLE Values load(const Spot& at) const {
    return *reinterpret_cast<const Values*>(inputs + this->in_input(at));
  }

  VK_PORTABLE Values copied(const Spot& to) const {
    const Spot at{to.image, z.source(method, to.z), y.source(method, to.y), x.source(method, to.x), to.channel};
    if (unsigned(at.z) < z.inputs && unsigned(at.y) < y.inputs && unsigned(at.x) < x.inputs) return load(at);
    Values values;
    VK_EACH(c, kWidth) values.at[c] = value;
    return values;
  }

  // `action` takes each tap's values, its weight and its number.
  template <typename Action>
  VK_PORTABLE void each_tap(const Spot& to, const Action& action) const {
    const Taps<Real> planes = z.window(method, to.z), rows = y.window(method, to.y), columns = x.window(method, to.x);
    VK_ROLLED
    for (int i = 0; i < planes.count; ++i) {
      VK_ROLLED
      for (int j = 0; j < rows.count; ++j) {
        VK_ROLLED
        for (int k = 0; k < columns.count; ++k) {
          const Spot at{to.image, planes.first + i * z.dilation, rows.first + j * y.dilation,
                        columns.first + k * x.dilation, to.channel};
          action(load(at), planes.weight_of(i) * rows.weight_of(j) * columns.weight_of(k),
                 this->number_of_tap(i, j, k));
        }
      }
    }
  }

  VK_PORTABLE Values summed(const Spot& to) const {
    Real sums[kWidth] = {};
    each_tap(to, [&](const Values& tap, Real weight, int) { VK_EACH(c, kWidth) sums[c] += weight * Real(tap.at[c]); });
    return this->rounded(sums);
  }

  // The first of equals wins, and so does the last NaN.
  VK_PORTABLE Values largest(const Spot& to) const {
    Real best[kWidth];
    int numbers[kWidth] = {};
    VK_EACH(c, kWidth) best[c] = -INFINITY;
    each_tap(to, [&](const Values& tap, Real, int number) {
      VK_EACH(c, kWidth) {
        const Real own = Real(tap.at[c]);
        if (own > best[c] || own != own) best[c] = own, numbers[c] = number;
      }
    });
    typename Base::Winners bytes;
    VK_EACH(c, kWidth) bytes.at[c] = numbers[c];
    if (winners) *reinterpret_cast<Base::Winners*>(winners + this->in_winners(to)) = bytes;
    return this->rounded(best);
  }

  VK_PORTABLE Values shuffled(const Spot& to) const {
    const int side = x.stride.value, area = side * side;
    Values values;
    VK_EACH(c, kWidth) {
      const int own = to.channel + c;
      const Spot small{to.image, 0, to.y / side, to.x / side, own * area + to.y % side * side + to.x % side};
      const Spot large{to.image, 0, to.y * side + own % area / side, to.x * side + own % side, own / area};
      values.at[c] = inputs[this->in_input(method == Resampling::kShuffle ? small : large)];
    }
    return values;
  }

  VK_PORTABLE void work(float*, int block, int thread) const {
    Spot to;
    if (!this->locate(block, thread, to)) return;
    Values& result = *reinterpret_cast<Values*>(outputs + this->in_output(to));
    if constexpr (kCombine == Combine::kCopy) result = copied(to);
    if constexpr (kCombine == Combine::kSum) result = summed(to);
    if constexpr (kCombine == Combine::kMax) result = largest(to);
    if constexpr (kCombine == Combine::kShuffle) result = shuffled(to);
  }
};

// The mean of whole images has too many taps for one thread, so a block takes a few vectors of channels.
template <typename T, int kWidth>
struct ImageMean : RowWalk<T, kWidth> {
  using Base = RowWalk<T, kWidth>;
  using Base::grid, typename Base::Place, typename Base::Real;
  static constexpr bool kAfter = true;
  static constexpr int kInFlight = 8;  // a block has a whole image, so there may be few

  Rows<T, kWidth> input;
  Rows<T, 1> output;

  VK_PORTABLE void work(float* shared, int block, int thread) const {
    const Place at = this->place(block, thread);
    Real sums[kWidth] = {};
    for (int64_t pixel = at.pixel; at.channel < this->channels && pixel < this->pixels;
         pixel += grid.lanes * kInFlight) {
      typename Base::Values values[kInFlight];
      const int count = this->load(values, input, at, pixel);
      VK_EACH(c, kWidth) {
        Real sum = 0;
        VK_EACH(i, kInFlight) sum += i < count ? Real(values[i].at[c]) : 0;
        sums[c] += sum;
      }
    }
    VK_EACH(c, kWidth) reinterpret_cast<Real*>(shared)[thread * kWidth + c] = sums[c];
  }

  VK_PORTABLE void after(float* shared, int block, int thread) const {
    this->each_channel(block, thread, [&](const Place& at, int own) {
      Real total = 0;
      for (int lane = 0; lane < grid.lanes; ++lane)
        total += reinterpret_cast<Real*>(shared)[lane * grid.columns * kWidth + own];
      output.at(at.image, 0, at.channel).at[0] = T(total / this->pixels);
    });
  }
};

template <typename T, int kWidth, Combine kCombine>
void run_as(const ResamplePlan& plan, const Problem& problem, const Call& call) {
  const Resample<T, kWidth, kCombine> body{{plan.method, problem, problem.output.size},
                                           static_cast<const T*>(call.input),
                                           static_cast<T*>(call.output),
                                           static_cast<uint8_t*>(call.extras.kept),
                                           T(RealOf<T>(plan.value))};
  run_phases(body, body.blocks(), 0, call);
}

}  // namespace

void run_resample(const ResamplePlan& plan, const Problem& problem, const Call& call) {
  with_width(problem.dtype, plan.grid.vectors, [&]<typename T, int kWidth>() {
    if (plan.grid.chunks > 0) {
      const ImageMean<T, kWidth> mean{
          {plan.grid, problem.input.size}, {call.input, problem.input}, {call.output, problem.output}};
      return run_phases(mean, mean.blocks(), mean.threads() * kWidth * sizeof(RealOf<T>) / sizeof(float), call);
    }
    if (plan.method <= Resampling::kNearestExact) return run_as<T, kWidth, Combine::kCopy>(plan, problem, call);
    if (plan.method >= Resampling::kShuffle) return run_as<T, kWidth, Combine::kShuffle>(plan, problem, call);
    const bool largest = plan.method == Resampling::kMax || plan.method == Resampling::kAdaptiveMax;
    (largest ? run_as<T, kWidth, Combine::kMax> : run_as<T, kWidth, Combine::kSum>)(plan, problem, call);
  });
}

}  // namespace vk::simt
