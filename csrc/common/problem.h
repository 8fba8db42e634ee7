// What every kernel is told about one call. vggkernels/planner/problem.py holds the same description.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define VK_PORTABLE __host__ __device__ __forceinline__
#else
#define VK_PORTABLE inline
#endif

#ifdef __CUDA_ARCH__
#define VK_UNROLL _Pragma("unroll")
#define VK_ROLLED _Pragma("unroll 1")
#else
#define VK_UNROLL
#define VK_ROLLED
#endif

// A loop over a register array, which must be unrolled.
#define VK_EACH(index, count) \
  VK_UNROLL                   \
  for (int index = 0; index < (count); ++index)

namespace vk {

// The last two are narrow: e4m3 and int8. Only the tiled kernel multiplies them.
enum class Dtype { kFloat16, kBfloat16, kFloat32, kFloat64, kFloat8, kInt8 };

constexpr int element_bytes(Dtype dtype) {
  return dtype >= Dtype::kFloat8 ? 1 : dtype == Dtype::kFloat64 ? 8 : dtype == Dtype::kFloat32 ? 4 : 2;
}

// How products are formed. kSplit rebuilds full fp32 from a TF32 product and two corrections.
enum class Math { kFloat16, kBfloat16, kTf32, kSplit, kFloat8, kInt8 };

constexpr int element_bytes(Math math) { return math >= Math::kFloat8 ? 1 : math >= Math::kTf32 ? 4 : 2; }

// Five numbers in PyTorch's order. For weights, n is the output channel and c the input channel of its group.
struct Dims {
  int64_t n, c, z, y, x;
};

struct Triple {
  int64_t z, y, x;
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
  VK_PORTABLE int64_t offset(int64_t n, int64_t c, int64_t z, int64_t y, int64_t x) const {
    return offset(n, c, y, x) + z * stride.z;
  }
  // From one pixel to the next, where they lie at equal steps. An axis of size 1 has a stride of 0.
  int64_t pitch() const { return stride.x ? stride.x : stride.y ? stride.y : stride.z ? stride.z : stride.n; }
};

// Along each axis, a tap joins a coarse pixel p and the fine pixel p * stride - padding + tap * dilation.
enum class Form {
  kForward,         // the input is fine and the output coarse
  kTransposed,      // the input is coarse and the output fine: a transposed convolution, or an input gradient
  kWeightGradient,  // kForward's tensors, but it reads the input and the output's gradient, and writes the weight's
};

enum class Activation;  // activations.h has the table

// Which values also go to `kept`, without pooling: those before the activation, or those after it.
// With kSaved, `kept` is an input that holds the former, and the activation's derivative there multiplies the value.
// It takes the place of a mask's ReLU bits. Only the pointwise pass has this.
enum class Keep { kNothing, kBefore, kAfter, kSaved };

// A mask has a byte for every four channels of every unpooled pixel, as a dense [n][z][y][x][ceil(c / 4)].
// Bit i: channel i passes a gradient through ReLU, as it was not <= 0. Bit 4 + i: it won its pooling window.
// The first of equals wins, row by row, and so does the last NaN. A pixel in no window wins none.
enum class Mask {
  kNone,
  kWrite,   // covers the pixels that are computed: without `kept`, not those that pooling drops
  kApply,   // output = passes ? value + beta * residual : 0
  kUnpool,  // the same at twice the height and width, where only a window's winner gets the value
};

constexpr int kQuad = 4;  // adjacent channels that share a byte of a mask, and that a thread takes together

// A layer's moments, from which a norm gets its statistics, have a row of floats for each share of the pixels. A row
// holds each channel's mean and its sum of squared deviations, and then the number of pixels.
VK_PORTABLE constexpr int64_t moments_pitch(int64_t channels) { return 2 * channels + kQuad; }

// value = alpha * scale[c] * sum + bias[c] + beta * residual, then the activation, then the pool.
// A kernel rounds once, when it stores. Pooling and masks compare values as they would be stored.
struct Extras {
  bool scaled;  // alpha is not 1, or there is a scale
  bool has_residual, has_second;
  bool wide;            // 16-bit operands give float outputs, and the residual is float too
  bool float_channels;  // bias, scale and slopes are floats although the operands have 16 bits
  bool moments;         // they take the place of the mask. Only the tiled kernel writes them
  Keep keep;
  Mask mask;
  Layout residual, kept;  // before pooling; with Mask::kUnpool the residual has the output's size
  // A second activation. A forward layer's holds the frames that come before its input along z, where they stand in
  // for the last of the padding. Only the tiled and the direct kernel read those.
  Layout second;
  int64_t scale_stride, slope_stride;
  // The call's `control` is a Guard, and the layer runs only if that is raised. The tiled and the direct kernel obey.
  bool guarded;
  // `control` lists, as int64, the image that each of the problem's is read from, and then the one that it is written
  // to. These are the numbers of images in the two tensors, or 0 where there is no list. Only the tiled kernel has
  // this.
  int64_t gathered_from, scattered_to;
};

// A kernel raises this when it finds that narrow operands cannot hold its values. Launches in full precision follow,
// and do nothing otherwise. So the host never waits for the verdict.
struct alignas(16) Guard {
  int raised;
};

VK_PORTABLE bool is_raised(const void* guard) { return static_cast<const Guard*>(guard)->raised != 0; }

// A convolution with its epilogue. 2-D is 3-D of depth 1, and a linear layer is a 1x1 filter over one row of pixels.
struct Problem {
  Dtype dtype, output_dtype;
  Form form;
  Layout input, weight, output;  // the output's size is after pooling
  Triple stride, padding, dilation;
  int64_t groups;
  int64_t group_stride;  // of the weights; stride.n steps over the output channels within a group
  int64_t bias_stride;
  int pool;  // side of the max-pool window over y and x; 1 for none
  Activation activation;
  Extras extras;
};

constexpr int kHost = -1;
constexpr int kWarp = 32, kVectorBytes = 16;

// The operands of the extras. Any pointer may be null.
struct ExtraOperands {
  void *scale, *residual, *slopes, *kept, *mask, *second, *control;
  double alpha = 1, beta = 1, slope;  // `slope` is Activation::kLeaky's, and `slopes` Activation::kPrelu's
};

class KernelGraph;

// What changes from call to call. For a weight gradient, `output` is read and `weight` is written.
struct Call {
  void* input;
  void* weight;
  void* bias;  // may be null
  void* output;
  void* workspace;
  int device;  // a CUDA device, or kHost
  void* stream;
  bool overlap;  // let a kernel start while the kernel before it ends
  int host_threads;
  ExtraOperands extras;
  KernelGraph* graph;  // if there is one, the kernels join it and do not start
};

template <typename T>
VK_PORTABLE constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <typename T>
VK_PORTABLE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <typename To, typename From>
VK_PORTABLE To same_bits(const From& from) {
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

// A maximum that keeps NaN, as PyTorch's ReLU and max-pool do. fmax drops it.
template <typename T>
VK_PORTABLE T max_keeping_nan(T a, T b) {
#if __CUDA_ARCH__ >= 800
  if constexpr (sizeof(T) == sizeof(float)) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }
#endif
  return a < b || b != b ? b : a;
}

}  // namespace vk
