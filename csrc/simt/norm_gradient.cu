// The gradients of norm.h's definition with statistics and without a residual. The activation's input is computed
// again.
//
// With d = input - mean and g the gradient before the activation, one pass sums g, g * d and d for each channel.
// Two small kernels turn those into each group's correction and the vectors' gradients. A second pass then writes
//
//   scale * g - constant - slope * d + addend
//
// The upstream gradient lies in the residual's place, and the addend, another share of the input's gradient, in the
// weight's, with the output's layout. The kept tensor gets rows of reals: the gradients of the scale and the bias, the
// channels' sums of the input's gradient, and where there is a shift, those sums for each image.
#include "simt/norm.h"

namespace vk::simt {
namespace {

template <typename Real>
struct Sums {
  Real gradients, products, distances;
};

struct Correction {
  double constant, slope;
};

template <typename T, int kWidth>
struct Gradient : NormInput<T, kWidth> {
  using Base = NormInput<T, kWidth>;
  using typename Base::Channel, typename Base::Real, typename Base::Values;
  static constexpr bool kBefore = true;
  static constexpr int kResidentBlocks = 2;

  Rows<T, kWidth> upstream;
  const Statistics* statistics;
  Sums<double>* partials;   // for each image, channel and chunk
  Correction* corrections;  // for each image and group

  VK_PORTABLE void differentiate(const Channel (&own)[kWidth], const Values& inputs, const Values& given,
                                 Real (&distances)[kWidth], Real (&gradients)[kWidth]) const {
    VK_EACH(c, kWidth) distances[c] = Real(inputs.at[c]) - own[c].mean, gradients[c] = Real(given.at[c]);
    Activations::with(this->epilogue.activation, [&](auto function) {
      VK_EACH(c, kWidth) {
        gradients[c] = function.backward(gradients[c], distances[c] * own[c].scale + own[c].bias, this->epilogue.slope);
      }
    });
  }
};

template <typename T, int kWidth>
struct SumGradients : Gradient<T, kWidth> {
  using Base = Gradient<T, kWidth>;
  using Base::grid, Base::kInFlight, typename Base::Channel, typename Base::Place, typename Base::Real,
      typename Base::Values;
  static constexpr bool kAfter = true;

  // Shared memory holds the block's channels, and then each thread's sums.
  VK_PORTABLE Sums<Real>* sums_in(float* shared) const {
    return reinterpret_cast<Sums<Real>*>(reinterpret_cast<Channel*>(shared) + grid.columns * kWidth);
  }
  int shared_floats() const {
    return (grid.columns * sizeof(Channel) + this->threads() * sizeof(Sums<Real>)) * kWidth / sizeof(float);
  }

  VK_PORTABLE void before(float* shared, int block, int thread) const {
    this->each_channel(block, thread, [&](const Place& at, int own) {
      reinterpret_cast<Channel*>(shared)[own] = this->channel_of(this->statistics, at.image, at.channel);
    });
  }

  // It starts at the end, which the layer after has left in L2.
  VK_PORTABLE void work(float* shared, int block, int thread) const {
    const Place at = this->place(block, thread);
    if (at.channel >= this->channels) return;
    Channel own[kWidth];
    Sums<Real> sums[kWidth] = {};
    VK_EACH(c, kWidth) own[c] = reinterpret_cast<const Channel*>(shared)[thread % grid.columns * kWidth + c];
    VK_ROLLED
    for (int64_t pixel = this->last_round(at); pixel >= 0; pixel -= this->step()) {
      Values inputs[kInFlight], given[kInFlight];
      const int count = this->load(inputs, this->input, at, pixel);
      this->load(given, this->upstream, at, pixel);
      VK_EACH(i, kInFlight) {
        if (i >= count) break;
        Real distances[kWidth], gradients[kWidth];
        this->differentiate(own, inputs[i], given[i], distances, gradients);
        VK_EACH(c, kWidth) {
          sums[c].gradients += gradients[c], sums[c].products += gradients[c] * distances[c];
          sums[c].distances += distances[c];
        }
      }
    }
    VK_EACH(c, kWidth) sums_in(shared)[thread * kWidth + c] = sums[c];
  }

  VK_PORTABLE void after(float* shared, int block, int thread) const {
    this->each_channel(block, thread, [&](const Place& at, int own) {
      Sums<double> total{};
      for (int lane = 0; lane < grid.lanes; ++lane) {
        const Sums<Real> sums = sums_in(shared)[lane * grid.columns * kWidth + own];
        total.gradients += sums.gradients, total.products += sums.products, total.distances += sums.distances;
      }
      this->partials[(at.image * this->channels + at.channel) * grid.chunks + at.chunk] = total;
    });
  }
};

template <typename Pass>
struct CorrectGroups {
  static constexpr int kWidth = 2;
  Pass pass;

  VK_PORTABLE int64_t items() const { return pass.images * pass.groups; }
  VK_PORTABLE int terms() const { return pass.group_channels * pass.grid.chunks; }

  VK_PORTABLE void add(double* totals, int64_t item, int lane, int lanes) const {
    const int first_channel = item % pass.groups * pass.group_channels;
    for (int term = lane; term < terms(); term += lanes) {
      const Sums<double> sums = pass.partials[item * terms() + term];
      const double gain = pass.gain(0, first_channel + term / pass.grid.chunks);
      totals[0] += gain * sums.gradients, totals[1] += gain * sums.products;
    }
  }

  VK_PORTABLE void store(const double* totals, int64_t item) const {
    const double inverse = pass.statistics[item].inverse_deviation,
                 share = inverse / (pass.group_channels * pass.pixels);
    pass.corrections[item] = {totals[0] * share, totals[1] * share * inverse * inverse};
  }
};

// An item is a channel of all images, and then one of each single image if the shift needs those.
template <typename Pass>
struct SumChannels {
  static constexpr int kWidth = 3;
  Pass pass;
  Pass::Real* rows;

