// Linear layers at small batch, where reading the weights is all the work.
//
// Weights go from DRAM straight into mma fragments. A dot product does not care in which order it visits
// its terms, so each lane takes 16 adjacent bytes of both operands and nothing is shuffled. A block owns
// 16 rows and a few outputs; its warps divide the input channels and add up in a fixed order.
#include "hopper/launch.cuh"
#include "hopper/numbers.cuh"
#include "hopper/ptx.cuh"

namespace vk::hopper {
namespace {

constexpr int kMaxWarps = 16, kRows = 16, kOctet = 8;
constexpr int kLanesPerRow = 4;

struct StreamArguments {
  const uint4 *input, *weight;
  const void* bias;
  void* output;
  int64_t input_stride, weight_stride;  // in vectors
  int64_t bias_stride;
  int rows, outputs, vectors, row_blocks;
  bool relu;
  int mode;
};

// Weights are read once, so they should not push the input out of L1.
__device__ __forceinline__ uint4 load_once(const uint4* address, int mode) {
  uint4 v;
  if (mode & 2)
    asm volatile("ld.global.L1::no_allocate.L2::256B.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(address));
  else if (mode & 4)
    asm volatile("ld.global.cs.L2::128B.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(address));
  else
    asm volatile("ld.global.L1::no_allocate.L2::128B.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(address));
  return v;
}

#define VK_MMA(shape_and_types)                                                                              \
  asm("mma.sync.aligned." shape_and_types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                                       \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))

template <Math kMath>
__device__ __forceinline__ void mma(float (&d)[4], uint4 a, uint2 b) {
  if constexpr (kMath == Math::kFloat16) {
    VK_MMA("m16n8k16.row.col.f32.f16.f16.f32");
  } else if constexpr (kMath == Math::kBfloat16) {
    VK_MMA("m16n8k16.row.col.f32.bf16.bf16.f32");
  } else {
    VK_MMA("m16n8k8.row.col.f32.tf32.tf32.f32");
  }
}

// Sixteen bytes of an operand. For fp32, `high` is rounded to TF32 and `low` is what that left over.
template <Math kMath>
struct Fragment {
  uint4 high, low;

  __device__ __forceinline__ explicit Fragment(uint4 bits) : high(bits), low{} {
    if constexpr (sizeof(Element<kMath>) == 4) {
      split(high.x, low.x), split(high.y, low.y), split(high.z, low.z), split(high.w, low.w);
    }
  }

  static __device__ __forceinline__ void split(uint32_t& bits, uint32_t& rest) {
    const float value = __uint_as_float(bits), rounded = round_tf32(value);
    bits = __float_as_uint(rounded), rest = __float_as_uint(value - rounded);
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

template <Math kMath, int kOctets, int kDepth>
__device__ __forceinline__ void accumulate(Sums<kMath> (&sums)[kOctets], const StreamArguments& a, int first_row,
                                           int first_output) {
  const int line = lane_index() / kLanesPerRow, warps = blockDim.x / kWarp;
  const int top_end = first_row + line < a.rows ? a.vectors : 0;
  const int bottom_end = first_row + line + kOctet < a.rows ? a.vectors : 0;
  const uint4 *top = a.input + (first_row + line) * a.input_stride, *bottom = top + kOctet * a.input_stride;
  const uint4* weights[kOctets];
#pragma unroll
  for (int o = 0; o < kOctets; ++o) {
    weights[o] = a.weight + min(first_output + o * kOctet + line, a.outputs - 1) * a.weight_stride;
  }
  const int inner = a.mode & 1 ? kLanesPerRow : warps * kLanesPerRow;
  const int start = warp_index() * (a.mode & 1 ? kDepth : 1) * kLanesPerRow;
  await_previous_kernel();
#pragma unroll 1
  for (int first = start; first < a.vectors; first += warps * kDepth * kLanesPerRow) {
    uint4 w[kDepth][kOctets] = {}, x[kDepth][2] = {};
#pragma unroll
    for (int step = 0; step < kDepth; ++step) {
      const int at = first + step * inner + lane_index() % kLanesPerRow;
#pragma unroll
      for (int o = 0; o < kOctets; ++o) {
        if (at < a.vectors) w[step][o] = load_once(weights[o] + at, a.mode);
      }
    }
#pragma unroll
    for (int step = 0; step < kDepth; ++step) {
      const int at = first + step * inner + lane_index() % kLanesPerRow;
      if (at < top_end) x[step][0] = top[at];
      if (at < bottom_end) x[step][1] = bottom[at];
    }
#pragma unroll
    for (int step = 0; step < kDepth; ++step) {
      const Fragment<kMath> upper(x[step][0]), lower(x[step][1]);
#pragma unroll
      for (int o = 0; o < kOctets; ++o) sums[o].add(upper, lower, Fragment<kMath>(w[step][o]));
    }
  }
}

template <Math kMath, int kOctets, int kDepth>
__global__ void __launch_bounds__(kMaxWarps* kWarp, 1) stream(const __grid_constant__ StreamArguments a) {
  using T = Element<kMath>;
  constexpr int kOutputs = kOctets * kOctet;
  __shared__ float partial[kMaxWarps][kRows][kOutputs];
  const int first_row = blockIdx.x % a.row_blocks * kRows, first_output = blockIdx.x / a.row_blocks * kOutputs;
  const int output = first_output + threadIdx.x % kOutputs, warps = blockDim.x / kWarp;

  await_previous_kernel();
  T bias = {};
  if (a.bias != nullptr && output < a.outputs) bias = static_cast<const T*>(a.bias)[output * a.bias_stride];
  Sums<kMath> sums[kOctets];
  accumulate<kMath, kOctets, kDepth>(sums, a, first_row, first_output);
#pragma unroll
  for (int i = 0; i < 4 * kOctets; ++i) {
    const int row = lane_index() / 4 + i / 2 % 2 * kOctet, column = i / 4 * kOctet + lane_index() % 4 * 2 + i % 2;
    partial[threadIdx.x / kWarp][row][column] = sums[i / 4].result(i % 4);
  }
  __syncthreads();

  if (output >= a.outputs) return;
  for (int row = threadIdx.x / kOutputs; row < min(kRows, a.rows - first_row); row += blockDim.x / kOutputs) {
    float sum = 0;
#pragma unroll 4
    for (int warp = 0; warp < warps; ++warp) sum += partial[warp][row][threadIdx.x % kOutputs];
    sum += static_cast<float>(bias);
    static_cast<T*>(a.output)[int64_t{first_row + row} * a.outputs + output] = a.relu ? max_keeping_nan(sum, 0.f) : sum;
  }
}

template <Math kMath>
void launch_stream(const StreamPlan& plan, const Problem& p, const Call& call) {
  constexpr int kPerVector = kVectorBytes / sizeof(Element<kMath>);
  StreamArguments a;
  a.input = static_cast<const uint4*>(call.input);
  a.weight = static_cast<const uint4*>(call.weight);
  a.bias = call.bias;
  a.output = call.output;
  a.input_stride = p.input.stride.x / kPerVector;
  a.weight_stride = p.weight.stride.n / kPerVector;
  a.bias_stride = p.bias_stride;
  a.rows = p.input.size.x;
  a.outputs = p.weight.size.n;
  a.vectors = p.input.size.c / kPerVector;
  a.row_blocks = ceil_div(a.rows, kRows);
  a.relu = p.relu;
  a.mode = plan.mode;
  const auto kernel = plan.octets == 1   ? (plan.depth == 8 ? stream<kMath, 1, 8> : stream<kMath, 1, 4>)
                      : plan.octets == 2 ? stream<kMath, 2, 4>
                                         : stream<kMath, 4, 2>;
  launch(kernel, {int64_t{a.row_blocks} * ceil_div(a.outputs, plan.octets * kOctet), plan.warps * kWarp}, call, a);
}

}  // namespace

void run_stream(const StreamPlan& plan, const Problem& problem, const Call& call) {
  const DeviceScope scope(call.device);
  with_math(plan.math, [&](auto math) { launch_stream<math.value>(plan, problem, call); });
}

}  // namespace vk::hopper
