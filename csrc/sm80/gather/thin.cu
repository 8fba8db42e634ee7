// 1x1 filters whose weights fit shared memory. Such a layer waits for DRAM, so its input goes straight from global
// memory into the registers that mma reads, and its results go straight back. No warp waits for another.
//
// The order of a sum's terms and of its outputs is free, as long as the weights follow it. So each lane loads and
// stores whole vectors, along the channels or, in 32-bit NCHW, along the pixels.
#include "common/divisor.h"
#include "common/epilogue.h"
#include "sm80/gather/loads.cuh"
#include "sm80/gather/products.cuh"

namespace vk::gather {
namespace {

constexpr int kMostThreads = 512;
constexpr int kLanePixels = 4, kTilePixels = 8 * kLanePixels;  // of a warp
constexpr int kPartOutputs = 64, kOctets = kPartOutputs / 8;   // of a warp
constexpr int kHalfOctets = kOctets / 2;                       // the second half is left out where it has no outputs

struct Images {
  void* data;  // may be null
  int image_stride, channel_stride, pitch;

  static Images of(void* data, const Layout& layout) {
    return {data, int(layout.stride.n), int(layout.stride.c), int(layout.pitch())};
  }
};

struct ThinArguments {
  Images input, output, residual;
  const void* weights;
  int output_stride, channel_stride;  // of the weights
  bool weight_vectors;
  Epilogue<float> epilogue;
  Divisor image_pixels, parts, sets;
  int pixels, channels, outputs, steps, walkers, prefetched;
};

// A warp's walk. A step is 64 bytes of each pixel's channels, which four lanes share.
template <Math kMath, bool kPlanar>
class Thin {
 public:
  using T = Element<kMath>;
  static constexpr int kWidth = kPerVector<T>, kStepChannels = 4 * kWidth;

  __device__ __forceinline__ explicit Thin(const ThinArguments& a)
      : a_(a),
        first_output_(a.sets.remainder(blockIdx.x) * a.parts.value * kPartOutputs),
        channels_(reinterpret_cast<float4*>(sm80::shared_memory())),
        weights_(reinterpret_cast<uint4*>(channels_ + a.parts.value * kPartOutputs)) {}

  __device__ __forceinline__ void run() const {
    const int warp = threadIdx.x / kWarp, part = a_.parts.remainder(warp);
    const int first = a_.parts.quotient(warp) * a_.walkers + a_.sets.quotient(blockIdx.x);
    const int stride = a_.parts.quotient(blockDim.x / kWarp) * a_.walkers * kTilePixels;
    const int left = a_.outputs - first_output_ - part * kPartOutputs;
    const int start = left > 0 ? first * kTilePixels : a_.pixels;
    uint4 ahead[kLanePixels];
    await_previous_kernel_alone();
    load(ahead, cursor(start));
    prefetch(cursor(start), 1, a_.prefetched + 1);
    stage_weights();
    __syncthreads();
    for (int pixel = start; pixel < a_.pixels; pixel += stride) {
      Cursor next = cursor(pixel);
      const uint4* weights = weights_ + part * a_.steps * kOctets * kWarp + lane();
      float sums[2][kOctets][4] = {};
      VK_ROLLED
      for (int step = 0; step < a_.steps; ++step, weights += kOctets * kWarp) {
        uint4 rows[kLanePixels];
        arrange(ahead, rows);
        next.step = step + 1;
        if (next.step == a_.steps) next = cursor(pixel + stride), prefetch(next, 1, a_.prefetched);
        load(ahead, next);
        prefetch(next, a_.prefetched, a_.prefetched + (a_.prefetched > 0));
        multiply<0>(sums, rows, weights);
        if (left > kPartOutputs / 2) multiply<kHalfOctets>(sums, rows, weights);
      }
      VK_ROLLED
      for (int half = 0; half < 2 && half * kPartOutputs / 2 < left; ++half) {
        store_half(sums, pixel, part * kPartOutputs + half * kPartOutputs / 2);
        VK_EACH(i, 2) VK_EACH(j, kHalfOctets) VK_EACH(k, 4) sums[i][j][k] = sums[i][j + kHalfOctets][k];
      }
    }
  }

 private:
  static constexpr int kOffsets = kPlanar ? 1 : kLanePixels;

  // The offsets of a lane's pixels in a tensor, or -1 beyond the last. Planar pixels are adjacent.
  struct Offsets {
    int at[kOffsets];
  };

  struct Cursor {
    int step, channel;  // the latter is the lane's first in step 0
    Offsets offsets;
  };

  static __device__ __forceinline__ int lane() { return thread_here() % kWarp; }

