// Calibration knows how much work a round of each kernel is. Results are stored, so that no code is dead.
#include "common/launch.cuh"
#include "sm80/mma.cuh"
#include "study/microbench.h"

namespace vk {
namespace {

constexpr int kInFlight = 8;  // independent loads or sums of each thread

__device__ __forceinline__ int64_t thread_index() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

// Each load finds the index of the next. The walk resumes where the last launch left it, and reports its cycles.
__global__ void chase(const uint32_t* links, uint32_t* state, MicrobenchPlan plan) {
  const long long start = clock64();
  uint32_t at = state[0];
  for (int round = 0; round < plan.rounds; ++round) at = __ldca(links + at);
  state[0] = at;
  state[1] = clock64() - start;
}

// Reads the whole input in each round, past L1. Its size is a multiple of what the grid has in flight.
__global__ void read(const uint32_t* input, uint32_t* output, MicrobenchPlan plan) {
  const int64_t grid = int64_t{gridDim.x} * blockDim.x;
  uint32_t folded = 0;
  for (int round = 0; round < plan.rounds; ++round) {
    for (int64_t at = thread_index(); at < plan.vectors; at += kInFlight * grid) {
      uint4 values[kInFlight];
      for (int i = 0; i < kInFlight; ++i) values[i] = __ldcg(reinterpret_cast<const uint4*>(input) + at + i * grid);
      for (const uint4& value : values) folded += value.x ^ value.y ^ value.z ^ value.w;
    }
  }
  output[thread_index()] = folded;
}

// Every lane of a warp reads the same word of a different line, all from L1, as the study's kernels do.
__global__ void scatter(const uint32_t* input, uint32_t* output, MicrobenchPlan plan) {
  constexpr int kLineWords = 32;
  const uint32_t* line = input + threadIdx.x % kWarp * kLineWords;
  uint32_t sum = 0;
  for (int round = 0; round < plan.rounds; ++round) {
    for (int i = 0; i < kInFlight; ++i) sum += __ldca(line + (round * kInFlight + i) % kLineWords);
  }
  output[thread_index()] = sum;
}

__global__ void multiply_add(const uint32_t* input, uint32_t* output, MicrobenchPlan plan) {
  const float factor = __uint_as_float(input[threadIdx.x]);
  float sums[kInFlight], total = 0;
  for (int i = 0; i < kInFlight; ++i) sums[i] = i;
#pragma unroll 32
  for (int round = 0; round < plan.rounds; ++round) {
    for (float& sum : sums) sum = fmaf(sum, factor, 1.0f);
  }
  for (const float sum : sums) total += sum;
  output[thread_index()] = __float_as_uint(total);
}

__global__ void multiply_tiles(const uint32_t* input, uint32_t* output, MicrobenchPlan plan) {
  const uint4 a = reinterpret_cast<const uint4*>(input)[threadIdx.x];
  float sums[kInFlight][4], total = 0;
  for (int i = 0; i < kInFlight * 4; ++i) sums[i / 4][i % 4] = i;
#pragma unroll 8
  for (int round = 0; round < plan.rounds; ++round) {
    for (auto& sum : sums) mma<Math::kFloat16>(sum, a, {a.w, a.y});
  }
  for (const auto& sum : sums) total += sum[0] + sum[1] + sum[2] + sum[3];
  output[thread_index()] = __float_as_uint(total);
}

template <auto kKernel>
void run(const MicrobenchPlan& plan, const Call& call) {
  launch<kKernel>({plan.blocks, plan.threads}, call, static_cast<const uint32_t*>(call.input),
                  static_cast<uint32_t*>(call.output), plan);
}

}  // namespace

void run_microbench(const MicrobenchPlan& plan, const Call& call) {
  constexpr decltype(&run<chase>) kRuns[] = {run<chase>, run<read>, run<scatter>, run<multiply_add>,
                                             run<multiply_tiles>};
  kRuns[int(plan.kind)](plan, call);
}

}  // namespace vk
