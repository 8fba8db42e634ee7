#include <array>

#include "sm80/gather/block.cuh"
#include "sm80/gather/parts.h"

namespace vk::gather {
namespace {

constexpr int kDimensions = 6;
constexpr int kMostGroups = 32;            // that share the parts of one element. A group reads at least a sector
constexpr int kEnoughThreads = 128 << 10;  // to keep a large card's memory busy

struct Dimension {
  Divisor size;
  uint32_t output, residual, part, channel;  // steps
  int index;                                 // among n, c, group, z, y, x
};

// The result's dimensions, innermost first.
std::array<Dimension, kDimensions> dimensions_of(const Matrix& m, const Steps& part = {}) {
  std::array<Dimension, kDimensions> all = {
      {{Divisor(m.size.n), m.steps.n, m.residual.n, part.n, 0, 0},
       {Divisor(m.size.c), m.steps.c, m.residual.c, part.c, 1, 1},
       {Divisor(m.groups), m.steps.group, m.residual.group, part.group, uint32_t(m.size.c), 2}}};
  for (int i = 0; i < kAxes; ++i) {
    all[3 + i] = {Divisor(along(m.size, i)), m.steps.axis[i], m.residual.axis[i], part.axis[i], 0, 3 + i};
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
  Divisor group;  // threads side by side, each with an element of its own
};

struct Offsets {
  int output, residual, part, channel;
};

__device__ __forceinline__ Offsets locate(const Dimension (&dimensions)[kDimensions], int element) {
  Offsets at = {};
#pragma unroll
  for (const Dimension& dimension : dimensions) {
    const int digit = dimension.size.take(element);
    at.output += digit * dimension.output, at.residual += digit * dimension.residual;
    at.part += digit * dimension.part, at.channel += digit * dimension.channel;
  }
  return at;
}

template <typename T>
__global__ void __launch_bounds__(kThreads) sum_parts(const __grid_constant__ Arguments<T> a) {
  constexpr int kInFlight = 8;
  const int group = a.group.quotient(threadIdx.x), groups = a.group.quotient(kThreads);
  const int element = blockIdx.x * a.group.value + a.group.remainder(threadIdx.x);
  const Offsets at = locate(a.dimensions, element);
  float sum = 0;
  await_previous_kernel_alone();
#pragma unroll 1
  for (int first = group; first < a.splits && element < a.elements; first += kInFlight * groups) {
    float run = 0;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int64_t split = first + i * groups;
      run += split < a.splits ? a.parts[split * a.elements + at.part] : 0;
    }
    sum += run;
  }
  float* sums = reinterpret_cast<float*>(sm80::shared_memory());
  sums[threadIdx.x] = sum;
  __syncthreads();
  if (group != 0 || element >= a.elements) return;
  for (int other = 1; other < groups; ++other) sum += sums[other * a.group.value + threadIdx.x];
  a.epilogue.store(at.output, a.epilogue.finish(sum, a.epilogue.channel(at.channel), a.epilogue.residual(at.residual)));
}

}  // namespace

Matrix part_of(const Matrix& result, Innermost innermost) {
  auto dimensions = dimensions_of(result);
  const auto comes_first = [&](const Dimension& d) {
    return innermost != Innermost::kAsResult && d.index == int(innermost);
  };
  std::ranges::stable_partition(dimensions, comes_first);
  uint32_t steps[kDimensions], step = 1;
  for (const Dimension& dimension : dimensions) {
    steps[dimension.index] = dimension.size.value == 1 ? 0 : step;
    step *= dimension.size.value;
  }
  return {result.size, result.groups, {steps[0], steps[1], steps[2], {steps[3], steps[4], steps[5]}}, {}};
}

template <typename T>
void add_parts(const Matrix& result, const Matrix& part, const Epilogue<T>& epilogue, int splits, const Call& call) {
  const int64_t elements = result.elements();
  int groups = 1;
  while (groups < kMostGroups && 8 * groups < splits && groups * elements < kEnoughThreads) groups *= 2;
  Arguments<T> a = {
      {}, epilogue, static_cast<const float*>(call.workspace), int(elements), splits, Divisor(kThreads / groups)};
  std::ranges::copy(dimensions_of(result, part.steps), a.dimensions);
  launch<sum_parts<T>, Start::kOverlapped>({ceil_div<int64_t>(elements, a.group.value), kThreads, kThreads * sizeof(float)}, call, a);
}

template void add_parts(const Matrix&, const Matrix&, const Epilogue<__half>&, int, const Call&);
template void add_parts(const Matrix&, const Matrix&, const Epilogue<__nv_bfloat16>&, int, const Call&);
template void add_parts(const Matrix&, const Matrix&, const Epilogue<float>&, int, const Call&);

}  // namespace vk::gather
