// The study's four kernels: fp32, block-strided, tiled in registers, ReLU fused, no shared memory.
//
// They are kept as the study describes them, slow parts included. Each thread works alone, and its
// neighbours in the warp read addresses a whole pixel or a whole row of weights apart.
#include "common/activations.h"
#include "common/grid.h"
#include "study/layers.h"

#ifdef __CUDA_ARCH__
#define VK_UNROLL _Pragma("unroll")
#define VK_REDUCE_INTO_SUM _Pragma("unroll 1")
#else
#define VK_UNROLL
#define VK_REDUCE_INTO_SUM _Pragma("omp simd reduction(+ : sum)")
#endif

namespace vk {
namespace {

constexpr int kFilter = 3, kPadding = 1;

// Advances an offset out of the compiler's sight, which would otherwise keep a whole tile of them in registers.
VK_PORTABLE void step(int64_t& offset, int64_t by) {
  offset += by;
#ifdef __CUDA_ARCH__
  asm volatile("" : "+l"(offset));
#endif
}

// What the four kernels share: the layer, its tiles, and the innermost loop.
struct Layer {
  static constexpr int kMaxThreads = 1024;

  const float *input, *weight, *bias;
  float* output;
  int64_t batch;
  int height, width, inputs, outputs;
  int tn, ti, tx, ty;

  // The dot product over the tile of Ti input channels that starts at `first`.
  VK_PORTABLE float dot_tile(const float* values, const float* weights, int first) const {
    const int last = first + lesser(ti, inputs - first);
    float sum = 0;
    VK_REDUCE_INTO_SUM
    for (int i = first; i < last; ++i) sum += values[i] * weights[i];
    return sum;
  }

  VK_PORTABLE float with_bias_and_relu(float sum, int channel) const {
    return Relu::value(bias == nullptr ? sum : sum + bias[channel], 0);
  }

  VK_PORTABLE int tiles_across() const { return ceil_div(width, tx); }
  VK_PORTABLE int tiles_down() const { return ceil_div(height, ty); }
  VK_PORTABLE int64_t pixel_tiles() const { return batch * tiles_down() * tiles_across(); }
  VK_PORTABLE int output_tiles() const { return ceil_div(outputs, tn); }

  struct Corner {
    int64_t first_pixel;  // of the image
    int y, x;
  };

  VK_PORTABLE Corner corner_of(int64_t tile) const {
    const int64_t band = tile / tiles_across();
    return {band / tiles_down() * height * width, static_cast<int>(band % tiles_down()) * ty,
            static_cast<int>(tile % tiles_across()) * tx};
  }

  VK_PORTABLE int64_t tap_offset(int channel, int tap) const {
    return (int64_t{channel} * kFilter * kFilter + tap) * inputs;
  }
};

// Threads stride over pixels, taken in Ty x Tx tiles. Each keeps Tn output channels in registers.
template <int kRegisters>
struct Conv1 : Layer {
  VK_PORTABLE int64_t items() const { return pixel_tiles() * ty * tx; }

  VK_PORTABLE void operator()(int64_t item) const {
    const Corner corner = corner_of(item / tx / ty);
    const int y = corner.y + item / tx % ty, x = corner.x + item % tx;
    if (y >= height || x >= width) return;
    const int64_t pixel = corner.first_pixel + int64_t{y} * width + x;
    for (int first = 0; first < outputs; first += tn) compute(pixel, y, x, first, lesser(tn, outputs - first));
  }

  VK_PORTABLE void compute(int64_t pixel, int y, int x, int first, int count) const {
    float sums[kRegisters] = {};
    for (int tap = 0; tap < kFilter * kFilter; ++tap) {
      const int dy = tap / kFilter - kPadding, dx = tap % kFilter - kPadding;
      if (y + dy < 0 || y + dy >= height || x + dx < 0 || x + dx >= width) continue;
      const float* values = input + (pixel + dy * width + dx) * inputs;
      for (int i = 0; i < inputs; i += ti) {
        int64_t at = tap_offset(first, tap);
        VK_UNROLL
        for (int n = 0; n < kRegisters && n < count; ++n, step(at, tap_offset(1, 0))) {
          sums[n] += dot_tile(values, weight + at, i);
        }
      }
    }
    int64_t at = pixel * outputs + first;
    VK_UNROLL
    for (int n = 0; n < kRegisters && n < count; ++n, step(at, 1)) output[at] = with_bias_and_relu(sums[n], first + n);
  }
};

// Threads stride over output channels, Tn of them to a pixel tile. Each walks the Ty rows of its tile,
// and keeps a row of Tx pixels in registers, 16 at most at a time.
template <int kRegisters>
struct Conv2 : Layer {
  VK_PORTABLE int64_t items() const { return output_tiles() * pixel_tiles() * tn; }

