// A prototype, not product code: a 3x3 convolution by Winograd's F(2,3) along x, fused into a wgmma kernel.
//
// Two adjacent outputs take four products for each filter row, in place of six:
//   m0 = (d0 - d2) g0    m1 = (d1 + d2) (g0 + g1 + g2) / 2    m2 = (d2 - d1) (g0 - g1 + g2) / 2    m3 = (d3 - d1) g2
//   even = m0 + m1 + m2,   odd = m3 - m2 + m1
//
// A job is 14 rows of kPairs pairs of pixels, by 64 output channels. TMA brings 32 raw input channels at a time, and two
// warps transform them. Warpgroup 0 sums m0 and m1, and warpgroup 1 sums m3 and m2, so each wgmma is as wide as the
// registers allow. A 128-byte row of either operand holds 32 channels of a warpgroup's "outer" product (m0 or m3), and
// then of its "inner" one. A filter row is an offset in the descriptor. The warpgroups trade their inner sums in fp32
// at the end, add the bias, apply ReLU, and store the even and the odd pixels by TMA.
//
// It takes dense NHWC, padding 1, a square side of 14 or a multiple of 28, and multiples of 64 channels.
#include <string>

#include "common/elements.h"
#include "sm80/ptx.cuh"
#include "sm90/ptx.cuh"
#include "sm90/tensor_map.cuh"
#include "wgmma.cuh"

namespace vk::sm90 {
namespace {

constexpr int kRows = 14, kBoxRows = kRows + 2, kOutputs = 64, kChunk = 32, kRawPixelBytes = kChunk * 2;
constexpr int kConsumerWarps = 8, kTransformingWarps = 2, kThreads = 3 * kWarpgroup;
constexpr int kGroupWeightBytes = kOutputs * kRowBytes, kWeightBytes = 2 * kGroupWeightBytes;
constexpr int kPackThreads = 256;

template <int kPairs>
struct Shape {
  static constexpr int kColumns = ceil_div(kRows * kPairs, 8) * 8, kSums = kColumns / 2;
  static constexpr int kRawWidth = 2 * kPairs + 3;  // one too many, so that adjacent rows start in different banks
  static constexpr int kRawBytes = kBoxRows * kRawWidth * kRawPixelBytes;
  static constexpr int kGroupBytes = ceil_div(kColumns + 2 * kPairs, 8) * 8 * kRowBytes;
  static constexpr int kInputSlots = 2, kWeightSlots = kPairs > 7 ? 3 : 7, kRawSlots = kPairs > 7 ? 2 : 3;
  static constexpr int kWeights = kInputSlots * 2 * kGroupBytes, kRaw = kWeights + kWeightSlots * kWeightBytes;
  static constexpr int kBarriers = kRaw + kRawSlots * kRawBytes, kBytes = kBarriers + 3 * 128;
  static_assert(kBytes <= 232448);
};

struct Arguments {
  CUtensorMap input_map, weight_map, output_map;
  const void* bias;
  int across, down, channel_blocks, chunks, jobs, blocks;
};

struct Job {
  int n, y, pair, channel_block;
};

template <int kPairs>
__device__ __forceinline__ Job job_of(const Arguments& a, int index) {
  const int tile = index / a.channel_blocks;
  return {tile / a.across / a.down, tile / a.across % a.down * kRows, tile % a.across * kPairs, index % a.channel_blocks};
}

template <int kSlots, int kSlotBytes>
struct Ring {
  uint32_t first, barriers, slot = 0, phase = 0;

