// Each map is read once on the way forward, and each gradient is written once on the way back.
#include <cmath>

#include "common/elements.h"
#include "common/epilogue.h"
#include "common/grid.h"
#include "simt/distance.h"

namespace vk::simt {
namespace {

constexpr int kThreads = 256;

template <typename T, int kWidth>
struct alignas(kWidth * sizeof(T) < kVectorBytes ? kWidth * sizeof(T) : kVectorBytes) Pack {
  T at[kWidth];
};

template <typename T, int kWidth>
VK_PORTABLE Pack<T, kWidth>& pack_at(void* tensor, int64_t offset) {
  return *reinterpret_cast<Pack<T, kWidth>*>(static_cast<T*>(tensor) + offset);
}

// Never half of a fused multiply-add, so that equal maps are at a distance of exactly 0.
template <typename Real>
VK_PORTABLE Real rounded_product(Real a, Real b) {
#ifdef __CUDA_ARCH__
  return sizeof(Real) == sizeof(float) ? __fmul_rn(a, b) : static_cast<Real>(__dmul_rn(a, b));
#else
  const volatile Real product = a * b;
  return product;
#endif
}

struct Body {
  static constexpr int kMaxThreads = kThreads;
  DistanceProblem p;
  DistanceOperands o;

  VK_PORTABLE int64_t pixels() const { return p.images * p.pixels; }

  template <typename T>
  VK_PORTABLE void store_result(int64_t at, RealOf<T> value) const {
    if (p.narrow) {
      static_cast<T*>(o.result)[at] = static_cast<T>(value);
    } else {
      static_cast<RealOf<T>*>(o.result)[at] = value;
    }
  }

  template <typename T>
  VK_PORTABLE RealOf<T> upstream(int64_t at) const {
    return p.narrow ? static_cast<RealOf<T>>(static_cast<T*>(o.upstream)[at]) : static_cast<RealOf<T>*>(o.upstream)[at];
  }
};

// An item adds up every `rows`-th vector.
template <typename T, bool kSquared>
struct Difference : Body {
  using Real = RealOf<T>;
  using Saved = std::conditional_t<kSquared, T, int8_t>;
  static constexpr int kWidth = kVectorBytes / sizeof(T);

  VK_PORTABLE int64_t elements() const { return pixels() * p.channels; }
  VK_PORTABLE int64_t items() const { return p.rows; }

  VK_PORTABLE void operator()(int64_t row) const {
    Real sum = 0;
    for (int64_t at = row * kWidth; at < elements(); at += p.rows * kWidth) {
      const auto a = pack_at<T, kWidth>(o.first, at), b = pack_at<T, kWidth>(o.second, at);
      Pack<Saved, kWidth> saved;
      Real part = 0;
      for (int i = 0; i < kWidth; ++i) {
        const Real d = static_cast<Real>(a.at[i]) - static_cast<Real>(b.at[i]);
        part += kSquared ? d * d : std::abs(d);
        if constexpr (kSquared) {
          saved.at[i] = static_cast<T>(d);
        } else {
          saved.at[i] = (d > 0) - (d < 0);
        }
      }
      sum += part;
      if (o.saved) pack_at<Saved, kWidth>(o.saved, at) = saved;
    }
    static_cast<Real*>(o.sums)[row] = sum * static_cast<Real>(p.scale);
  }
};

// Adds up `count` of the sums from `first` on: into the result, or in several parts into the subtotals.
template <typename T>
struct Total : Body {
  static constexpr int kWidth = 1;
  int64_t first, count, parts;

  VK_PORTABLE int64_t items() const { return parts; }
  VK_PORTABLE RealOf<T>* sums() const { return static_cast<RealOf<T>*>(o.sums); }

  VK_PORTABLE void add(double (&totals)[kWidth], int64_t part, int lane, int lanes) const {
    for (int64_t at = part * lanes + lane; at < count; at += parts * lanes) totals[0] += sums()[first + at];
  }

  VK_PORTABLE void store(const double (&totals)[kWidth], int64_t part) const {
    if (parts == 1) return store_result<T>(0, totals[0]);
    sums()[p.rows + part] = totals[0];
  }
};

template <typename T, bool kSquared>
struct DifferenceGradient : Difference<T, kSquared> {
  using Forward = Difference<T, kSquared>;
  using Real = RealOf<T>;
  static constexpr int kWidth = Forward::kWidth;

