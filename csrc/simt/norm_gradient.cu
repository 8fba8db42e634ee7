// The gradients of norm.h's definition without a residual. The activation's input is computed again.
//
// With d = input - mean and g the gradient before the activation, one pass sums g, g * d and d for each channel.
// Two small kernels turn those into each group's correction and the vectors' gradients. A second pass then writes
//
//   scale * g - constant - slope * d + addends
//
// Without groups nothing waits for the sums, so one pass does both. A norm over channels gives it each pixel's terms in
// place of the statistics.
//
// The upstream gradient lies in the residual's place. The addends are other shares of the input's gradient. One is the
// second activation. With groups another may lie in the weight's place, with the output's layout. The kept tensor gets
// three blocks of reals: the gradients of the scale and the bias, and the channels' sums of the input's gradient. Each
// has a row for all images, and perhaps one for each.
#include "simt/norm.h"

namespace vk::simt {
namespace {

template <typename Real>
struct Sums {
  Real gradients, products, others;  // of the distances; or in a norm over channels, of the input's gradients
};

constexpr int kHalfRound = 2;  // the pixels of three tensors that the registers hold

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
  const Statistics* statistics;  // may be null
  Sums<double>* partials;        // for each image, channel and chunk
  Correction* corrections;       // for each image and group

  // From a group's sums of g and of g * d, each times its channel's gain.
  VK_PORTABLE Correction correction_of(int64_t group, double gradients, double products) const {
    const double inverse = statistics[group].inverse_deviation, share = inverse / (this->group_channels * this->pixels);
    return {gradients * share, products * share * inverse * inverse};
  }

  // A round of pixels may be too many for the registers. `action` takes the first of each batch.
  template <int kCount, typename Action>
  VK_PORTABLE void each_batch(const Base::Place& at, const Action& action) const {
    const int lanes = this->grid.lanes;
    VK_ROLLED
    for (int64_t round = at.pixel; round < this->pixels; round += this->step()) {
      VK_ROLLED
      for (int64_t pixel = round; pixel < lesser(round + Base::kInFlight * lanes, this->pixels);
           pixel += kCount * lanes) {
        action(pixel);
      }
    }
  }

  static VK_PORTABLE void centre(const Channel (&own)[kWidth], const Values& inputs, Real (&distances)[kWidth]) {
    VK_EACH(c, kWidth) distances[c] = Real(inputs.at[c]) - own[c].mean;
  }

  VK_PORTABLE void differentiate(const Channel (&own)[kWidth], const Real (&distances)[kWidth], const Values& given,
                                 Real (&gradients)[kWidth]) const {
    VK_EACH(c, kWidth) gradients[c] = Real(given.at[c]);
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

  // `walk` is given the thread's place and its channels, and adds to their sums.
  template <typename Walk>
  VK_PORTABLE void sum_with(float* shared, int block, int thread, const Walk& walk) const {
    const Place at = this->place(block, thread);
    if (at.channel >= this->channels) return;
    Channel own[kWidth];
    Sums<Real> sums[kWidth] = {};
    VK_EACH(c, kWidth) own[c] = reinterpret_cast<const Channel*>(shared)[thread % grid.columns * kWidth + c];
    walk(at, own, sums);
    VK_EACH(c, kWidth) sums_in(shared)[thread * kWidth + c] = sums[c];
  }

  VK_PORTABLE void work(float* shared, int block, int thread) const {
    sum_with(shared, block, thread, [&](auto&... state) { add_pixels(state...); });
  }

  // It starts at the end, which the layer after has left in L2.
  VK_PORTABLE void add_pixels(const Place& at, const Channel (&own)[kWidth], Sums<Real> (&sums)[kWidth]) const {
    VK_ROLLED
    for (int64_t pixel = this->last_round(at); pixel >= 0; pixel -= this->step()) {
      Values inputs[kInFlight], given[kInFlight];
      const int count = this->load(inputs, this->input, at, pixel);
      this->load(given, this->upstream, at, pixel);
      VK_EACH(i, kInFlight) {
        if (i >= count) break;
        Real distances[kWidth], gradients[kWidth];
        this->centre(own, inputs[i], distances);
        this->differentiate(own, distances, given[i], gradients);
        VK_EACH(c, kWidth) {
          sums[c].gradients += gradients[c], sums[c].products += gradients[c] * distances[c];
          sums[c].others += distances[c];
        }
      }
    }
  }

  VK_PORTABLE void after(float* shared, int block, int thread) const {
    this->each_channel(block, thread, [&](const Place& at, int own) {
      Sums<double> total{};
      for (int lane = 0; lane < grid.lanes; ++lane) {
        const Sums<Real> sums = sums_in(shared)[lane * grid.columns * kWidth + own];
        total.gradients += sums.gradients, total.products += sums.products, total.others += sums.others;
      }
      this->partials[(at.image * this->channels + at.channel) * grid.chunks + at.chunk] = total;
    });
  }
};

template <typename T, int kWidth, bool kOverChannels>
struct WholeGradient : SumGradients<T, kWidth> {
  using Base = SumGradients<T, kWidth>;
  using Base::grid, typename Base::Channel, typename Base::Place, typename Base::Real, typename Base::Values;

