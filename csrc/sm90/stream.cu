// Linear layers at small batch, where reading the weights is all the work.
//
// Weights go from DRAM straight into mma fragments. A dot product does not care in which order it visits
// its terms, so each lane takes 16 adjacent bytes of both operands and nothing is shuffled. A block owns
// 16 rows and a few outputs; its warps divide the input channels and add up in a fixed order.
#include "common/epilogue.h"
#include "common/launch.cuh"
#include "sm80/mma.cuh"
#include "sm90/numbers.cuh"
#include "sm90/preload.cuh"
#include "sm90/ptx.cuh"

namespace vk::sm90 {
namespace {

constexpr int kMaxWarps = 16, kRows = 16, kOctet = 8;
constexpr int kLanesPerRow = 4, kLoadsInFlight = 8;
constexpr int kMostDepth = 4;  // steps of a trip: with more, its loads outgrow the registers and wait for each other

struct StreamArguments {
  const uint4 *input, *weight;
  Epilogue<float> epilogue;
  int64_t input_stride, weight_stride;  // in vectors
  int rows, outputs, vectors, row_blocks;
  bool keep_weights;
  Preload preload;
};

// Sixteen bytes of an operand, as the tensor cores take them.
template <Math kMath>
struct Fragment {
  uint4 high, low = {};

  __device__ __forceinline__ explicit Fragment(uint4 bits) : high(bits) {
    convert(high.x, low.x), convert(high.y, low.y), convert(high.z, low.z), convert(high.w, low.w);
  }

  static __device__ __forceinline__ void convert(uint32_t& bits, uint32_t& rest) {
    if constexpr (kMath == Math::kTf32) {
      bits = round_tf32(bits);
    } else if constexpr (kMath == Math::kSplit) {
      const Split value(bits);
      bits = __float_as_uint(value.high), rest = __float_as_uint(value.low);
    }
  }
};

// A 16 x 8 tile of sums. Full fp32 keeps its corrections apart, and moves short runs out of the tensor
// cores' truncating accumulator.
template <Math kMath>
struct Sums {
  float run[4] = {}, total[4] = {}, corrections[4] = {};

  static __device__ __forceinline__ void multiply(float (&d)[4], uint4 top, uint4 bottom, uint4 weight) {
    mma<kMath>(d, {top.x, bottom.x, top.y, bottom.y}, {weight.x, weight.y});
    mma<kMath>(d, {top.z, bottom.z, top.w, bottom.w}, {weight.z, weight.w});
  }

  __device__ __forceinline__ void add(const Fragment<kMath>& top, const Fragment<kMath>& bottom,
                                      const Fragment<kMath>& weight) {
    multiply(run, top.high, bottom.high, weight.high);
    if constexpr (kMath == Math::kSplit) {
      multiply(corrections, top.low, bottom.low, weight.high);
      multiply(corrections, top.high, bottom.high, weight.low);
#pragma unroll
      for (int i = 0; i < 4; ++i) total[i] += run[i], run[i] = 0;
    }
  }

  // An infinite operand makes the corrections NaN, and the total is then the whole answer.
  __device__ __forceinline__ float result(int i) const {
    if constexpr (kMath != Math::kSplit) return run[i];
    return isfinite(total[i]) ? total[i] + corrections[i] : total[i];
  }
};

// The rows that a lane reads. In place of one beyond the last it takes the last again, and drops that sum.
template <int kOctets>
struct Rows {
  const uint4 *top, *bottom, *weights[kOctets];
  uint64_t policy;

