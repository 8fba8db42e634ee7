// Linear layers at batch 1. A block reads a few rows of weights from end to end, in the order in which they lie
// in DRAM. One multiply-add per weight needs no tensor cores, and is full fp32 as it stands.
#include "common/epilogue.h"
#include "common/launch.cuh"
#include "sm90/numbers.cuh"
#include "sm90/preload.cuh"
#include "sm90/ptx.cuh"

namespace vk::sm90 {
namespace {

constexpr int kMaxWarps = 8, kMostOutputs = 4, kResidentWarps = 24, kLoadsInFlight = 8;
constexpr int kMostSpreadBlocks = 8;  // for each multiprocessor: more than this spread by themselves

struct MatvecArguments {
  const uint4 *input, *weight;
  Epilogue<float> epilogue;
  int64_t weight_stride;  // in vectors
  int outputs, vectors;
  bool keep_weights;
  Preload preload;
};

template <typename T>
__device__ __forceinline__ float dot(uint4 a, uint4 b) {
  T left[kPerVector<T>], right[kPerVector<T>];
  memcpy(left, &a, sizeof a);
  memcpy(right, &b, sizeof b);
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kPerVector<T>; ++i) sum += static_cast<float>(left[i]) * static_cast<float>(right[i]);
  return sum;
}

// A load past the row's end takes the last vector again. Behind a condition, loads would wait for each other.
template <typename T, int kOutputs>
__device__ __forceinline__ void accumulate(float (&sums)[kOutputs], const MatvecArguments& a, int first_output) {
  constexpr int kDepth = kLoadsInFlight / kOutputs;
  const uint64_t policy = l2_policy(a.keep_weights);
  const uint4* rows[kOutputs];
#pragma unroll
  for (int o = 0; o < kOutputs; ++o) rows[o] = a.weight + min(first_output + o, a.outputs - 1) * a.weight_stride;
#pragma unroll 1
  for (int first = threadIdx.x; first < a.vectors; first += kDepth * blockDim.x) {
    uint4 w[kDepth][kOutputs], x[kDepth];
#pragma unroll
    for (int step = 0; step < kDepth; ++step) {
      const int at = min(first + step * blockDim.x, a.vectors - 1);
#pragma unroll
      for (int o = 0; o < kOutputs; ++o) w[step][o] = load_once(rows[o] + at, policy);
      x[step] = a.input[at];
    }
#pragma unroll
    for (int step = 0; step < kDepth; ++step) {
#pragma unroll
      for (int o = 0; o < kOutputs; ++o) {
        const float term = dot<T>(x[step], w[step][o]);
        sums[o] += first + step * blockDim.x < a.vectors ? term : 0;
      }
    }
  }
}

template <typename T, int kOutputs>
__global__ void __launch_bounds__(kMaxWarps* kWarp, 2) matvec(const __grid_constant__ MatvecArguments a) {
  extern __shared__ float partial[][kMostOutputs];  // by warp
  const int first_output = blockIdx.x * kOutputs, output = first_output + threadIdx.x;
  const bool writes = threadIdx.x < kOutputs && output < a.outputs;

  if (writes) a.preload.start(output, l2_policy(a.keep_weights));
  await_previous_kernel();
  const Epilogue<T> epilogue = a.epilogue.as<T>();
  const uint32_t bias = writes ? epilogue.fetch_bias(output) : 0;
  float sums[kOutputs] = {};
  accumulate<T>(sums, a, first_output);
#pragma unroll
  for (int o = 0; o < kOutputs; ++o) {
#pragma unroll
    for (int distance = kWarp / 2; distance > 0; distance /= 2) sums[o] += __shfl_xor_sync(~0u, sums[o], distance);
    if (lane_index() == 0) partial[threadIdx.x / kWarp][o] = sums[o];
  }
  __syncthreads();

  if (!writes) return;
  float sum = 0;
  for (int warp = 0; warp < blockDim.x / kWarp; ++warp) sum += partial[warp][threadIdx.x];
  epilogue.store(output, epilogue.apply(sum, epilogue.channel(output, bias)));
}

template <typename T, int kOutputs>
void launch_blocks(const MatvecArguments& a, int warps, const Call& call) {
  constexpr int kPartialBytes = kMaxWarps * kMostOutputs * sizeof(float);
  const int blocks = ceil_div(a.outputs, kOutputs);
  const bool few = blocks <= kMostSpreadBlocks * multiprocessors(call.device);
  const int bytes = few ? spreading_bytes(blocks, kPartialBytes, call.device) : kPartialBytes;
  launch<matvec<T, kOutputs>, Start::kOverlapped>({blocks, warps * kWarp, bytes}, call, a);
}

template <typename T>
void launch_matvec(const MatvecPlan& plan, const Problem& p, const Call& call) {
  const MatvecArguments a{.input = static_cast<const uint4*>(call.input),
                          .weight = static_cast<const uint4*>(call.weight),
                          .epilogue = Epilogue<float>::of(p, call),
                          .weight_stride = p.weight.stride.n / kPerVector<T>,
                          .outputs = int(p.weight.size.n),
                          .vectors = int(p.weight.size.c / kPerVector<T>),
                          .keep_weights = p.weight.size.n * p.weight.size.c * sizeof(T) <= kMostKeptBytes,
                          .preload = Preload::of(p, call, sizeof(T), kResidentWarps / plan.warps * plan.outputs)};
  if (plan.outputs == 1) return launch_blocks<T, 1>(a, plan.warps, call);
  if (plan.outputs == 2) return launch_blocks<T, 2>(a, plan.warps, call);
  launch_blocks<T, kMostOutputs>(a, plan.warps, call);
}

}  // namespace

void run_matvec(const MatvecPlan& plan, const Problem& problem, const Call& call) {
  with_float_dtype(problem.dtype, [&]<typename T>() { launch_matvec<T>(plan, problem, call); });
}

}  // namespace vk::sm90