  __device__ __forceinline__ Offsets locate(const Images& tensor, int tile_pixel) const {
    Offsets offsets;
    VK_EACH(i, kOffsets) {
      const int pixel = tile_pixel + (kPlanar ? lane() / 4 * kLanePixels : lane() / 4 + 8 * i);
      const int offset =
          a_.image_pixels.quotient(pixel) * tensor.image_stride + a_.image_pixels.remainder(pixel) * tensor.pitch;
      offsets.at[i] = pixel < a_.pixels ? offset : -1;
    }
    return offsets;
  }

  __device__ __forceinline__ Cursor cursor(int pixel) const {
    return {0, lane() % 4 * kWidth, locate(a_.input, pixel)};
  }

  // One of the four vectors that hold a lane's pixels of the vector of channels from `channel` on; null for none.
  static __device__ __forceinline__ uint4* vector_at(const Images& tensor, const Offsets& offsets, int index,
                                                     int channel, int channels) {
    const int offset = offsets.at[kPlanar ? 0 : index], own = channel + (kPlanar ? index : 0);
    T* const first = static_cast<T*>(tensor.data) + (offset + own * (kPlanar ? tensor.channel_stride : 1));
    return offset >= 0 && own < channels ? reinterpret_cast<uint4*>(first) : nullptr;
  }

  __device__ __forceinline__ uint4* input_at(const Cursor& at, int steps_on, int index) const {
    return vector_at(a_.input, at.offsets, index, (at.step + steps_on) * kStepChannels + at.channel, a_.channels);
  }

  static __device__ __forceinline__ uint4 load_or_zeros(const uint4* from) {
    return from != nullptr ? *pinned(from) : uint4{};
  }

  __device__ __forceinline__ void load(uint4 (&vectors)[kLanePixels], const Cursor& at) const {
    VK_EACH(i, kLanePixels) vectors[i] = load_or_zeros(input_at(at, 0, i));
  }

  // A lane has the registers for one step ahead, so later ones wait in L2.
  __device__ __forceinline__ void prefetch(const Cursor& at, int first, int end) const {
    VK_ROLLED
    for (int steps_on = first; steps_on < end && at.step + steps_on < a_.steps; ++steps_on) {
      VK_EACH(i, kLanePixels) {
        if (const uint4* from = input_at(at, steps_on, i)) prefetch_to_l2(from);
      }
    }
  }

  // Between a vector of pixels for each of four channels, and a vector of channels for each of four pixels.
  static __device__ __forceinline__ void transpose(uint4 (&v)[kLanePixels]) {
    if constexpr (kPlanar) {
      const uint4 a = v[0], b = v[1], c = v[2], d = v[3];
      v[0] = {a.x, b.x, c.x, d.x}, v[1] = {a.y, b.y, c.y, d.y}, v[2] = {a.z, b.z, c.z, d.z},
      v[3] = {a.w, b.w, c.w, d.w};
    }
  }

  static __device__ __forceinline__ void arrange(const uint4 (&loaded)[kLanePixels], uint4 (&rows)[kLanePixels]) {
    VK_EACH(i, kLanePixels) rows[i] = rounded<kMath>(loaded[i]);
    transpose(rows);
  }

  // Lane l gets columns 2 (l % 4) and the next of each octet. Over kWidth / 2 octets, those are a vector of outputs.
  static __device__ __forceinline__ int output_of(int octet, int column) {
    constexpr int kTogether = kWidth / 2;
    return octet / kTogether * kStepChannels + column / 2 * kWidth + octet % kTogether * 2 + column % 2;
  }

  // They lie as the lanes read them: [part][step][octet][lane].
  __device__ __forceinline__ void stage_weights() const {
    using Bits = BitsOf<T>;
    const int output = output_of(threadIdx.x / kWarp % kOctets, lane() / 4), together = blockDim.x / (kOctets * kWarp);
    for (int part = 0; part < a_.parts.value; ++part) {
      const int filter = first_output_ + part * kPartOutputs + output;
#pragma unroll 4
      for (int step = threadIdx.x / (kOctets * kWarp); step < a_.steps; step += together) {
        const int channel = step * kStepChannels + lane() % 4 * kWidth,
                  count = filter < a_.outputs ? a_.channels - channel : 0;
        const Bits* const weights = static_cast<const Bits*>(a_.weights);
        const int offset = filter * a_.output_stride + channel * a_.channel_stride;
        const uint4 vector = a_.weight_vectors
                                 ? load_or_zeros(count > 0 ? reinterpret_cast<const uint4*>(weights + offset) : nullptr)
                                 : load_strided(weights, offset, a_.channel_stride, count);
        weights_[(part * a_.steps + step) * kOctets * kWarp + threadIdx.x % (kOctets * kWarp)] = rounded<kMath>(vector);
      }
    }
    for (int c = threadIdx.x; c < a_.parts.value * kPartOutputs; c += blockDim.x) {
      const auto own = a_.epilogue.as<T>().channel(min(first_output_ + c, a_.outputs - 1));
      channels_[c] = {own.scale, own.bias, own.slope};
    }
  }