  VK_PORTABLE void operator()(int64_t row) const {
    const DistanceOperands& o = this->o;
    const Real factor = this->template upstream<T>(0) * static_cast<Real>(this->p.scale) * (kSquared ? 2 : 1);
    for (int64_t at = row * kWidth; at < this->elements(); at += this->p.rows * kWidth) {
      const auto saved = pack_at<typename Forward::Saved, kWidth>(o.saved, at);
      Pack<T, kWidth> first, second;
      for (int i = 0; i < kWidth; ++i) {
        const Real gradient = factor * static_cast<Real>(saved.at[i]);
        first.at[i] = static_cast<T>(gradient);
        second.at[i] = static_cast<T>(-gradient);
      }
      if (o.first_gradient) pack_at<T, kWidth>(o.first_gradient, at) = first;
      if (o.second_gradient) pack_at<T, kWidth>(o.second_gradient, at) = second;
    }
  }
};

// With u = a / |a|, v = b / |b| and e = weight * (u - v), half the gradient of a pixel's distance is
// e * inverse - a * pull, where inverse = 1 / |a| and pull = (e . u) * inverse / sqrt(inner + sum a^2).
template <typename Real>
struct alignas(kVectorBytes) PixelTerms {
  Real first_inverse, first_pull, second_inverse, second_pull;
};
static_assert(sizeof(PixelTerms<float>) == kSavedReals * sizeof(float));

template <int kWidth>
struct UnitBody : Body {
  VK_PORTABLE int64_t channel_step() const { return kWidth > 1 ? 1 : p.pixels; }
  VK_PORTABLE int64_t pixel_offset(int64_t pixel) const {
    return kWidth > 1 ? pixel * p.channels : pixel / p.pixels * p.pixels * p.channels + pixel % p.pixels;
  }
};

// A group of neighbouring lanes shares a pixel's channels. Its second pass over them hits L1.
template <typename T, int kWidth>
struct Unit : UnitBody<kWidth> {
  using Real = RealOf<T>;
  int group_lanes;  // a power of two; 1 on the host

  VK_PORTABLE int64_t items() const { return this->pixels() * group_lanes; }

  VK_PORTABLE Real group_sum(Real value) const {
#ifdef __CUDA_ARCH__
    const unsigned members = ~0u >> (kWarp - group_lanes) << (threadIdx.x % kWarp & -group_lanes);
    for (int distance = group_lanes / 2; distance > 0; distance /= 2)
      value += __shfl_xor_sync(members, value, distance);
#endif
    return value;
  }

  template <typename Visit>
  VK_PORTABLE void each_channel(int64_t pixel, int lane, Visit visit) const {
    const int64_t start = this->pixel_offset(pixel);
#ifdef __CUDA_ARCH__
#pragma unroll 4
#endif
    for (int64_t c = lane * kWidth; c < this->p.channels; c += group_lanes * kWidth) {
      const int64_t at = start + c * this->channel_step();
      const auto a = pack_at<T, kWidth>(this->o.first, at), b = pack_at<T, kWidth>(this->o.second, at);
      const auto weights = pack_at<Real, kWidth>(this->o.weights, c);
      for (int i = 0; i < kWidth; ++i) visit(static_cast<Real>(a.at[i]), static_cast<Real>(b.at[i]), weights.at[i]);
    }
  }

  VK_PORTABLE void operator()(int64_t item) const {
    const int64_t pixel = item / group_lanes;
    const int lane = item & (group_lanes - 1);
    const Real inner = this->p.inner_epsilon, outer = this->p.outer_epsilon;
    Real a_squares = 0, b_squares = 0;
    each_channel(pixel, lane, [&](Real a, Real b, Real) { a_squares += a * a, b_squares += b * b; });
    const Real a_root = std::sqrt(group_sum(a_squares) + inner), b_root = std::sqrt(group_sum(b_squares) + inner);
    const Real a_inverse = 1 / (a_root + outer), b_inverse = 1 / (b_root + outer);

    Real distance = 0, along_u = 0, along_v = 0;
    each_channel(pixel, lane, [&](Real a, Real b, Real weight) {
      const Real u = rounded_product(a, a_inverse), v = rounded_product(b, b_inverse), e = weight * (u - v);
      distance += e * (u - v), along_u += e * u, along_v += e * v;
    });
    distance = group_sum(distance), along_u = group_sum(along_u), along_v = group_sum(along_v);
    if (lane > 0) return;
    this->template store_result<T>(pixel, distance);
    if (!this->o.saved) return;
    static_cast<PixelTerms<Real>*>(this->o.saved)[pixel] = {a_inverse, a_root == 0 ? 0 : along_u * a_inverse / a_root,
                                                            b_inverse, b_root == 0 ? 0 : along_v * b_inverse / b_root};
  }
};

// An item takes one vector of channels in every `rows`-th pixel, so that it can add up their weights' gradient.
template <typename T, int kWidth>
struct UnitGradient : UnitBody<kWidth> {
  using Real = RealOf<T>;

