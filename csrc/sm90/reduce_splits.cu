// A lane takes four input channels. Where there are many splits, several warps share them and meet in shared memory.
// The order is fixed, so the result repeats bit for bit.
#include "common/divisor.h"
#include "common/launch.cuh"
#include "sm90/numbers.cuh"
#include "sm90/ptx.cuh"
#include "sm90/reduce_splits.h"

namespace vk::sm90 {
namespace {

constexpr int kWarps = 8, kQuad = 4, kInFlight = 4;

struct ReduceArguments {
  Problem problem;
  const float4* partial;
  const void *input, *gradient;
  void* weight;
  Divisor quads, slices;
  Raster taps;
  Divisor all_taps;
  int items, splits;
  bool overhangs, vectors;
};

// A 3x3 tile that overhangs the image multiplies its zeros of the gradient with real input. Should that input not be
// finite, a NaN arises in a tap that never reads it. So a NaN is summed again if it could have come from there.
template <typename T>
struct Recount {
  const ReduceArguments& a;
  int output, channel;

  __device__ __forceinline__ float input(int n, int z, int y, int x) const {
    const Layout& layout = a.problem.input;
    const bool inside = uint32_t(z) < layout.size.z && uint32_t(y) < layout.size.y && uint32_t(x) < layout.size.x;
    return inside ? float(static_cast<const T*>(a.input)[layout.offset(n, channel, z, y, x)]) : 0;
  }

  __device__ __forceinline__ bool edge_is_finite() const {
    const Problem& p = a.problem;
    const int bottom = p.output.size.y - p.padding.y, right = p.output.size.x - p.padding.x, depth = p.input.size.z;
    for (int plane = 0; plane < p.input.size.n * depth; ++plane) {
      for (int y = 0; y < p.input.size.y; ++y) {
#pragma unroll 1
        for (int x = y < bottom ? right : 0; x < p.input.size.x; ++x) {
          if (!isfinite(input(plane / depth, plane % depth, y, x))) return false;
        }
      }
    }
    return true;
  }

  __device__ __forceinline__ float sum(Pixels tap) const {
    const Problem& p = a.problem;
    const int depth = p.output.size.z;
    double total = 0;
    for (int plane = 0; plane < p.output.size.n * depth; ++plane) {
      const int n = plane / depth, z = plane % depth, input_z = z * p.stride.z + tap.n * p.dilation.z - p.padding.z;
      for (int y = 0; y < p.output.size.y && total == total; ++y) {
#pragma unroll 1
        for (int x = 0; x < p.output.size.x; ++x) {
          const float gradient = static_cast<const T*>(a.gradient)[p.output.offset(n, output, z, y, x)];
          total += gradient * input(n, input_z, y + tap.y - p.padding.y, x + tap.x - p.padding.x);
        }
      }
    }
    return total;
  }
};

__device__ __forceinline__ float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

template <typename T>
__device__ __forceinline__ void store(const ReduceArguments& a, int item, float4 sums) {
  const int channel = a.quads.remainder(item) * kQuad, row = a.quads.quotient(item), output = a.all_taps.quotient(row);
  const Pixels tap = a.taps.pixel(a.all_taps.remainder(row));
  T* to = static_cast<T*>(a.weight) + a.problem.weight.offset(output, channel, tap.n, tap.y, tap.x);
  if (a.vectors && !isnan(sums.x + sums.y + sums.z + sums.w)) {
    *reinterpret_cast<uint2*>(to) = {pack_pair<T>(sums.x, sums.y), pack_pair<T>(sums.z, sums.w)};
    return;
  }
#pragma unroll 1
  for (int c = 0; c < kQuad; ++c, sums = {sums.y, sums.z, sums.w}) {
    const Recount<T> again{a, output, channel + c};
    const bool doubtful = a.overhangs && isnan(sums.x) && !again.edge_is_finite();
    to[c * a.problem.weight.stride.c] = T(doubtful ? again.sum(tap) : sums.x);
  }
}

template <typename T>
__global__ void __launch_bounds__(kWarps* kWarp) reduce_splits(const __grid_constant__ ReduceArguments a) {
  __shared__ float4 shares[kWarps][kWarp];
  const int warp = warp_index(), slice = a.slices.remainder(warp), slices = a.slices.value;
  const int item = a.slices.quotient(blockIdx.x * kWarps + warp) * kWarp + lane_index();
  float4 sums = {};
  await_previous_kernel();
#pragma unroll 1
  for (int first = slice; first < a.splits && item < a.items; first += kInFlight * slices) {
    float4 parts[kInFlight];
#pragma unroll
    for (int i = 0, split = first; i < kInFlight; ++i, split += slices) {
      parts[i] = split < a.splits ? a.partial[int64_t{split} * a.items + item] : float4{};
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) sums = sums + parts[i];
  }
  shares[warp][lane_index()] = sums;
  __syncthreads();
  if (slice > 0 || item >= a.items) return;
  for (int other = 1; other < slices; ++other) sums = sums + shares[warp + other][lane_index()];
  store<T>(a, item, sums);
}

}  // namespace

void run_reduce_splits(const WeightGradientPlan& plan, const Problem& problem, const Call& call) {
  const auto [size, stride] = problem.weight;
  ReduceArguments a{problem, static_cast<const float4*>(call.workspace), call.input, call.output, call.weight};
  a.quads = Divisor(size.c / kQuad);
  a.slices = Divisor(lesser<unsigned>(std::bit_ceil(unsigned(ceil_div(plan.splits, 2 * kInFlight))), kWarps));
  a.taps = Raster::of({int(size.z), int(size.y), int(size.x)});
  a.all_taps = Divisor(a.taps.count);
  a.items = size.n * a.taps.count * a.quads.value;
  a.splits = plan.splits;
  a.overhangs = plan.overhangs;
  const int64_t starts = stride.n | stride.z | stride.y | stride.x | reinterpret_cast<int64_t>(call.weight) / 2;
  a.vectors = stride.c == 1 && starts % kQuad == 0;
  const LaunchShape shape{ceil_div<int64_t>(a.items, kWarps / a.slices.value * kWarp), kWarps * kWarp};
  launch(problem.dtype == Dtype::kFloat16 ? reduce_splits<__half> : reduce_splits<__nv_bfloat16>, shape, call, a);
}

}  // namespace vk::sm90