  __device__ __forceinline__ Rows(const StreamArguments& a, int first_row, int first_output) {
    const int line = lane_index() / kLanesPerRow, row = first_row + line;
    top = a.input + min(row, a.rows - 1) * a.input_stride;
    bottom = a.input + min(row + kOctet, a.rows - 1) * a.input_stride;
    policy = l2_policy(a.keep_weights);
#pragma unroll
    for (int o = 0; o < kOctets; ++o) {
      weights[o] = a.weight + min(first_output + o * kOctet + line, a.outputs - 1) * a.weight_stride;
    }
  }
};

// All loads go out before the first is used. Only a row's last trip has to look for its `end`.
template <int kDepth, bool kLast, Math kMath, int kOctets>
__device__ __forceinline__ void trip(Sums<kMath> (&sums)[kOctets], const Rows<kOctets>& rows, int first, int end) {
  uint4 w[kDepth][kOctets] = {}, x[kDepth][2] = {};
  first += lane_index() % kLanesPerRow;
#pragma unroll
  for (int step = 0; step < kDepth; ++step) {
    const int at = step * kLanesPerRow;
#pragma unroll
    for (int o = 0; o < kOctets; ++o) {
      if (!kLast || first + at < end) w[step][o] = load_once(rows.weights[o] + first + at, rows.policy);
    }
  }
#pragma unroll
  for (int step = 0; step < kDepth; ++step) {
    const int at = step * kLanesPerRow;
    const bool inside = !kLast || first + at < end;
    if (inside) x[step][0] = (rows.top + first)[at];
    if (inside) x[step][1] = (rows.bottom + first)[at];
  }
#pragma unroll
  for (int step = 0; step < kDepth; ++step) {
    const Fragment<kMath> upper(x[step][0]), lower(x[step][1]);
#pragma unroll
    for (int o = 0; o < kOctets; ++o) sums[o].add(upper, lower, Fragment<kMath>(w[step][o]));
  }
}

template <Math kMath, int kOctets>
__device__ __forceinline__ void accumulate(Sums<kMath> (&sums)[kOctets], const StreamArguments& a, int first_row,
                                           int first_output) {
  constexpr int kDepth = lesser(kLoadsInFlight / kOctets, kMostDepth), kTrip = kDepth * kLanesPerRow;
  const Rows<kOctets> rows(a, first_row, first_output);
  const int warps = blockDim.x / kWarp;
  int first = warp_index() * kTrip;
#pragma unroll 1
  for (; first + kTrip <= a.vectors; first += warps * kTrip) trip<kDepth, false>(sums, rows, first, a.vectors);
  if (first < a.vectors) trip<kDepth, true>(sums, rows, first, a.vectors);
}

template <Math kMath, int kOctets>
__global__ void __launch_bounds__(kMaxWarps* kWarp, 1) stream(const __grid_constant__ StreamArguments a) {
  using T = Element<kMath>;
  constexpr int kOutputs = kOctets * kOctet;
  __shared__ float partial[kMaxWarps][kRows][kOutputs];
  const int first_row = blockIdx.x % a.row_blocks * kRows, first_output = blockIdx.x / a.row_blocks * kOutputs;
  const int output = first_output + threadIdx.x % kOutputs, warps = blockDim.x / kWarp;

  if (threadIdx.x < kOutputs && first_row == 0) a.preload.start(output, l2_policy(a.keep_weights));
  await_previous_kernel();
  const Epilogue<T> epilogue = a.epilogue.as<T>();
  const uint32_t bias = output < a.outputs ? epilogue.fetch_bias(output) : 0;
  Sums<kMath> sums[kOctets];
  accumulate(sums, a, first_row, first_output);
#pragma unroll
  for (int i = 0; i < 4 * kOctets; ++i) {
    const int row = lane_index() / 4 + i / 2 % 2 * kOctet, column = i / 4 * kOctet + lane_index() % 4 * 2 + i % 2;
    partial[threadIdx.x / kWarp][row][column] = sums[i / 4].result(i % 4);
  }
  __syncthreads();

  if (output >= a.outputs) return;
  const auto channel = epilogue.channel(output, bias);
#pragma unroll 1
  for (int row = threadIdx.x / kOutputs; row < min(kRows, a.rows - first_row); row += blockDim.x / kOutputs) {
    float sum = 0;
#pragma unroll 4
    for (int warp = 0; warp < warps; ++warp) sum += partial[warp][row][threadIdx.x % kOutputs];
    epilogue.store(int64_t{first_row + row} * a.outputs + output, epilogue.apply(sum, channel));
  }
}

template <Math kMath>
void launch_stream(const StreamPlan& plan, const Problem& p, const Call& call) {
  using T = Element<kMath>;
  StreamArguments a;
  a.input = static_cast<const uint4*>(call.input);
  a.weight = static_cast<const uint4*>(call.weight);
  a.epilogue = Epilogue<float>::of(p, call);
  a.input_stride = p.input.stride.x / kPerVector<T>;
  a.weight_stride = p.weight.stride.n / kPerVector<T>;
  a.rows = p.input.size.x;
  a.outputs = p.weight.size.n;
  a.vectors = p.input.size.c / kPerVector<T>;
  a.row_blocks = ceil_div(a.rows, kRows);
  a.keep_weights = a.row_blocks > 1 || p.weight.size.n * p.weight.size.c * sizeof(T) <= kMostKeptBytes;
  a.preload = Preload::of(p, call, sizeof(T), ceil_div(kMaxWarps / plan.warps * plan.outputs, a.row_blocks));
  const LaunchShape shape{int64_t{a.row_blocks} * ceil_div(a.outputs, plan.outputs), plan.warps * kWarp};
  if (plan.outputs == kOctet) return launch<stream<kMath, 1>, Start::kOverlapped>(shape, call, a);
  if (plan.outputs == 2 * kOctet) return launch<stream<kMath, 2>, Start::kOverlapped>(shape, call, a);
  launch<stream<kMath, 4>, Start::kOverlapped>(shape, call, a);
}

}  // namespace

void run_stream(const StreamPlan& plan, const Problem& problem, const Call& call) {
  with_math(plan.math, [&](auto math) { launch_stream<math.value>(plan, problem, call); });
}

}  // namespace vk::sm90
