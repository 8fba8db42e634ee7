// What every kernel is told about one call. vggkernels/planning/problem.py holds the same description.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define VK_PORTABLE __host__ __device__ __forceinline__
#else
#define VK_PORTABLE inline
#endif

namespace vk {

enum class Dtype { kFloat16, kBfloat16, kFloat32, kFloat64 };

// How products are formed. kSplit rebuilds full fp32 from a TF32 product and two corrections.
enum class Math { kFloat16, kBfloat16, kTf32, kSplit };

// Four numbers in PyTorch's order. For weights, n is the output channel and c the input channel.
struct Dims {
  int64_t n, c, y, x;
};

struct Pair {
  int64_t y, x;
};

// A position, an extent or a set of steps over images, rows and columns.
struct Pixels {
  int n, y, x;
};

struct Layout {
  Dims size, stride;  // strides count elements

  VK_PORTABLE int64_t offset(int64_t n, int64_t c, int64_t y, int64_t x) const {
    return n * stride.n + c * stride.c + y * stride.y + x * stride.x;
  }
};

// A convolution with its epilogue. A linear layer is a 1x1 filter over one row of pixels.
struct Problem {
  Dtype dtype;
  Layout input, weight, output;  // the output's size is after pooling
  Pair stride, padding, dilation;
  int64_t groups;
  int64_t bias_stride;
  int pool;  // side of the max-pool window; 1 for none
  bool relu;
};

constexpr int kHost = -1;
constexpr int kWarp = 32, kVectorBytes = 16;

// What changes from call to call.
struct Call {
  void* input;
  void* weight;
  void* bias;  // may be null
  void* output;
  void* workspace;
  int device;  // a CUDA device, or kHost
  void* stream;
  bool overlap;  // let a Hopper kernel start while the kernel before it drains
  int host_threads;
};

template <typename T>
VK_PORTABLE constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <typename T>
VK_PORTABLE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

// A maximum that keeps NaN, as PyTorch's ReLU and max-pool do. fmax drops it.
template <typename T>
VK_PORTABLE T max_keeping_nan(T a, T b) {
  return a < b || b != b ? b : a;
}

}  // namespace vk