  VK_PORTABLE int64_t items() const { return pass.channels * (pass.shifts ? 1 + pass.images : 1); }

  VK_PORTABLE void add(double* totals, int64_t item, int lane, int lanes) const {
    const int channel = item % pass.channels, only = item / pass.channels - 1, chunks = pass.grid.chunks;
    for (int64_t term = lane; term < (only < 0 ? pass.images : 1) * chunks; term += lanes) {
      const int image = only < 0 ? int(term) / chunks : only, chunk = int(term) % chunks;
      const Sums<double> sums = pass.partials[(image * pass.channels + channel) * chunks + chunk];
      const double inverse = pass.statistics[pass.group_of(image, channel)].inverse_deviation;
      const auto [constant, slope] = pass.corrections[pass.group_of(image, channel)];
      totals[0] += pass.epilogue.alpha * inverse * sums.products, totals[1] += sums.gradients;
      totals[2] += pass.gain(0, channel) * inverse * sums.gradients - slope * sums.distances;
      totals[2] -= chunk == 0 ? constant * pass.pixels : 0;
    }
  }

  VK_PORTABLE void store(const double* totals, int64_t item) const {
    if (item < pass.channels) rows[item] = totals[0], rows[pass.channels + item] = totals[1];
    rows[2 * pass.channels + item] = totals[2];
  }
};

template <typename T, int kWidth, bool kAdds>
struct InputGradient : Gradient<T, kWidth> {
  using Base = Gradient<T, kWidth>;
  using Base::grid, Base::kInFlight, typename Base::Channel, typename Base::Place, typename Base::Real,
      typename Base::Values;

  struct Corrected : Channel {
    Real constant, slope;
  };

  Rows<T, kWidth> output, addend;

  VK_PORTABLE void before(float* shared, int block, int thread) const {
    this->each_channel(block, thread, [&](const Place& at, int own) {
      const auto [constant, slope] = this->corrections[this->group_of(at.image, at.channel)];
      reinterpret_cast<Corrected*>(shared)[own] = {this->channel_of(this->statistics, at.image, at.channel),
                                                   Real(constant), Real(slope)};
    });
  }

  VK_PORTABLE void work(float* shared, int block, int thread) const {
    const Place at = this->place(block, thread);
    if (at.channel >= this->channels) return;
    const Corrected* const table = reinterpret_cast<const Corrected*>(shared) + thread % grid.columns * kWidth;
    Channel own[kWidth];
    Real constants[kWidth], slopes[kWidth];
    VK_EACH(c, kWidth) own[c] = table[c], constants[c] = table[c].constant, slopes[c] = table[c].slope;
    constexpr int kHeld = kAdds ? kInFlight / 2 : kInFlight;  // the registers hold only half a round of three tensors
    VK_ROLLED
    for (int64_t round = at.pixel; round < this->pixels; round += this->step()) {
      VK_ROLLED
      for (int64_t pixel = round; pixel < lesser(round + kInFlight * grid.lanes, this->pixels);
           pixel += kHeld * grid.lanes) {
        Values inputs[kHeld], given[kHeld], others[kHeld];
        const int count = this->load(inputs, this->input, at, pixel);
        this->load(given, this->upstream, at, pixel);
        if (kAdds) this->load(others, addend, at, pixel);
        VK_EACH(i, kHeld) {
          Real distances[kWidth], gradients[kWidth];
          this->differentiate(own, inputs[i], given[i], distances, gradients);
          Values results;
          VK_EACH(c, kWidth) {
            const Real value = own[c].scale * gradients[c] - constants[c] - slopes[c] * distances[c];
            results.at[c] = T(kAdds ? value + Real(others[i].at[c]) : value);
          }
          if (i < count) output.at(at.image, pixel + i * grid.lanes, at.channel) = results;
        }
      }
    }
  }
};

template <bool kAdds, typename T, int kWidth>
void write_input_gradient(const Gradient<T, kWidth>& pass, const Problem& problem, const Call& call) {
  using Body = InputGradient<T, kWidth, kAdds>;
  const Body body{pass, {call.output, problem.output}, {call.weight, problem.output}};
  run_phases(body, pass.blocks(), pass.grid.columns * kWidth * sizeof(typename Body::Corrected) / sizeof(float), call);
}

}  // namespace

void run_norm_gradient(const NormPlan& plan, const Problem& problem, const Call& call) {
  with_width(problem.dtype, plan.grid.vectors, [&]<typename T, int kWidth>() {
    using Pass = Gradient<T, kWidth>;
    const Dims& size = problem.input.size;
    auto* const partials = static_cast<Sums<double>*>(call.workspace);
    const Pass pass{{plan, problem, call},
                    {call.extras.residual, problem.extras.residual},
                    static_cast<const Statistics*>(call.extras.mask),
                    partials,
                    reinterpret_cast<Correction*>(partials + size.n * size.c * plan.grid.chunks)};
    const SumGradients<T, kWidth> sum{pass};
    run_phases(sum, pass.blocks(), sum.shared_floats(), call);
    const CorrectGroups<Pass> correct{pass};
    run_reduction(correct, correct.terms(), call);
    run_reduction(SumChannels<Pass>{pass, static_cast<RealOf<T>*>(call.extras.kept)}, size.n * plan.grid.chunks, call);
    if (!call.output) return;
    call.weight ? write_input_gradient<true>(pass, problem, call) : write_input_gradient<false>(pass, problem, call);
  });
}

}  // namespace vk::simt
