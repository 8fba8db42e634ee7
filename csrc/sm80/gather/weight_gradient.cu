// The weight gradient as a gathered product: terms by output channels, summed over pixels.
#include "sm80/gather/gemm.cuh"

namespace vk::gather {
namespace {

template <bool kPlanar_>
struct WeightGradient {
  static constexpr bool kPlanar = kPlanar_, kHasEpilogue = false;

  template <typename T, Side kSideOf, int kOuter, int kDepth>
  using Tile =
      std::conditional_t<kPlanar, TileAlongSum<T, kSideOf, kOuter, kDepth>, TileAcrossSum<T, kSideOf, kOuter, kDepth>>;

  static Innermost innermost(const Geometry&) { return Innermost::kLead; }

  template <typename T>
  __device__ __forceinline__ static int length(const GemmArguments<T>& a, const Phase*) {
    return a.geometry.pixels;
  }

  template <typename T>
  __device__ __forceinline__ static uint32_t column_step(const GemmArguments<T>& a) {
    return a.other.steps.c;
  }

  template <typename T>
  __device__ __forceinline__ static Row row(const GemmArguments<T>& a, const Phase* phase, int index, int group) {
    const Point term = a.geometry.term(index, phase);
    const bool real = a.geometry.is_real(term, phase);
    return {a.geometry.term_site(term, real, a.input.steps), a.target.spot(term, group, real)};
  }

  // Past the last pixel both operands are zero, as zero times a stray NaN would not be.
  template <typename T>
  __device__ __forceinline__ static Summand summand(const GemmArguments<T>& a, const Phase* phase, int index) {
    const Point pixel = a.geometry.pixel(index);
    const bool real = index < a.geometry.pixels;
    return {a.geometry.pixel_site(pixel, real, phase, a.input.steps),
            plain_site(pixel.offset(a.other.steps.n, a.other.steps), real)};
  }
};

}  // namespace

void run_weight_gradient(const GemmPlan& plan, const Problem& problem, const Call& call) {
  const Geometry g = Geometry::of(problem, plan.stride, plan.channels);
  const Product product = {g,
                           activations_of(call.input, problem.input, plan.input, g.guards, problem, call),
                           activations_of(call.output, problem.output, plan.other, kBothReal, problem, call),
                           Matrix::of_weight(problem),
                           g.most_terms(),
                           g.pixels};
  const auto plain = [&]<typename T>(T) {
    return Epilogue<T>{.outputs = call.weight, .alpha = 1, .wide = problem.extras.wide};
  };
  run_product<WeightGradient>(plan, product, plain, call);
}

}  // namespace vk::gather
