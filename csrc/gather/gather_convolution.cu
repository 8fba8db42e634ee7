// Forward and transposed convolution as a gathered product: pixels by output channels, summed over terms.
#include "gather/gemm.cuh"

namespace vk::gather {
namespace {

struct Convolution {
  template <typename T, Side kSideOf, int kOuter, int kDepth>
  using Tile = TileAlongSum<T, kSideOf, kOuter, kDepth>;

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
  with_math(plan.math, [&](auto math) {
    run_gemm<math.value, Convolution>(plan, product, Epilogue<Element<math.value>>::of(problem, call), call);
  });
}

}  // namespace vk::gather
