// The statistics of GroupNorm, InstanceNorm and BatchNorm. Every sum has a fixed order, so results repeat.
//
// One pass sums the moments, or merges those that the layer before has left. A small kernel then finishes each group,
// and moves BatchNorm's running mean and variance, which lie in the places of the bias and the scale.
#include "simt/norm.h"

namespace vk::simt {
namespace {

// The sums of x - pivot and of its square. The pivot is the group's first value, so a large mean cancels nothing.
struct Moments {
  double first, second;
};

template <typename T, int kWidth>
struct SumMoments : NormInput<T, kWidth> {
  using Base = NormInput<T, kWidth>;
  using Base::grid, Base::kInFlight, typename Base::Place, typename Base::Real;
  static constexpr bool kAfter = true;

  // A thread's own pixels of its channels.
  struct Share {
    Real count, mean[kWidth], squares[kWidth];  // of the distances from the mean
  };

  const float* given;
  const void* guard;  // if it is raised, another launch has replaced the values that `given` describes
  Moments* moments;   // for each image, channel and chunk

  VK_PORTABLE double pivot(int64_t image, int channel) const {
    const int first = channel / this->group_channels * this->group_channels;
    return Real(this->input.data[image * this->input.image_stride + first]) + this->shift(image, first);
  }

  // Welford's update, for several pixels at a time. It starts at the end, which the layer before has left in L2.
  VK_PORTABLE void sum_pixels(Share& own, const Place& at) const {
    VK_ROLLED
    for (int64_t pixel = this->last_round(at); pixel >= 0; pixel -= this->step()) {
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
    for (int64_t row = at.chunk * grid.lanes + lane; row < this->plan.given_moments; row += grid.chunks * grid.lanes) {
      const float* floats = given + (at.image * this->plan.given_moments + row) * moments_pitch(this->channels);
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
    const bool merges = given && !(guard && is_raised(guard));
    if (at.channel < this->channels) merges ? merge_rows(own, at, thread / grid.columns) : sum_pixels(own, at);
    reinterpret_cast<Share*>(shared)[thread] = own;
  }

  VK_PORTABLE void after(float* shared, int block, int thread) const {
    this->each_channel(block, thread, [&](const Place& at, int own) {
      const double centre = pivot(at.image, at.channel) - this->shift(at.image, at.channel);
      Moments total{};
      for (int lane = 0; lane < grid.lanes; ++lane) {
        const Share& share = reinterpret_cast<const Share*>(shared)[lane * grid.columns + own / kWidth];
        const double mean = share.mean[own % kWidth] - centre;
        total.first += share.count * mean;
        total.second += share.squares[own % kWidth] + share.count * mean * mean;
      }
      moments[(at.image * this->channels + at.channel) * grid.chunks + at.chunk] = total;
    });
  }
};

template <typename Sum>
struct FinishStatistics {
  static constexpr int kWidth = 2;
  Sum sum;
  Statistics* statistics;
  void *running_means, *running_variances;  // may be null

  VK_PORTABLE int64_t items() const { return sum.images * sum.groups; }
  VK_PORTABLE int64_t terms() const { return int64_t{sum.group_channels} * sum.grid.chunks; }

  VK_PORTABLE void add(double* totals, int64_t item, int lane, int lanes) const {
    const int64_t count = terms();
    const Moments* own = sum.moments + item * count;
    for (int64_t term = lane; term < count; term += lanes) totals[0] += own[term].first, totals[1] += own[term].second;
  }

  VK_PORTABLE void move(void* running, int64_t at, double value) const {
    const bool floats = sum.epilogue.float_channels;
    const double before = sum.epilogue.load(running, at, floats);
    sum.epilogue.store(running, at, floats, (1 - sum.plan.momentum) * before + sum.plan.momentum * value);
  }

  VK_PORTABLE void store(const double* totals, int64_t item) const {
    const double count = sum.group_channels * sum.pixels, distance = totals[0] / count;
    const double mean = sum.pivot(item / sum.groups, item % sum.groups * sum.group_channels) + distance;
    const double variance = max_keeping_nan(totals[1] / count - distance * distance, 0.);
    statistics[item] = {mean, 1 / sqrt(variance + sum.plan.epsilon)};
    if (!running_means) return;
    move(running_means, item * sum.epilogue.bias_stride, mean);
    move(running_variances, item * sum.epilogue.scale_stride, variance * count / (count - 1));
  }
};

}  // namespace

void run_statistics(const NormPlan& plan, const Problem& problem, const Call& call) {
  with_width(problem.dtype, plan.grid.vectors, [&]<typename T, int kWidth>() {
    using Sum = SumMoments<T, kWidth>;
    const Sum sum{{plan, problem, call},
                  static_cast<const float*>(call.extras.mask),
                  call.extras.control,
                  static_cast<Moments*>(call.workspace)};
    run_phases(sum, sum.blocks(), sum.threads() * sizeof(typename Sum::Share) / sizeof(float), call);
    const FinishStatistics<Sum> finish{sum, static_cast<Statistics*>(call.extras.kept), call.bias, call.extras.scale};
    run_reduction(finish, finish.terms(), call);
  });
}

}  // namespace vk::simt