  __device__ __forceinline__ uint32_t data() const { return first + slot * kSlotBytes; }
  __device__ __forceinline__ uint32_t full() const { return barriers + slot * 16; }
  __device__ __forceinline__ uint32_t empty() const { return full() + 8; }
  __device__ __forceinline__ void await_filled() const { mbarrier_wait(full(), phase); }
  __device__ __forceinline__ void await_vacant() const { mbarrier_wait(empty(), phase ^ 1); }
  __device__ __forceinline__ void advance() {
    if (++slot == kSlots) slot = 0, phase ^= 1;
  }
  __device__ __forceinline__ void initialize(int producers, int consumers) const {
    VK_EACH(i, kSlots) mbarrier_init(barriers + i * 16, producers), mbarrier_init(barriers + i * 16 + 8, consumers);
  }
  __device__ __forceinline__ void request(const CUtensorMap& map, Coordinates at) {
    await_vacant();
    mbarrier_expect(full(), kSlotBytes);
    tma_load(data(), map, full(), at);
    advance();
  }
};

__device__ __forceinline__ void arrive_as_warp(uint32_t barrier) {
  if (lane_index() == 0) mbarrier_arrive(barrier);
}

template <typename T, bool kSubtracts>
__device__ __forceinline__ uint4 combine(uint4 a, uint4 b) {
  using Two = std::conditional_t<std::is_same_v<T, Float16>, __half2, __nv_bfloat162>;
  const auto word = [](uint32_t x, uint32_t y) {
    const Two p = same_bits<Two>(x), q = same_bits<Two>(y);
    return same_bits<uint32_t>(kSubtracts ? __hsub2(p, q) : __hadd2(p, q));
  };
  return {word(a.x, b.x), word(a.y, b.y), word(a.z, b.z), word(a.w, b.w)};
}

__device__ __forceinline__ uint4 choose(bool first, uint4 a, uint4 b) {
  return {first ? a.x : b.x, first ? a.y : b.y, first ? a.z : b.z, first ? a.w : b.w};
}

// A thread slides along one row with eight channels, so it reads each raw pixel once. Threads of adjacent rows write
// opposite halves of their rows at the same time, and so meet in no bank.
template <typename T, int kPairs>
__device__ __forceinline__ void transform_chunk(uint32_t raw, uint32_t to) {
  using S = Shape<kPairs>;
  int lane = threadIdx.x % (kTransformingWarps * kWarp);
#ifdef __CUDA_ARCH__
  asm volatile("" : "+r"(lane));  // or the compiler keeps every address in a register, from chunk to chunk
#endif
  const int row = lane / 4, vector = lane % 4;
  const uint32_t from = raw + row * S::kRawWidth * kRawPixelBytes + vector * kVectorBytes;
  uint4 d[2 * kPairs + 2];
  VK_EACH(x, 4) d[x] = load_shared(from + x * kRawPixelBytes);
  VK_EACH(pair, kPairs) {
    const int x = 2 * pair;
    const int line = row * kPairs + pair;
    const bool inner_first = (row ^ line / 4) & 1;
    const uint32_t at = to + line * kRowBytes + ((inner_first * 4 + vector) ^ line % 8) * kVectorBytes;
    VK_EACH(group, 2) {
      if (pair + 1 < kPairs) d[x + 4 + group] = load_shared(from + (x + 4 + group) * kRawPixelBytes);
      const uint4 outer = group ? combine<T, true>(d[x + 3], d[x + 1]) : combine<T, true>(d[x], d[x + 2]);
      const uint4 inner = group ? combine<T, true>(d[x + 2], d[x + 1]) : combine<T, false>(d[x + 1], d[x + 2]);
      store_shared(at + group * S::kGroupBytes, choose(inner_first, inner, outer));
      store_shared((at ^ kRowBytes / 2) + group * S::kGroupBytes, choose(inner_first, outer, inner));
    }
  }
}

// Leaves the finished sums in `outer`. The inner sums cross in two rounds, through the last chunk's slot.
template <int kSums>
__device__ __forceinline__ void trade(float (&outer)[kSums], float (&inner)[kSums], int group, uint32_t own,
                                      uint32_t other) {
  constexpr int kQuads = kSums / 4, kRound = ceil_div(kQuads, 2), kPitch = kWarpgroup * kVectorBytes;
  const uint32_t place = threadIdx.x % kWarpgroup * kVectorBytes;
  const float sign = group ? -1 : 1;
  VK_EACH(i, kSums) outer[i] = fmaf(sign, inner[i], outer[i]);
  VK_EACH(round, 2) {
    named_sync(1, 2 * kWarpgroup);
    VK_EACH(i, kRound) {
      const int q = round * kRound + i;
      if (q >= kQuads) continue;
      store_shared(own + place + i * kPitch, {__float_as_uint(inner[4 * q]), __float_as_uint(inner[4 * q + 1]),
                                              __float_as_uint(inner[4 * q + 2]), __float_as_uint(inner[4 * q + 3])});
    }
    named_sync(1, 2 * kWarpgroup);
    VK_EACH(i, kRound) {
      const int q = round * kRound + i;
      if (q >= kQuads) continue;
      const uint4 v = load_shared(other + place + i * kPitch);
      outer[4 * q] += __uint_as_float(v.x), outer[4 * q + 1] += __uint_as_float(v.y);
      outer[4 * q + 2] += __uint_as_float(v.z), outer[4 * q + 3] += __uint_as_float(v.w);
    }
  }
  named_sync(1, 2 * kWarpgroup);
}

template <typename T, int kSums>
__device__ __forceinline__ void fill_stage(const float (&sums)[kSums], const T (&bias)[2], uint32_t stage) {
  const int lane = lane_index(), vector = threadIdx.x % kWarpgroup / kWarp * 2 + lane / 8 % 2;
  const uint32_t first = stage + lane % 8 * kRowBytes + (vector ^ lane % 8) * kVectorBytes;
  VK_EACH(j, kSums / 4) {
    Vector<T, 2> pairs[2];
    VK_EACH(i, 4) pairs[i / 2].at[i % 2] = max_keeping_nan(sums[4 * j + i] + float(bias[i / 2]), 0.f);
    store_transposed(first + j * 8 * kRowBytes, same_bits<uint32_t>(pairs[0]), same_bits<uint32_t>(pairs[1]), true);
  }
  fence_async_proxy();
}

template <typename T, int kPairs, typename Inputs, typename Weights>
__device__ __forceinline__ void consume(const Arguments& a, Inputs inputs, Weights weights, int group) {
  using S = Shape<kPairs>;
  using Type = std::conditional_t<std::is_same_v<T, Float16>, AsFloat16, AsBfloat16>;
  const bool leads = threadIdx.x % kWarpgroup == 0;
  uint32_t storing = 0;  // the barrier of the slot from which TMA is storing the last job
  for (int index = blockIdx.x; index < a.jobs; index += a.blocks) {
    const Job job = job_of<kPairs>(a, index);
    const T* biases = static_cast<const T*>(a.bias) + job.channel_block * kOutputs;
    const int channel = threadIdx.x % kWarpgroup / kWarp * 16 + lane_index() / 4;
    const T bias[] = {biases[channel], biases[channel + 8]};
    float outer[S::kSums] = {}, inner[S::kSums] = {};
    VK_ROLLED
    for (int chunk = 0; chunk < a.chunks; ++chunk) {
      inputs.await_filled();
      VK_EACH(y, 3) {
        const Matrix left{weights.data() + group * kGroupWeightBytes, 8 * kRowBytes};
        const Matrix right{inputs.data() + group * S::kGroupBytes + y * kPairs * kRowBytes, 8 * kRowBytes};
        weights.await_filled();
        __syncwarp();
        wgmma_fence();
        VK_EACH(k, 4) {
          wgmma(Type{}, k < 2 ? outer : inner, left.descriptor(k * kStepBytes), right.descriptor(k * kStepBytes), true);
        }
        wgmma_commit();
        wgmma_await_all(outer), wgmma_await_all(inner);
        arrive_as_warp(weights.empty());
        weights.advance();
        if (y == 0 && storing) {
          await_stores_read();
          arrive_as_warp(storing);
          storing = 0;
        }
      }
      if (chunk + 1 == a.chunks) break;
      arrive_as_warp(inputs.empty());
      inputs.advance();
    }
    const uint32_t own = inputs.data() + group * S::kGroupBytes;
    trade(outer, inner, group, own, inputs.data() + (group ^ 1) * S::kGroupBytes);
    fill_stage(outer, bias, own);
    named_sync(2 + group, kWarpgroup);
    if (leads) {
      tma_store(a.output_map, own, {job.channel_block * kOutputs, job.pair, job.y, job.n, group});
      commit_stores();
    }
    storing = inputs.empty();
    inputs.advance();
  }
  await_stores_read();
}

template <typename T, int kPairs>
__global__ void __launch_bounds__(kThreads, 1) f23(const __grid_constant__ Arguments a) {
  using S = Shape<kPairs>;
  const uint32_t shared = shared_address(sm80::shared_memory()), barriers = shared + S::kBarriers;
  if (shared % 1024 != 0) __trap();
  Ring<S::kInputSlots, 2 * S::kGroupBytes> inputs{shared, barriers};
  Ring<S::kWeightSlots, kWeightBytes> weights{shared + S::kWeights, barriers + 128};
  Ring<S::kRawSlots, S::kRawBytes> raw{shared + S::kRaw, barriers + 256};
  if (threadIdx.x == 0) {
    inputs.initialize(kTransformingWarps, kConsumerWarps);
    weights.initialize(1, kConsumerWarps);
    raw.initialize(1, kTransformingWarps);
  }
  fence_async_proxy();
  __syncthreads();
  await_previous_kernel();

  const int warp = warp_index();
  if (warp < kConsumerWarps) {
    grow_registers<232>();
    consume<T, kPairs>(a, inputs, weights, warp / 4);
    return;
  }
  shrink_registers<40>();
  const int role = warp - kConsumerWarps - kTransformingWarps;
  if (role >= 0 && lane_index() != 0) return;
  for (int index = blockIdx.x; index < a.jobs; index += a.blocks) {
    const Job job = job_of<kPairs>(a, index);
    VK_ROLLED
    for (int chunk = 0; chunk < a.chunks; ++chunk) {
      if (role < 0) {
        raw.await_filled();
        inputs.await_vacant();
        transform_chunk<T, kPairs>(raw.data(), inputs.data());
        fence_async_proxy();
        __syncwarp();
        arrive_as_warp(inputs.full()), arrive_as_warp(raw.empty());
        inputs.advance(), raw.advance();
      } else if (role == 0) {
        raw.request(a.input_map, {chunk * kChunk, 2 * job.pair - 1, job.y - 1, job.n});
      } else {
        VK_EACH(y, 3) weights.request(a.weight_map, {0, ((job.channel_block * a.chunks + chunk) * 3 + y) * 2 * kOutputs});
      }
    }
  }
}

struct Packing {
  const void* weight;
  void* packed;
  int inputs, outputs;
};

// To [block of outputs][chunk][filter row][warpgroup][64 outputs][outer, inner][32 inputs], rounding once.
template <typename T>
__global__ void __launch_bounds__(kPackThreads) transform_weights(const __grid_constant__ Packing p) {
  const int vectors = p.inputs / 8, item = blockIdx.x * kPackThreads + threadIdx.x;
  const int vector = item % vectors, y = item / vectors % 3, output = item / vectors / 3;
  await_previous_kernel();
  if (output >= p.outputs) return;
  const auto* from = static_cast<const Vector<T>*>(p.weight) + (output * 3 + y) * 3 * vectors + vector;
  const Vector<T> g0 = from[0], g1 = from[vectors], g2 = from[2 * vectors];
  Vector<T> sum, difference;
  VK_EACH(i, 8) {
    const float ends = float(g0.at[i]) + float(g2.at[i]);
    sum.at[i] = (ends + float(g1.at[i])) / 2, difference.at[i] = (ends - float(g1.at[i])) / 2;
  }
  const int slot = (output / kOutputs * (p.inputs / kChunk) + vector / 4) * 3 + y;
  auto* to = static_cast<Vector<T>*>(p.packed) + (slot * 2 * kOutputs + output % kOutputs) * 8 + vector % 4;
  to[0] = g0, to[4] = sum, to[kOutputs * 8] = g2, to[kOutputs * 8 + 4] = difference;
}

struct Layer {
  int batch, side, inputs, outputs, multiprocessors;
};

template <typename T, int kPairs>
void convolve(const Layer& l, const Call& call) {
  Arguments a = {.bias = call.bias, .across = l.side / 2 / kPairs, .down = l.side / kRows};
  a.channel_blocks = l.outputs / kOutputs, a.chunks = l.inputs / kChunk;
  a.jobs = l.batch * a.down * a.across * a.channel_blocks, a.blocks = lesser(a.jobs, l.multiprocessors);
  const int64_t n = l.batch, s = l.side, c = l.inputs, k = l.outputs, rows = c * k * 12 / 64;
  const auto encode = [](CUtensorMap& map, void* data, Layout layout, Dims box, int swizzle) {
    TmaTensor{data, layout, Math::kFloat16}.encode_boxes(map, box, kByRows, swizzle);
  };
  encode(a.input_map, call.input, {{n, c, 1, s, s}, {s * s * c, 1, 0, s * c, c}},
         {1, kChunk, 1, kBoxRows, Shape<kPairs>::kRawWidth}, 0);
  encode(a.weight_map, call.workspace, {{1, 64, 1, 1, rows}, {0, 1, 0, 0, 64}}, {1, 64, 1, 1, 2 * kOutputs}, kRowBytes);
  // The output's x counts pairs, and its z picks the even or the odd pixel.
  encode(a.output_map, call.output, {{n, k, 2, s, s / 2}, {s * s * k, 1, k, s * k, 2 * k}},
         {1, kOutputs, 1, kRows, kPairs}, kRowBytes);
  launch<f23<T, kPairs>, Start::kOverlapped>({a.blocks, kThreads, Shape<kPairs>::kBytes}, call, a);
}

template <typename T>
void run(const Layer& l, bool packs, const Call& call) {
  const DeviceScope scope(call.device);
  if (packs) {
    const int items = l.outputs * 3 * l.inputs / 8;
    launch<transform_weights<T>, Start::kOverlapped>({ceil_div(items, kPackThreads), kPackThreads}, call,
                                                     Packing{call.weight, call.workspace, l.inputs, l.outputs});
  }
  l.side == 14 ? convolve<T, 7>(l, call) : convolve<T, 14>(l, call);
}

}  // namespace
}  // namespace vk::sm90

// Returns null, or what went wrong. `packed` has 12 elements for each 9 of the weights, and is written if `packs`.
extern "C" const char* winograd_f23(void* x, void* w, void* bias, void* y, void* packed, void* stream, int bf16, int packs,
                                    int batch, int side, int inputs, int outputs, int multiprocessors) {
  using namespace vk;
  static std::string message;
  const sm90::Layer layer{batch, side, inputs, outputs, multiprocessors};
  const Call call{x, w, bias, y, packed, 0, stream, true};
  try {
    bf16 ? sm90::run<Bfloat16>(layer, packs, call) : sm90::run<Float16>(layer, packs, call);
    return nullptr;
  } catch (const std::exception& error) {
    return (message = error.what()).c_str();
  }
}