  Rows<T, kWidth> output, addend;  // may be null
  const PixelTerms<Real>* pixel_terms;

  VK_PORTABLE Values through(const Channel (&own)[kWidth], Sums<Real> (&sums)[kWidth], const PixelTerms<Real>& terms,
                             const Values& inputs, const Values& given, const Values& others) const {
    Real distances[kWidth], gradients[kWidth];
    VK_EACH(c, kWidth) distances[c] = (Real(inputs.at[c]) - (kOverChannels ? terms.mean : own[c].mean)) * terms.inverse;
    this->differentiate(own, distances, given, gradients);
    Values results;
    VK_EACH(c, kWidth) {
      Real value = own[c].scale * gradients[c];
      if (kOverChannels)
        value = terms.inverse * (value - terms.constant - terms.slope * distances[c]), sums[c].others += value;
      sums[c].gradients += gradients[c], sums[c].products += gradients[c] * distances[c];
      results.at[c] = T(addend.data ? value + Real(others.at[c]) : value);
    }
    return results;
  }

  VK_PORTABLE void work(float* shared, int block, int thread) const {
    this->sum_with(shared, block, thread, [&](auto&... state) { write_pixels(state...); });
  }

  VK_PORTABLE void write_pixels(const Place& at, const Channel (&own)[kWidth], Sums<Real> (&sums)[kWidth]) const {
    this->template each_batch<kHalfRound>(at, [&](int64_t pixel) {
      Values inputs[kHalfRound], given[kHalfRound], others[kHalfRound];
      const int count = this->load(inputs, this->input, at, pixel);
      this->load(given, this->upstream, at, pixel);
      if (addend.data) this->load(others, addend, at, pixel);
      VK_EACH(i, kHalfRound) {
        if (i >= count) break;
        const int64_t own_pixel = pixel + i * grid.lanes;
        const auto terms = kOverChannels ? pixel_terms[at.image * this->pixels + own_pixel] : PixelTerms<Real>{0, 1};
        const Values results = through(own, sums, terms, inputs[i], given[i], others[i]);
        if (output.data) output.at(at.image, own_pixel, at.channel) = results;
      }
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
      const double gain = pass.gain(item / pass.groups, first_channel + term / pass.grid.chunks);
      totals[0] += gain * sums.gradients, totals[1] += gain * sums.products;
    }
  }

  VK_PORTABLE void store(const double* totals, int64_t item) const {
    pass.corrections[item] = pass.correction_of(item, totals[0], totals[1]);
  }
};

// An item is a channel of all images, and then one of each single image if a vector needs those.
template <typename Pass>
struct SumChannels {
  static constexpr int kWidth = 3;
  Pass pass;
  Pass::Real* rows;

  VK_PORTABLE int64_t items() const { return pass.channels * (pass.plan.image_sums ? 1 + pass.images : 1); }

  VK_PORTABLE void add(double* totals, int64_t item, int lane, int lanes) const {
    const int channel = item % pass.channels, only = item / pass.channels - 1, chunks = pass.grid.chunks;
    for (int64_t term = lane; term < (only < 0 ? pass.images : 1) * chunks; term += lanes) {
      const int image = only < 0 ? int(term) / chunks : only, chunk = int(term) % chunks;
      const Sums<double> sums = pass.partials[(image * pass.channels + channel) * chunks + chunk];
      const int64_t group = pass.group_of(image, channel);
      const double inverse = pass.statistics ? pass.statistics[group].inverse_deviation : 1;
      totals[0] += pass.epilogue.alpha * inverse * sums.products, totals[1] += sums.gradients;
      if (pass.statistics) {
        const auto [constant, slope] = pass.corrections[group];
        totals[2] += pass.gain(image, channel) * inverse * sums.gradients - slope * sums.others;
        totals[2] -= chunk == 0 ? constant * pass.pixels : 0;
      } else {
        totals[2] += pass.plan.over_channels ? sums.others : pass.gain(image, channel) * sums.gradients;
      }
    }
  }

  VK_PORTABLE void store(const double* totals, int64_t item) const {
    VK_EACH(block, kWidth) rows[block * items() + item] = totals[block];
  }
};

// Where a group is a whole channel, as in BatchNorm, one kernel does both. The input's gradient then adds up to zero.
template <typename Pass>
struct FinishChannels {
  static constexpr int kWidth = 2;
  Pass pass;
  Pass::Real* rows;

  VK_PORTABLE int64_t items() const { return pass.channels; }

  VK_PORTABLE void add(double* totals, int64_t channel, int lane, int lanes) const {
    for (int chunk = lane; chunk < pass.grid.chunks; chunk += lanes) {
      const Sums<double> sums = pass.partials[channel * pass.grid.chunks + chunk];
      totals[0] += sums.gradients, totals[1] += sums.products;
    }
  }

