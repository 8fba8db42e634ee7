// GroupNorm, then scale, bias, residual and activation. InstanceNorm has a group for each channel.
//
// One pass sums the moments, or merges those that the layer before has left. A small kernel finishes each group's
// statistics, and a second pass normalises. That pass also runs alone. Every sum has a fixed order, so results repeat.
#include "simt/rows.h"

namespace vk::simt {
namespace {

// The sums of x - pivot and of its square. The pivot is the group's first value, so a large mean cancels nothing.
struct Moments {
  double first, second;
};

struct Statistics {
  double mean, inverse_deviation;
};

template <typename T, int kWidth>
struct Pass : RowWalk<T, kWidth> {
  using typename RowWalk<T, kWidth>::Real;

  Rows<T, kWidth> input;
  const void* shifts;
  Layout shift_layout;
  bool float_shift;
  Real beta;
  int64_t groups;
  Moments* moments;        // for each image, channel and chunk
  Statistics* statistics;  // for each image and group; null if nothing is normalised

  VK_PORTABLE int group_channels() const { return int(this->channels) / int(groups); }
  VK_PORTABLE double shift(int64_t image, int64_t channel) const {
    return shifts ? beta * Epilogue<T>::load(shifts, shift_layout.offset(image, channel, 0, 0), float_shift) : 0;
  }
  VK_PORTABLE double pivot(int64_t image, int64_t group) const {
    const int64_t channel = group * group_channels();
    return Real(input.data[image * input.image_stride + channel]) + shift(image, channel);
  }
};

template <typename T, int kWidth>
struct SumMoments : Pass<T, kWidth> {
  using Base = Pass<T, kWidth>;
  using Base::grid, Base::kInFlight, typename Base::Place, typename Base::Real;
  static constexpr bool kAfter = true;

  // A thread's own pixels of its channels.
  struct Share {
    Real count, mean[kWidth], squares[kWidth];  // of the distances from the mean
  };

  const float* given;
  int given_rows;  // for each image

  // Welford's update, for several pixels at a time. It starts at the end, which the layer before has left in L2.
  VK_PORTABLE void sum_pixels(Share& own, const Place& at) const {
    if (at.pixel >= this->pixels) return;
    VK_ROLLED
    for (int64_t pixel = this->pixels - 1 - (this->pixels - 1 - at.pixel) % this->step(); pixel >= 0;
         pixel -= this->step()) {
      typename Base::Values values[kInFlight];
      const int count = this->load(values, this->input, at, pixel);
      const Real weight = 1 / (own.count + count);
      VK_EACH(c, kWidth) {
        const Real centre = own.count ? own.mean[c] : Real(values[0].at[c]);
        Real sum = 0, squares = 0;
        VK_EACH(i, kInFlight) {
          const Real distance = i < count ? Real(values[i].at[c]) - centre : 0;
          sum += distance, squares += distance * distance;
        }
        own.mean[c] = centre + sum * weight;
        own.squares[c] += squares - sum * weight * sum;
      }
      own.count += count;
    }
  }

  // Chan's update, for a row at a time.
  VK_PORTABLE void merge_rows(Share& own, const Place& at, int lane) const {
    VK_ROLLED
    for (int64_t row = at.chunk * grid.lanes + lane; row < given_rows; row += grid.chunks * grid.lanes) {
      const float* floats = given + (at.image * given_rows + row) * moments_pitch(this->channels);
      const Real count = floats[2 * this->channels], weight = count ? count / (own.count + count) : 0;
      VK_EACH(c, kWidth) {
        const auto pair = reinterpret_cast<const Vector<float, 2>*>(floats)[at.channel + c];
        const Real distance = pair.at[0] - own.mean[c];
        own.mean[c] += distance * weight;
        own.squares[c] += pair.at[1] + own.count * weight * distance * distance;
      }
      own.count += count;
    }
  }

  VK_PORTABLE void work(float* shared, int block, int thread) const {
    const Place at = this->place(block, thread);
    Share own{};
    if (at.channel < this->channels) given ? merge_rows(own, at, thread / grid.columns) : sum_pixels(own, at);
    reinterpret_cast<Share*>(shared)[thread] = own;
  }

  VK_PORTABLE void after(float* shared, int block, int thread) const {
    this->each_channel(block, thread, [&](const Place& at, int own) {
      const int group = int(at.channel) / this->group_channels();
      const double pivot = this->pivot(at.image, group) - this->shift(at.image, at.channel);
      Moments total{};
      for (int lane = 0; lane < grid.lanes; ++lane) {
        const Share& share = reinterpret_cast<const Share*>(shared)[lane * grid.columns + own / kWidth];
        const double mean = share.mean[own % kWidth] - pivot;
        total.first += share.count * mean;
        total.second += share.squares[own % kWidth] + share.count * mean * mean;
      }
      this->moments[(at.image * this->channels + at.channel) * grid.chunks + at.chunk] = total;
    });
  }
};

template <typename Pass>
struct FinishStatistics {
  static constexpr int kWidth = 2;
  Pass pass;
  double epsilon;

  VK_PORTABLE int64_t items() const { return pass.images * pass.groups; }
  VK_PORTABLE int64_t terms() const { return int64_t{pass.group_channels()} * pass.grid.chunks; }

