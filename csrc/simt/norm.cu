// GroupNorm with its activation, on dense channels_last tensors. InstanceNorm has a group for each channel.
//
// One pass sums the moments, a small kernel finishes each group's statistics, and a second pass normalises.
// Every sum has a fixed order, so results repeat.
#include "common/activations.h"
#include "common/elements.h"
#include "common/phases.h"
#include "simt/plans.h"

namespace vk::simt {
namespace {

constexpr int kInFlight = 4;  // the pixels that a thread loads at once

// The sums of x - pivot and of its square. The pivot is the group's first value, so a large mean cancels nothing.
struct Moments {
  double first, second;
};

struct Statistics {
  double mean, inverse_deviation;
};

// Where a thread's pixels lie. It keeps one vector of channels, and the blocks of an image take turns at the pixels.
struct Place {
  int64_t image, chunk, channel, pixel;
};

template <typename T>
struct Pass : Phases {
  using Real = std::conditional_t<std::is_same_v<T, double>, double, float>;
  using Values = Vector<T>;
  static constexpr int kWidth = kPerVector<T>, kResidentBlocks = 3;

  NormPlan plan;
  const T* input;
  int64_t images, channels, pixels, groups;
  Moments* moments;        // for each image, channel and chunk
  Statistics* statistics;  // for each image and group

  VK_PORTABLE Place place(int block, int thread) const {
    const int slab = block % plan.slabs, chunk = block / plan.slabs % plan.chunks;
    return {block / plan.slabs / plan.chunks, chunk, int64_t{slab * plan.columns + thread % plan.columns} * kWidth,
            int64_t{chunk} * plan.lanes * kInFlight + thread / plan.columns};
  }
  VK_PORTABLE int64_t step() const { return int64_t{plan.chunks} * plan.lanes * kInFlight; }
  VK_PORTABLE int64_t offset(const Place& at, int64_t pixel) const {
    return (at.image * pixels + pixel) * channels + at.channel;
  }
  VK_PORTABLE int group_of(int channel) const { return channel / int(channels / groups); }
  VK_PORTABLE double pivot(int64_t image, int64_t group) const {
    return Real(input[image * pixels * channels + group * (channels / groups)]);
  }

  // Returns how many of the pixels lie in the image. The others repeat the first.
  VK_PORTABLE int load(Values (&values)[kInFlight], const Place& at, int64_t pixel) const {
    int count = 0;
    VK_EACH(i, kInFlight) {
      const bool inside = pixel + i * plan.lanes < pixels;
      values[i] = *reinterpret_cast<const Values*>(input + offset(at, pixel + inside * i * plan.lanes));
      count += inside;
    }
    return count;
  }
};

template <typename T>
struct SumMoments : Pass<T> {
  using Base = Pass<T>;
  using Base::kWidth, Base::plan, typename Base::Real;
  static constexpr bool kAfter = true;

  // A thread's own pixels of one vector of channels.
  struct Share {
    Real count, mean[kWidth], squares[kWidth];  // of the distances from the mean
  };

