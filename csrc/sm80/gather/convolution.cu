// Forward and transposed convolution as a gathered product: pixels by output channels, summed over terms.
#include "sm80/gather/gemm.cuh"

namespace vk::gather {
namespace {

template <bool kPlanar_>
struct Convolution {
  static constexpr bool kPlanar = kPlanar_, kHasEpilogue = true;

  template <typename T, Side kSideOf, int kOuter, int kDepth>
  using Tile = std::conditional_t<kPlanar && kSideOf == Side::kRows, TileAcrossSum<T, kSideOf, kOuter, kDepth>,
                                  TileAlongSum<T, kSideOf, kOuter, kDepth>>;

  // A phase's pixels are never neighbours.
  static Innermost innermost(const Geometry& g) {
    return g.axes[2].phases.value > 1 ? Innermost::kColumns : Innermost::kAsResult;
  }

  template <typename T>
  __device__ __forceinline__ static int length(const GemmArguments<T>& a, const Phase* phase) {
    return a.geometry.terms(phase);
  }

  template <typename T>
  __device__ __forceinline__ static uint32_t column_step(const GemmArguments<T>& a) {
    return a.other.steps.n;
  }

  template <typename T>
  __device__ __forceinline__ static Row row(const GemmArguments<T>& a, const Phase* phase, int index, int group) {
    const Geometry& g = a.geometry;
    const Point pixel = g.pixel(index);
    Point output = pixel;
    bool real = index < g.pixels;
#pragma unroll
    for (int i = 0; i < kAxes; ++i) {
      output.at[i] = phase[i].first_pixel + pixel.at[i] * g.axes[i].phases.value;
      real &= output.at[i] < g.axes[i].output_size;
    }
    return {g.pixel_site(pixel, real, phase, a.input.steps), a.target.spot(output, group, real)};
  }

  template <typename T>
  __device__ __forceinline__ static Summand summand(const GemmArguments<T>& a, const Phase* phase, int index) {
    const Geometry& g = a.geometry;
    const Point term = g.term(index, phase);
    const bool real = g.is_real(term, phase);
    Point tap = term;
#pragma unroll
    for (int i = 0; i < kAxes; ++i) tap.at[i] = phase[i].first_tap + term.at[i] * g.axes[i].tap_skip;
    return {g.term_site(term, real, a.input.steps), plain_site(tap.offset(a.other.steps.c, a.other.steps), real)};
  }
};

}  // namespace

void run_convolution(const GemmPlan& plan, const Problem& problem, const Call& call) {
  const Geometry g = Geometry::of(problem, plan.stride, plan.channels);
  const Matrix result = Matrix::of_output(problem);
  Dims filters = problem.weight.size;
  filters.n = result.size.c;
  const Steps weight = Steps::of(problem.weight.stride, problem.group_stride);
  const Product product = {g,
                           activations_of(call.input, problem.input, plan.input, g.guards, problem, call),
                           operand_of(call.weight, weight, filters, plan.other, kBothReal, problem, call),
                           result,
                           g.pixels,
                           g.most_terms()};
  run_product<Convolution>(plan, product, [&]<typename T>(T) { return Epilogue<T>::of(problem, call); }, call);
}

}  // namespace vk::gather