  VK_PORTABLE int64_t vectors() const { return this->p.channels / kWidth; }
  VK_PORTABLE int64_t items() const { return this->p.rows * vectors(); }

  VK_PORTABLE void operator()(int64_t item) const {
    const DistanceOperands& o = this->o;
    const int64_t rows = this->p.rows, row = kWidth > 1 ? item / vectors() : item % rows;
    const int64_t c = kWidth > 1 ? item % vectors() * kWidth : item / rows;
    const auto weights = pack_at<Real, kWidth>(o.weights, c);
    Pack<Real, kWidth> sums = {};
    for (int64_t pixel = row; pixel < this->pixels(); pixel += rows) {
      const int64_t at = this->pixel_offset(pixel) + c * this->channel_step();
      auto first = pack_at<T, kWidth>(o.first, at), second = pack_at<T, kWidth>(o.second, at);
      const PixelTerms<Real> terms = static_cast<const PixelTerms<Real>*>(o.saved)[pixel];
      const Real upstream = this->template upstream<T>(pixel);
      for (int i = 0; i < kWidth; ++i) {
        const Real a = static_cast<Real>(first.at[i]), b = static_cast<Real>(second.at[i]);
        const Real d = rounded_product(a, terms.first_inverse) - rounded_product(b, terms.second_inverse);
        const Real e = weights.at[i] * d;
        first.at[i] = static_cast<T>(2 * upstream * (e * terms.first_inverse - a * terms.first_pull));
        second.at[i] = static_cast<T>(2 * upstream * (b * terms.second_pull - e * terms.second_inverse));
        sums.at[i] += upstream * d * d;
      }
      if (o.first_gradient) pack_at<T, kWidth>(o.first_gradient, at) = first;
      if (o.second_gradient) pack_at<T, kWidth>(o.second_gradient, at) = second;
    }
    if (o.sums) pack_at<Real, kWidth>(o.sums, row * this->p.channels + c) = sums;
  }
};

template <typename T, bool kSquared>
void run_difference(const Body& body, const Call& call) {
  if (body.o.upstream) return run_grid(DifferenceGradient<T, kSquared>{{body}}, {0, kThreads}, call);
  run_grid(Difference<T, kSquared>{body}, {0, kThreads}, call);
  run_reduction(Total<T>{body, 0, body.p.rows, kSubtotals}, body.p.rows / kSubtotals, call);
  run_reduction(Total<T>{body, body.p.rows, kSubtotals, 1}, kSubtotals, call);
}

template <typename T, int kWidth>
void run_unit(const Body& body, const Call& call) {
  if (body.o.upstream) return run_grid(UnitGradient<T, kWidth>{{body}}, {0, kThreads}, call);
  constexpr int kLoadsPerLane = 4, kWidestPlanarGroup = 4;
  // Where pixels are innermost, a warp's other groups must fill the sectors that a lane touches.
  const int widest = call.device == kHost ? 1 : kWidth > 1 ? kWarp : kWidestPlanarGroup;
  int group_lanes = 1;
  while (group_lanes < widest && group_lanes * kWidth * kLoadsPerLane < body.p.channels) group_lanes *= 2;
  run_grid(Unit<T, kWidth>{{body}, group_lanes}, {0, kThreads}, call);
}

}  // namespace

void run_distance(const DistanceProblem& problem, const DistanceOperands& operands, const Call& call) {
  const Body body{problem, operands};
  with_dtype(problem.dtype, [&]<typename T>() {
    if (problem.metric == Metric::kAbsolute) return run_difference<T, false>(body, call);
    if (problem.metric == Metric::kSquared) return run_difference<T, true>(body, call);
    if (problem.vectors) return run_unit<T, kVectorBytes / sizeof(T)>(body, call);
    run_unit<T, 1>(body, call);
  });
}

}  // namespace vk::simt