  // Welford's update, for several pixels at a time. It starts at the end, which the layer before has left in L2.
  VK_PORTABLE void work(float* shared, int block, int thread) const {
    const Place at = this->place(block, thread);
    Share own{};
    if (at.channel < this->channels && at.pixel < this->pixels) {
      VK_ROLLED
      for (int64_t pixel = this->pixels - 1 - (this->pixels - 1 - at.pixel) % this->step(); pixel >= 0;
           pixel -= this->step()) {
        typename Base::Values values[kInFlight];
        const int count = this->load(values, at, pixel);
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
    reinterpret_cast<Share*>(shared)[thread] = own;
  }

  VK_PORTABLE void after(float* shared, int block, int thread) const {
    const Place at = this->place(block, 0);
    VK_ROLLED
    for (int own = thread; own < plan.columns * kWidth && at.channel + own < this->channels;
         own += plan.columns * plan.lanes) {
      const double pivot = this->pivot(at.image, this->group_of(at.channel + own));
      Moments total{};
      for (int lane = 0; lane < plan.lanes; ++lane) {
        const Share& share = reinterpret_cast<const Share*>(shared)[lane * plan.columns + own / kWidth];
        const double mean = share.mean[own % kWidth] - pivot;
        total.first += share.count * mean;
        total.second += share.squares[own % kWidth] + share.count * mean * mean;
      }
      this->moments[(at.image * this->channels + at.channel + own) * plan.chunks + at.chunk] = total;
    }
  }
};

template <typename T>
struct FinishStatistics {
  static constexpr int kWidth = 2;
  Pass<T> pass;

  VK_PORTABLE int64_t items() const { return pass.images * pass.groups; }
  VK_PORTABLE int64_t terms() const { return pass.channels / pass.groups * pass.plan.chunks; }

  VK_PORTABLE void add(double* totals, int64_t item, int lane, int lanes) const {
    const int64_t count = terms();
    const Moments* own = pass.moments + item * count;
    for (int64_t term = lane; term < count; term += lanes) totals[0] += own[term].first, totals[1] += own[term].second;
  }

  VK_PORTABLE void store(const double* totals, int64_t item) const {
    const double count = pass.channels / pass.groups * pass.pixels, shift = totals[0] / count;
    const double variance = max_keeping_nan(totals[1] / count - shift * shift, 0.);
    pass.statistics[item] = {pass.pivot(item / pass.groups, item % pass.groups) + shift,
                             1 / sqrt(variance + pass.plan.epsilon)};
  }
};

template <typename T>
struct Normalise : Pass<T> {
  using Base = Pass<T>;
  using Base::kWidth, Base::plan, typename Base::Real;
  static constexpr bool kBefore = true;

  struct Channel {
    Real mean, scale, bias;
  };

  T* output;
  const void *scale, *bias;  // may be null
  int64_t scale_stride, bias_stride;
  bool float_channels;
  Activation activation;
  Real slope;

  VK_PORTABLE Real read(const void* vector, int64_t index, Real absent) const {
    if (!vector) return absent;
    return float_channels ? static_cast<const float*>(vector)[index] : Real(static_cast<const T*>(vector)[index]);
  }

  VK_PORTABLE void before(float* shared, int block, int thread) const {
    const Place at = this->place(block, 0);
    VK_ROLLED
    for (int own = thread; own < plan.columns * kWidth && at.channel + own < this->channels;
         own += plan.columns * plan.lanes) {
      const int64_t channel = at.channel + own;
      const Statistics group = this->statistics[at.image * this->groups + this->group_of(channel)];
      reinterpret_cast<Channel*>(shared)[own] = {Real(group.mean),
                                                 Real(group.inverse_deviation) * read(scale, channel * scale_stride, 1),
                                                 read(bias, channel * bias_stride, 0)};
    }
  }

  VK_PORTABLE void work(float* shared, int block, int thread) const {
    const Place at = this->place(block, thread);
    if (at.channel >= this->channels) return;
    Channel own[kWidth];
    VK_EACH(c, kWidth) own[c] = reinterpret_cast<const Channel*>(shared)[thread % plan.columns * kWidth + c];
    Activations::with(activation, [&](auto function) {
      VK_ROLLED
      for (int64_t pixel = at.pixel; pixel < this->pixels; pixel += this->step()) {
        typename Base::Values values[kInFlight];
        const int count = this->load(values, at, pixel);
        VK_EACH(i, kInFlight) {
          VK_EACH(c, kWidth) {
            const Real normal = (Real(values[i].at[c]) - own[c].mean) * own[c].scale + own[c].bias;
            values[i].at[c] = T(Real(function.value(normal, slope)));
          }
          T* to = output + this->offset(at, pixel + i * plan.lanes);
          if (i < count) *reinterpret_cast<Base::Values*>(to) = values[i];
        }
      }
    });
  }
};

template <typename T>
void run_passes(const NormPlan& plan, const Problem& problem, const Call& call) {
  const Dims& size = problem.input.size;
  auto* moments = static_cast<Moments*>(call.workspace);
  auto* statistics = reinterpret_cast<Statistics*>(moments + size.n * size.c * plan.chunks);
  const Pass<T> pass{
      {},      plan,      static_cast<const T*>(call.input), size.n, size.c, size.z * size.y * size.x, problem.groups,
      moments, statistics};
  const Grid grid{size.n * plan.chunks * plan.slabs, plan.columns * plan.lanes};
  run_phases(SumMoments<T>{pass}, grid, grid.threads * sizeof(typename SumMoments<T>::Share) / sizeof(float), call);
  const FinishStatistics<T> finish{pass};
  run_reduction(finish, finish.terms(), call);
  const Normalise<T> normalise{pass,
                               static_cast<T*>(call.output),
                               call.extras.scale,
                               call.bias,
                               problem.extras.scale_stride,
                               problem.bias_stride,
                               problem.extras.float_channels,
                               problem.activation,
                               typename Pass<T>::Real(call.extras.slope)};
  const int table_bytes = plan.columns * pass.kWidth * sizeof(typename Normalise<T>::Channel);
  run_phases(normalise, grid, table_bytes / sizeof(float), call);
}

}  // namespace

void run_norm(const NormPlan& plan, const Problem& problem, const Call& call) {
  with_dtype(problem.dtype, [&]<typename T>() { run_passes<T>(plan, problem, call); });
}

}  // namespace vk::simt