  VK_PORTABLE void store(const double* totals, int64_t channel) const {
    const double gain = pass.gain(0, channel);
    const Correction correction = pass.corrections[channel] =
        pass.correction_of(channel, gain * totals[0], gain * totals[1]);
    rows[channel] = pass.epilogue.alpha * pass.statistics[channel].inverse_deviation * totals[1];
    rows[items() + channel] = totals[0];
    rows[2 * items() + channel] = correction.slope - correction.slope;  // it keeps a NaN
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

  Rows<T, kWidth> output, addend, further_addend;  // the last may be null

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
    constexpr int kHeld = kAdds ? kHalfRound : kInFlight;
    this->template each_batch<kHeld>(at, [&](int64_t pixel) {
      Values inputs[kHeld], given[kHeld], others[kHeld], further[kHeld] = {};
      const int count = this->load(inputs, this->input, at, pixel);
      this->load(given, this->upstream, at, pixel);
      if (kAdds) this->load(others, addend, at, pixel);
      if (kAdds && further_addend.data) this->load(further, further_addend, at, pixel);
      VK_EACH(i, kHeld) {
        Real distances[kWidth], gradients[kWidth];
        this->centre(own, inputs[i], distances);
        this->differentiate(own, distances, given[i], gradients);
        Values results;
        VK_EACH(c, kWidth) {
          const Real value = own[c].scale * gradients[c] - constants[c] - slopes[c] * distances[c];
          results.at[c] = T(kAdds ? value + Real(others[i].at[c]) + Real(further[i].at[c]) : value);
        }
        if (i < count) output.at(at.image, pixel + i * grid.lanes, at.channel) = results;
      }
    });
  }
};

template <bool kAdds, typename T, int kWidth>
void write_input_gradient(const Gradient<T, kWidth>& pass, const Problem& problem, const Call& call) {
  using Body = InputGradient<T, kWidth, kAdds>;
  const Body body{
      pass, {call.output, problem.output}, {call.extras.second, problem.extras.second}, {call.weight, problem.output}};
  run_phases(body, pass.blocks(), pass.grid.columns * kWidth * sizeof(typename Body::Corrected) / sizeof(float), call);
}

template <typename T, int kWidth>
void sum_channels(const Gradient<T, kWidth>& pass, const Call& call) {
  const SumChannels<Gradient<T, kWidth>> body{pass, static_cast<RealOf<T>*>(call.extras.kept)};
  run_reduction(body, pass.images * pass.grid.chunks, call);
}

template <typename T, int kWidth>
void run_with_groups(const Gradient<T, kWidth>& pass, const Problem& problem, const Call& call) {
  const SumGradients<T, kWidth> sum{pass};
  run_phases(sum, pass.blocks(), sum.shared_floats(), call);
  if (pass.images * pass.group_channels == 1) {
    const FinishChannels<Gradient<T, kWidth>> finish{pass, static_cast<RealOf<T>*>(call.extras.kept)};
    run_reduction(finish, pass.grid.chunks, call);
  } else {
    const CorrectGroups<Gradient<T, kWidth>> correct{pass};
    run_reduction(correct, correct.terms(), call);
    sum_channels(pass, call);
  }
  if (!call.output) return;
  call.extras.second ? write_input_gradient<true>(pass, problem, call)
                     : write_input_gradient<false>(pass, problem, call);
}

template <bool kOverChannels, typename T, int kWidth>
void run_without_groups(const Gradient<T, kWidth>& pass, const Problem& problem, const Call& call) {
  const WholeGradient<T, kWidth, kOverChannels> whole{{pass},
                                                      {call.output, problem.output},
                                                      {call.extras.second, problem.extras.second},
                                                      static_cast<const PixelTerms<RealOf<T>>*>(call.extras.mask)};
  run_phases(whole, pass.blocks(), whole.shared_floats(), call);
  sum_channels(pass, call);
}

}  // namespace

void run_norm_gradient(const NormPlan& plan, const Problem& problem, const Call& call) {
  with_width(problem.dtype, plan.grid.vectors, [&]<typename T, int kWidth>() {
    const Dims& size = problem.input.size;
    auto* const partials = static_cast<Sums<double>*>(call.workspace);
    const Gradient<T, kWidth> pass{{plan, problem, call},
                                   {call.extras.residual, problem.extras.residual},
                                   static_cast<const Statistics*>(plan.over_channels ? nullptr : call.extras.mask),
                                   partials,
                                   reinterpret_cast<Correction*>(partials + size.n * size.c * plan.grid.chunks)};
    if (plan.over_channels) return run_without_groups<true>(pass, problem, call);
    pass.statistics ? run_with_groups(pass, problem, call) : run_without_groups<false>(pass, problem, call);
  });
}

}  // namespace vk::simt