  VK_PORTABLE void operator()(int64_t item) const {
    const int channel = item / tn / pixel_tiles() * tn + item % tn;
    if (channel >= outputs) return;
    const Corner corner = corner_of(item / tn % pixel_tiles());
    for (int y = corner.y; y < lesser(corner.y + ty, height); ++y) {
      for (int x = corner.x, end = lesser(x + tx, width); x < end; x += kRegisters) {
        compute(corner.first_pixel + int64_t{y} * width + x, y, x, channel, end - x);
      }
    }
  }

  VK_PORTABLE void compute(int64_t pixel, int y, int x, int channel, int count) const {
    float sums[kRegisters] = {};
    for (int tap = 0; tap < kFilter * kFilter; ++tap) {
      const int dy = tap / kFilter - kPadding, dx = tap % kFilter - kPadding;
      if (y + dy < 0 || y + dy >= height) continue;
      for (int i = 0; i < inputs; i += ti) {
        int64_t at = (pixel + dy * width + dx) * inputs;
        VK_UNROLL
        for (int column = 0; column < kRegisters && column < count; ++column, step(at, inputs)) {
          if (x + dx + column < 0 || x + dx + column >= width) continue;
          sums[column] += dot_tile(input + at, weight + tap_offset(channel, tap), i);
        }
      }
    }
    int64_t at = pixel * outputs + channel;
    VK_UNROLL
    for (int column = 0; column < kRegisters && column < count; ++column, step(at, outputs)) {
      output[at] = with_bias_and_relu(sums[column], channel);
    }
  }
};

// Threads stride over outputs, Tn of them to a row of the batch. Each walks the input in tiles of Ti.
struct Classifier : Layer {
  VK_PORTABLE int64_t items() const { return output_tiles() * batch * tn; }

  VK_PORTABLE void operator()(int64_t item) const {
    const int64_t row = item / tn % batch, channel = item / tn / batch * tn + item % tn;
    if (channel >= outputs) return;
    float sum = 0;
    for (int i = 0; i < inputs; i += ti) sum += dot_tile(input + row * inputs, weight + channel * inputs, i);
    output[row * outputs + channel] = with_bias_and_relu(sum, channel);
  }
};

// The classifiers differ only in size. A type each gives them their own names in a profiler.
struct Classifier1 : Classifier {};
struct Classifier2 : Classifier {};

// Registers are counted at compile time, so a tile runs on the smallest instance that holds it.
template <template <int> class Kernel, int kMost>
void run_with_registers(int tile, const Layer& layer, Grid grid, const Call& call) {
  if (tile <= 8) return run_grid(Kernel<8>{layer}, grid, call);
  if (tile <= 16) return run_grid(Kernel<16>{layer}, grid, call);
  run_grid(Kernel<kMost>{layer}, grid, call);
}

Layer layer_of(const StudyLaunch& launch, const Problem& problem, const Call& call) {
  Layer layer;
  layer.input = static_cast<const float*>(call.input);
  layer.weight = static_cast<const float*>(call.weight);
  layer.bias = static_cast<const float*>(call.bias);
  layer.output = static_cast<float*>(call.output);
  layer.batch = problem.input.size.n;
  layer.height = problem.input.size.y;
  layer.width = problem.input.size.x;
  layer.inputs = problem.input.size.c;
  layer.outputs = problem.output.size.c;
  layer.tn = launch.tn;
  layer.ti = launch.ti;
  layer.tx = launch.tx;
  layer.ty = launch.ty;
  return layer;
}

}  // namespace

void run_study(StudyKernel kernel, const StudyLaunch& launch, const Problem& problem, const Call& call) {
  Layer layer = layer_of(launch, problem, call);
  const Grid grid{launch.grid, launch.block};
  if (kernel == StudyKernel::kConv1) return run_with_registers<Conv1, 32>(launch.tn, layer, grid, call);
  if (kernel == StudyKernel::kConv2) return run_with_registers<Conv2, 16>(launch.tx, layer, grid, call);
  layer.batch = problem.input.size.x;  // a linear problem lists its rows as pixels
  if (kernel == StudyKernel::kClassifier1) return run_grid(Classifier1{{layer}}, grid, call);
  run_grid(Classifier2{{layer}}, grid, call);
}

}  // namespace vk
