// The gradient of padding, interpolation and pools. Each input pixel gathers from the outputs that have read it, so
// there are no atomics. The problem is the forward one, the call's input is the output's gradient, and a max-pool's
// winners lie in the mask's place.
#include "simt/resample.h"

namespace vk::simt {
namespace {

// The outputs of a pool whose windows span one input pixel, along one axis.
template <typename Real>
VK_PORTABLE void find_windows(const Axis<Real>& axis, int input, int& first, int& last) {
  const int reach = input + axis.padding - (axis.taps - 1) * axis.dilation;
  first = reach <= 0 ? 0 : axis.stride.ceiling(reach);
  last = lesser<int>(axis.stride.quotient(input + axis.padding), axis.outputs.value - 1);
}

// The outputs that may have read one input pixel, along one axis.
template <typename Real>
struct Readers {
  const Axis<Real>& axis;
  Resampling method;
  int input, first, count;

  VK_PORTABLE Readers(const Axis<Real>& along, Resampling how, int pixel) : axis(along), method(how), input(pixel) {
    const int outputs = axis.outputs.value;
    int last;
    if (pads()) {  // its own copy, and perhaps the margins
      first = 0, last = method == Resampling::kConstant ? 0 : outputs - axis.inputs;
    } else if (method >= Resampling::kMax && method <= Resampling::kMeanInside) {
      find_windows(axis, input, first, last);
    } else {
      const Real step = method == Resampling::kLinearAligned ? axis.linear_scale : Real(axis.scale);
      const Real ratio = step > 0 ? 1 / step : outputs;
      first = std::fmax((input - 1) * ratio - 1, Real(0)), last = std::fmin((input + 2) * ratio + 1, Real(outputs - 1));
    }
    count = last - first + 1;
  }

  VK_PORTABLE bool pads() const { return method <= Resampling::kCircular; }

  VK_PORTABLE int output(int index) const {
    if (!pads()) return first + index;
    if (method == Resampling::kConstant || index == axis.padding) return input + axis.padding;
    return index < axis.padding ? index : index + axis.inputs - 1;
  }

  // Which of that output's taps the pixel is, or -1.
  VK_PORTABLE int tap(int output, Real& weight) const {
    weight = 1;
    if (method <= Resampling::kNearestExact) return axis.source(method, output) == input ? 0 : -1;
    const Taps<Real> taps = axis.window(method, output);
    const int distance = input - taps.first, tap = axis.dilation == 1 ? distance : distance / axis.dilation;
    weight = taps.weight_of(tap);
    return distance >= 0 && tap < taps.count && tap * axis.dilation == distance ? tap : -1;
  }

  // `action` takes each output that has read the pixel, the tap and its weight.
  template <typename Action>
  VK_PORTABLE void each(const Action& action) const {
    VK_ROLLED
    for (int index = 0; index < count; ++index) {
      Real weight;
      if (const int own = tap(output(index), weight); own >= 0) action(output(index), own, weight);
    }
  }
};

// The same for a max-pool without dilation, where every window in reach has read the pixel.
template <typename Real>
struct Windows {
  const Axis<Real>& axis;
  int input, first, last;

  VK_PORTABLE Windows(const Axis<Real>& along, Resampling, int pixel) : axis(along), input(pixel) {
    find_windows(axis, input, first, last);
  }

  template <typename Action>
  VK_PORTABLE void each(const Action& action) const {
    VK_ROLLED
    for (int output = first; output <= last; ++output) {
      const int start = output * axis.stride.value - axis.padding;
      action(output, start < 0 ? input : input - start, Real(1));
    }
  }
};

template <typename T, int kWidth, template <typename> typename Along>
struct Gather : PixelWalk<T, kWidth> {
  using Base = PixelWalk<T, kWidth>;
  using Base::method, typename Base::Real, typename Base::Spot, typename Base::Values;
  static constexpr int kResidentBlocks = sizeof(T) > sizeof(float)                    ? 2
                                         : std::is_same_v<Along<Real>, Windows<Real>> ? 4
                                                                                      : 3;

  const T* upstream;
  const uint8_t* winners;  // may be null
  T* gradients;

  VK_PORTABLE void add(Real (&sums)[kWidth], const Spot& from, int number, Real weight) const {
    const Values values = *reinterpret_cast<const Values*>(upstream + this->in_output(from));
    if (winners) {
      const auto won = *reinterpret_cast<const Base::Winners*>(winners + this->in_winners(from));
      VK_EACH(c, kWidth) sums[c] += won.at[c] == number ? Real(values.at[c]) : 0;
    } else {
      VK_EACH(c, kWidth) sums[c] += weight * Real(values.at[c]);
    }
  }

  VK_PORTABLE void work(float*, int block, int thread) const {
    Spot at;
    if (!this->locate(block, thread, at)) return;
    const Along<Real> planes(this->z, method, at.z), rows(this->y, method, at.y), columns(this->x, method, at.x);
    Real sums[kWidth] = {};
    planes.each([&](int z, int i, Real of_plane) {
      rows.each([&](int y, int j, Real of_row) {
        columns.each([&](int x, int k, Real of_column) {
          add(sums, {at.image, z, y, x, at.channel}, this->number_of_tap(i, j, k), of_plane * of_row * of_column);
        });
      });
    });
    *reinterpret_cast<Values*>(gradients + this->in_input(at)) = this->rounded(sums);
  }
};

template <template <typename> typename Along>
void run_as(const ResamplePlan& plan, const Problem& problem, const Call& call) {
  with_width(problem.dtype, plan.grid.vectors, [&]<typename T, int kWidth>() {
    const Gather<T, kWidth, Along> body{{plan.method, problem, problem.input.size},
                                        static_cast<const T*>(call.input),
                                        static_cast<const uint8_t*>(call.extras.mask),
                                        static_cast<T*>(call.output)};
    run_phases(body, body.blocks(), 0, call);
  });
}

}  // namespace

void run_resample_gradient(const ResamplePlan& plan, const Problem& problem, const Call& call) {
  const auto [z, y, x] = problem.dilation;
  (plan.method == Resampling::kMax && z * y * x == 1 ? run_as<Windows> : run_as<Readers>)(plan, problem, call);
}

}  // namespace vk::simt
