#include <array>

#include "gather/block.cuh"
#include "gather/parts.h"

namespace vk::gather {
namespace {

constexpr int kDimensions = 6;
constexpr int kMostTeams = 32;             // that share the parts of one element. A team reads at least a sector
constexpr int kEnoughThreads = 128 << 10;  // to keep a large card's memory busy

struct Dimension {
  Divisor size;
  uint32_t output, residual, channel;  // steps
  int index;                           // among n, c, group, z, y, x
};

// The result's dimensions, innermost first.
std::array<Dimension, kDimensions> dimensions_of(const Matrix& m) {
  std::array<Dimension, kDimensions> all = {
      {{Divisor::of(m.size.n), m.steps.n, m.residual.n, 0, 0},
       {Divisor::of(m.size.c), m.steps.c, m.residual.c, 1, 1},
       {Divisor::of(m.groups), m.steps.group, m.residual.group, uint32_t(m.size.c), 2}}};
  for (int i = 0; i < kAxes; ++i) {
    all[3 + i] = {Divisor::of(along(m.size, i)), m.steps.axis[i], m.residual.axis[i], 0, 3 + i};
  }
  std::ranges::sort(all, {}, [](const Dimension& d) { return std::pair(std::abs(int(d.output)), d.index); });
  return all;
}

template <typename T>
struct Arguments {
  Dimension dimensions[kDimensions];
  Epilogue<T> epilogue;
  const float* parts;
  int elements, splits;
  Divisor team;  // threads side by side, each with an element of its own
};

template <typename T>
__device__ __forceinline__ void finish(const Arguments<T>& a, int element, float sum) {
  uint32_t output = 0, residual = 0, channel = 0;
#pragma unroll
  for (const Dimension& dimension : a.dimensions) {
    const int digit = take_digit(element, dimension.size);
    output += digit * dimension.output, residual += digit * dimension.residual, channel += digit * dimension.channel;
  }
  a.epilogue.store(int(output),
                   a.epilogue.finish(sum, a.epilogue.channel(channel), a.epilogue.residual(int(residual))));
}

template <typename T>
__global__ void __launch_bounds__(kThreads) sum_parts(const __grid_constant__ Arguments<T> a) {
  constexpr int kInFlight = 8;
  const int team = a.team.quotient(threadIdx.x), teams = a.team.quotient(kThreads);
  const int element = blockIdx.x * a.team.value + a.team.remainder(threadIdx.x);
  float sum = 0;
  await_earlier_kernels();
#pragma unroll 1
  for (int first = team; first < a.splits && element < a.elements; first += kInFlight * teams) {
    float run = 0;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int64_t split = first + i * teams;
      run += split < a.splits ? a.parts[split * a.elements + element] : 0;
    }
    sum += run;
  }
  float* sums = reinterpret_cast<float*>(portable::shared_memory());
  sums[threadIdx.x] = sum;
  __syncthreads();
  if (team != 0 || element >= a.elements) return;
  for (int other = 1; other < teams; ++other) sum += sums[other * a.team.value + threadIdx.x];
  finish(a, element, sum);
}

}  // namespace

Matrix part_of(const Matrix& result) {
  uint32_t steps[kDimensions], step = 1;
  for (const Dimension& dimension : dimensions_of(result)) {
    steps[dimension.index] = dimension.size.value == 1 ? 0 : step;
    step *= dimension.size.value;
  }
  return {result.size, result.groups, {steps[0], steps[1], steps[2], {steps[3], steps[4], steps[5]}}, {}};
}

template <typename T>
void add_parts(const Matrix& result, const Epilogue<T>& epilogue, int splits, const Call& call) {
  const int64_t elements = result.elements();
  int teams = 1;
  while (teams < kMostTeams && 8 * teams < splits && teams * elements < kEnoughThreads) teams *= 2;
  Arguments<T> a = {
      {}, epilogue, static_cast<const float*>(call.workspace), int(elements), splits, Divisor::of(kThreads / teams)};
  std::ranges::copy(dimensions_of(result), a.dimensions);
  launch<sum_parts<T>>(ceil_div<int64_t>(elements, a.team.value), kThreads, kThreads * sizeof(float), call, a);
}

template void add_parts(const Matrix&, const Epilogue<__half>&, int, const Call&);
template void add_parts(const Matrix&, const Epilogue<__nv_bfloat16>&, int, const Call&);
template void add_parts(const Matrix&, const Epilogue<float>&, int, const Call&);

}  // namespace vk::gather