  VK_PORTABLE void add(double* totals, int64_t item, int lane, int lanes) const {
    const int64_t count = terms();
    const Moments* own = pass.moments + item * count;
    for (int64_t term = lane; term < count; term += lanes) totals[0] += own[term].first, totals[1] += own[term].second;
  }

  VK_PORTABLE void store(const double* totals, int64_t item) const {
    const double count = pass.group_channels() * pass.pixels, shift = totals[0] / count;
    const double variance = max_keeping_nan(totals[1] / count - shift * shift, 0.);
    pass.statistics[item] = {pass.pivot(item / pass.groups, item % pass.groups) + shift, 1 / sqrt(variance + epsilon)};
  }
};

template <typename T, int kWidth, bool kAdds>
struct Normalise : Pass<T, kWidth> {
  using Base = Pass<T, kWidth>;
  using Base::grid, Base::kInFlight, typename Base::Place, typename Base::Real, typename Base::Values;
  static constexpr bool kBefore = true;
  static constexpr int kResidentBlocks = kAdds ? 2 : 3;  // a residual has as many loads again in flight

  struct Channel {
    Real mean, scale, bias;
  };

  Rows<T, kWidth> output, residual;
  Epilogue<T> epilogue;
  int64_t scale_image_stride, bias_image_stride;

  VK_PORTABLE Real read(const void* vector, int64_t index, Real absent) const {
    return vector ? epilogue.load(vector, index, epilogue.float_channels) : absent;
  }

  VK_PORTABLE void before(float* shared, int block, int thread) const {
    this->each_channel(block, thread, [&](const Place& at, int own) {
      Statistics group{0, 1};
      if (this->statistics)
        group = this->statistics[at.image * this->groups + int(at.channel) / this->group_channels()];
      const Real scale = read(epilogue.scales, at.image * scale_image_stride + at.channel * epilogue.scale_stride, 1);
      reinterpret_cast<Channel*>(shared)[own] = {
          Real(group.mean - this->shift(at.image, at.channel)), Real(group.inverse_deviation) * scale * epilogue.alpha,
          read(epilogue.biases, at.image * bias_image_stride + at.channel * epilogue.bias_stride, -0.f)};
    });
  }

  VK_PORTABLE void work(float* shared, int block, int thread) const {
    const Place at = this->place(block, thread);
    if (at.channel >= this->channels) return;
    Channel own[kWidth];
    VK_EACH(c, kWidth) own[c] = reinterpret_cast<const Channel*>(shared)[thread % grid.columns * kWidth + c];
    VK_ROLLED
    for (int64_t pixel = at.pixel; pixel < this->pixels; pixel += this->step()) {
      Values values[kInFlight], others[kInFlight];
      const int count = this->load(values, this->input, at, pixel);
      if (kAdds) this->load(others, residual, at, pixel);
      VK_EACH(i, kInFlight) {
        Real reals[kWidth];
        VK_EACH(c, kWidth) reals[c] = (Real(values[i].at[c]) - own[c].mean) * own[c].scale + own[c].bias;
        if (kAdds) VK_EACH(c, kWidth) reals[c] += Real(others[i].at[c]);
        const Values results = activated<T>(epilogue, reals);
        if (i < count) output.at(at.image, pixel + i * grid.lanes, at.channel) = results;
      }
    }
  }
};

template <bool kAdds, typename T, int kWidth>
void normalise(const Pass<T, kWidth>& pass, const NormPlan& plan, const Problem& problem, const Call& call) {
  const Normalise<T, kWidth, kAdds> body{pass,
                                         {call.output, problem.output},
                                         {call.extras.residual, problem.extras.residual},
                                         Epilogue<T>::of(problem, call),
                                         plan.scale_image_stride,
                                         plan.bias_image_stride};
  const int table_bytes = plan.grid.columns * kWidth * sizeof(typename decltype(body)::Channel);
  run_phases(body, pass.blocks(), table_bytes / sizeof(float), call);
}

template <typename T, int kWidth>
void run_passes(const NormPlan& plan, const Problem& problem, const Call& call) {
  const Dims& size = problem.input.size;
  auto* moments = static_cast<Moments*>(call.workspace);
  auto* statistics =
      plan.normalises ? reinterpret_cast<Statistics*>(moments + size.n * size.c * plan.grid.chunks) : nullptr;
  const Pass<T, kWidth> pass{{plan.grid, size}, {call.input, problem.input}, call.extras.slopes, problem.weight,
                             plan.float_shift,  RealOf<T>(call.extras.beta), problem.groups,     moments,
                             statistics};
  if (plan.normalises) {
    const SumMoments<T, kWidth> sum{pass, static_cast<const float*>(call.extras.mask), plan.given_moments};
    run_phases(sum, pass.blocks(), pass.threads() * sizeof(typename decltype(sum)::Share) / sizeof(float), call);
    const FinishStatistics<Pass<T, kWidth>> finish{pass, plan.epsilon};
    run_reduction(finish, finish.terms(), call);
  }
  problem.extras.has_residual ? normalise<true>(pass, plan, problem, call)
                              : normalise<false>(pass, plan, problem, call);
}

}  // namespace

void run_norm(const NormPlan& plan, const Problem& problem, const Call& call) {
  with_width(problem.dtype, plan.grid.vectors,
             [&]<typename T, int kWidth>() { run_passes<T, kWidth>(plan, problem, call); });
}

}  // namespace vk::simt