  template <int kFirst>
  static __device__ __forceinline__ void multiply(float (&sums)[2][kOctets][4], const uint4 (&rows)[kLanePixels],
                                                  const uint4* weights) {
    VK_EACH(j, kHalfOctets) {
      const uint4 columns = weights[(kFirst + j) * kWarp];
      VK_EACH(i, 2) {
        const uint4 upper = rows[2 * i], lower = rows[2 * i + 1];
        mma<kMath>(sums[i][kFirst + j], {upper.x, lower.x, upper.y, lower.y}, {columns.x, columns.y});
        mma<kMath>(sums[i][kFirst + j], {upper.z, lower.z, upper.w, lower.w}, {columns.z, columns.w});
      }
    }
  }

  // The first half of the sums belongs to the block's outputs from `first` on.
  __device__ __forceinline__ void store_half(const float (&sums)[2][kOctets][4], int pixel, int first) const {
    VK_EACH(round, kPartOutputs / 2 / kStepChannels) {
      const int own = first + round * kStepChannels + lane() % 4 * kWidth, output = first_output_ + own;
      float values[kLanePixels][kWidth], slopes[kWidth];
      VK_EACH(c, kWidth) {
        const float4 terms = channels_[own + c];
        VK_EACH(i, kLanePixels)
        values[i][c] = fmaf(sums[i / 2][(round * kWidth + c) / 2][i % 2 * 2 + c % 2], terms.x, terms.y);
        slopes[c] = terms.z;
      }
      if (a_.residual.data != nullptr) add_residual(values, pixel, output);
      Activations::with(a_.epilogue.activation, [&](auto function) {
        VK_EACH(i, kLanePixels) VK_EACH(c, kWidth) values[i][c] = value_for<T>(function, values[i][c], slopes[c]);
      });
      uint4 vectors[kLanePixels];
      VK_EACH(i, kLanePixels) vectors[i] = same_bits<uint4>(vector_of<T>(values[i]));
      transpose(vectors);
      const Offsets offsets = locate(a_.output, pixel);
      VK_EACH(i, kLanePixels) {
        if (uint4* to = vector_at(a_.output, offsets, i, output, a_.outputs))
          *const_cast<uint4*>(pinned(to)) = vectors[i];
      }
    }
  }

  __device__ __forceinline__ void add_residual(float (&values)[kLanePixels][kWidth], int pixel, int output) const {
    const Offsets offsets = locate(a_.residual, pixel);
    uint4 vectors[kLanePixels];
    VK_EACH(i, kLanePixels) vectors[i] = load_or_zeros(vector_at(a_.residual, offsets, i, output, a_.outputs));
    transpose(vectors);
    VK_EACH(i, kLanePixels) {
      const auto others = same_bits<Vector<T>>(vectors[i]);
      VK_EACH(c, kWidth) values[i][c] = fmaf(a_.epilogue.beta, float(others.at[c]), values[i][c]);
    }
  }

  const ThinArguments& a_;
  int first_output_;  // of the block
  float4* channels_;  // each output's scale, bias and slope
  uint4* weights_;
};

template <Math kMath, bool kPlanar>
__global__ void __launch_bounds__(kMostThreads, 1) thin(const __grid_constant__ ThinArguments a) {
  if (!kHasMma<kMath>) return __trap();
  Thin<kMath, kPlanar>(a).run();
}

}  // namespace

void run_thin(const ThinPlan& plan, const Problem& p, const Call& call) {
  const Dims& size = p.input.size;
  const int64_t image_pixels = size.z * size.y * size.x,
                sets = ceil_div<int64_t>(p.output.size.c, plan.parts * kPartOutputs);
  const ThinArguments a{
      .input = Images::of(call.input, p.input),
      .output = Images::of(call.output, p.output),
      .residual = Images::of(p.extras.has_residual ? call.extras.residual : nullptr, p.extras.residual),
      .weights = call.weight,
      .output_stride = int(p.weight.stride.n),
      .channel_stride = int(p.weight.stride.c),
      .weight_vectors = plan.weight_vectors,
      .epilogue = Epilogue<float>::of(p, call),
      .image_pixels = image_pixels,
      .parts = plan.parts,
      .sets = sets,
      .pixels = int(size.n * image_pixels),
      .channels = int(size.c),
      .outputs = int(p.output.size.c),
      .steps = int(ceil_div<int64_t>(size.c * element_bytes(plan.math), 4 * kVectorBytes)),
      .walkers = plan.walkers,
      .prefetched = plan.prefetched};
  const LaunchShape shape{plan.walkers * sets, plan.threads, plan.shared_bytes};
  if (plan.planar) return launch<thin<Math::kTf32, true>, Start::kOverlapped>(shape, call, a);
  Maths<Math::kFloat16, Math::kBfloat16, Math::kTf32>::with(
      plan.math, [&](auto math) { launch<thin<math.value, false>, Start::kOverlapped>(shape, call, a); });
}

}  // namespace vk::gather
