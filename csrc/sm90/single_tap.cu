// Layers in which an output pixel reads a single input pixel: 1x1 filters, and transposed ones as wide as their stride.
//
// These are plain matrix products, and most are over in a few microseconds. So a block computes one tile and is small
// enough to share its multiprocessor, where it waits while the others work. Pixels are wgmma's M and output channels
// its N, which then fits any width. Each tap of a transposed filter has blocks of its own.
//
// wgmma reads 32-bit operands only along the sum. So in NCHW each warp copies its own pixels, and hands them over in
// registers.
#include "common/epilogue.h"
#include "sm80/ptx.cuh"
#include "sm90/numbers.cuh"
#include "sm90/pipeline.cuh"
#include "sm90/tensor_map.cuh"
#include "wgmma.cuh"

namespace vk::sm90 {
namespace {

constexpr int kWarpPixels = 16, kGroupPixels = 64, kMostGroups = 2;
constexpr int kSteps = kRowBytes / kStepBytes;
constexpr int kAcrossOutputs = 64, kAcrossBytes = kAcrossOutputs * kRowBytes;  // a box of weights that lie across

struct Offsets {
  int z, y, x;

  __device__ __forceinline__ int dot(Pixels at) const { return z * at.n + y * at.y + x * at.x; }
};

// A tensor of activations, as the product's pixels and the filter's taps step through it.
struct Images {
  void* data;  // may be null
  int image, channel;
  Offsets pixel, tap;

  static Images of(void* data, const Layout& layout, Triple step) {
    const auto [n, c, z, y, x] = layout.stride;
    return {data, int(n), int(c), {int(z * step.z), int(y * step.y), int(x * step.x)}, {int(z), int(y), int(x)}};
  }
};

struct SingleTapArguments {
  CUtensorMap input_map, weight_map;
  SingleTapPlan plan;
  Images input, output, residual;
  Epilogue<float> epilogue;
  Raster image, taps;  // their first axis is the depth
  Divisor image_pixels, column_tiles, tap_count;
  int pixels, tiles, channels, outputs, chunks;
};

template <Math kMath, bool kPlanar, int kColumns>
class Block {
 public:
  __device__ __forceinline__ Block(const SingleTapArguments& a, char* memory)
      : a_(a),
        memory_(memory),
        warp_(warp_index()),
        pipeline_(a.plan.pipeline, shared_address(memory), shared_address(memory) + a.plan.barrier_offset) {
    tile_ = blockIdx.x;
    first_output_ = a.column_tiles.take(tile_) * kColumns;
    tap_ = a.taps.pixel(a.tap_count.take(tile_));
  }

  __device__ __forceinline__ void run() {
    const int threads = a_.plan.groups * kWarpgroup;
    if (warp_ == 0) pipeline_.initialize(1 + kPlanar * threads, threads / kWarp);
    if (threadIdx.x == threads && !kPlanar) prefetch_tensor_map(a_.input_map);
    if (threadIdx.x == threads) prefetch_tensor_map(a_.weight_map);
    fence_async_proxy();
    __syncthreads();
    if (warp_ * kWarp < threads) return multiply_and_store();
    if (lane_index() == 0) copy_operands();
  }

 private:
  using T = Element<kMath>;
  using Sums = float[kColumns / 2];
  static constexpr int kChunk = kRowBytes / sizeof(T);  // channels
  static constexpr int kAcrossBoxes = ceil_div(kColumns, kAcrossOutputs);
  // A warp's stage has a line of floats for each pixel, or in NCHW for each channel. The pitch spreads the banks.
  static constexpr int kLines = kPlanar ? kColumns : kWarpPixels, kLength = kPlanar ? kWarpPixels : kColumns;
  static constexpr int kPitch = kLength + (kPlanar ? 4 : 8);

  __device__ __forceinline__ bool across() const { return sizeof(T) == 2 && a_.plan.weights_across; }
  __device__ __forceinline__ int weight_bytes() const {
    return across() ? kAcrossBoxes * kAcrossBytes : kColumns * kRowBytes;
  }
  __device__ __forceinline__ void await_previous() const {
    a_.plan.debug & 1 ? await_previous_kernel() : await_previous_kernel_alone();
  }

  // ---- The copying thread

  template <typename Action>
  __device__ __forceinline__ void each_weight_box(int chunk, const Action& action) const {
    if (!across()) return action(0, Coordinates{chunk * kChunk, tap_.x, tap_.y, first_output_, tap_.n});
    VK_EACH(box, kAcrossBoxes) {
      action(box * kAcrossBytes, {first_output_ + box * kAcrossOutputs, tap_.x, tap_.y, chunk * kChunk, tap_.n});
    }
  }

  // The blocks that read the same weights share them out, and ask L2 for them while the previous kernel runs.
  __device__ __forceinline__ void copy_operands() {
    const int pixels = a_.plan.groups * kGroupPixels;
    VK_ROLLED
    for (int chunk = tile_; chunk < a_.plan.preloaded_chunks; chunk += a_.tiles) {
      each_weight_box(chunk, [&](int, Coordinates at) { tma_prefetch(a_.weight_map, at); });
    }
    await_previous();
    VK_ROLLED
    for (int chunk = 0; chunk < a_.chunks; ++chunk, pipeline_.advance()) {
      const uint32_t slot = pipeline_.data(), full = pipeline_.full();
      pipeline_.await_vacant();
      mbarrier_expect(full, weight_bytes() + !kPlanar * pixels * kRowBytes);
      if (!kPlanar) tma_load(slot + weight_bytes(), a_.input_map, full, {chunk * kChunk, tile_ * pixels});
      each_weight_box(chunk, [&](int offset, Coordinates at) { tma_load(slot + offset, a_.weight_map, full, at); });
    }
  }

  // ---- The multiplying warps

  // Each half of a warp holds the offsets of its pixels in a tensor, with -1 beyond the last.
  __device__ __forceinline__ int locate(const Images& tensor) const {
    const int pixel = tile_ * a_.plan.groups * kGroupPixels + warp_ * kWarpPixels + lane_index() % kWarpPixels;
    const int within = tensor.pixel.dot(a_.image.pixel(a_.image_pixels.remainder(pixel))) + tensor.tap.dot(tap_);
    return pixel < a_.pixels ? a_.image_pixels.quotient(pixel) * tensor.image + within : -1;
  }

  __device__ __forceinline__ void multiply_and_store() {
    const int output = locate(a_.output), residual = locate(a_.residual);
    const auto prepare = [&] { fetch_residual(residual), stage_terms(); };
    Sums sums = {};
    if constexpr (kPlanar) {
      multiply_planes(sums, prepare);
    } else {
      await_previous();
      prepare();
      multiply_rows(sums);
    }
    named_sync(1, a_.plan.groups * kWarpgroup);  // the stages lie over the pipeline
    stage_sums(sums);
    sm80::await_copies<0>();
    __syncwarp();
    a_.plan.output_vectors ? store_vectors(output) : store_elements(output, residual);
  }

  __device__ __forceinline__ void multiply_rows(Sums& sums) {
    using Along = std::tuple_element_t<int(kMath), std::tuple<AsFloat16, AsBfloat16, AsTf32>>;
    using Across = std::tuple_element_t<int(kMath), std::tuple<AsFloat16SecondAcross, AsBfloat16SecondAcross, AsTf32>>;
    const uint32_t own = weight_bytes() + warp_ / (kWarpgroup / kWarp) * kGroupPixels * kRowBytes;
    uint32_t held = 0;  // the barrier of the slot that the tensor cores may still read
    const auto walk = [&](auto type, uint32_t unit_bytes, int step_bytes) {
      VK_ROLLED
      for (int chunk = 0; chunk < a_.chunks; ++chunk, held = pipeline_.empty(), pipeline_.advance()) {
        const uint32_t slot = pipeline_.data() & Matrix::kAddressMask;
        const Matrix pixels{slot + own, 8 * kRowBytes}, weights{slot, 8 * kRowBytes, unit_bytes};
        pipeline_.await_filled();
        wgmma_fence();
        VK_EACH(k, kSteps) wgmma(type, sums, pixels.descriptor(k * kStepBytes), weights.descriptor(k * step_bytes), 1);
        wgmma_commit();
        wgmma_wait<1>();
        if (lane_index() == 0 && chunk > 0) mbarrier_arrive(held);
      }
      wgmma_await_all(sums);
    };
    across() ? walk(Across{}, kAcrossBytes, kStepRows * kRowBytes) : walk(Along{}, kVectorBytes, kStepBytes);
  }

  // A warp's part of a slot is [channel][pixel], with the halves of every other pair of channels swapped.
  __device__ __forceinline__ char* plane_at(const Pipeline& at, int channel, int pixel) const {
    const int place = (warp_ * kChunk + channel) * kWarpPixels + (pixel ^ (channel & 2) * 4);
    return memory_ + (at.data() - shared_address(memory_) + kColumns * kRowBytes + place * int{sizeof(T)});
  }

  template <typename Word>
  __device__ __forceinline__ void copy_planes(const Pipeline& to, int chunk, int offset) const {
    constexpr int kWidth = sizeof(Word) / sizeof(T), kLanes = kWarpPixels / kWidth, kTogether = kWarp / kLanes;
    const int own = lane_index() / kLanes, first = chunk * kChunk + own, left = offset < 0 ? 0 : a_.channels - first;
    const T* from = static_cast<const T*>(a_.input.data) + (offset + first * a_.input.channel);
    VK_EACH(i, kChunk / kTogether) {
      sm80::copy_async<Word>(plane_at(to, own + i * kTogether, lane_index() % kLanes * kWidth),
                             from + i * kTogether * a_.input.channel, i * kTogether < left);
    }
    arrive_after_copies(to.full());
  }

  // A lane's two rows of M are adjacent pixels.
  __device__ __forceinline__ void read_planes(uint4 (&steps)[kSteps]) const {
    pipeline_.await_filled();
    VK_EACH(k, kSteps) {
      const auto pair = [&](int channel) {
        return load_shared_pair(shared_address(plane_at(pipeline_, k * 8 + channel, lane_index() / 4 * 2)));
      };
      const uint2 low = pair(lane_index() % 4), high = pair(lane_index() % 4 + 4);
      steps[k] = {low.x, low.y, high.x, high.y};
    }
  }

  template <typename Prepare>
  __device__ __forceinline__ void multiply_planes(Sums& sums, const Prepare& prepare) {
    const bool vectors = a_.plan.input_vectors;
    const int offset = __shfl_sync(~0u, locate(a_.input), vectors ? lane_index() % 4 * 4 : lane_index());
    Pipeline ahead = pipeline_;
    int copied = 0;
    const auto copy_next = [&] {
      vectors ? copy_planes<uint4>(ahead, copied, offset) : copy_planes<uint32_t>(ahead, copied, offset);
      ahead.advance(), ++copied;
    };
    await_previous();
    VK_ROLLED
    while (copied < min(a_.plan.pipeline.slots, a_.chunks)) copy_next();
    prepare();
    uint4 next[kSteps], now[kSteps];
    read_planes(next);
    VK_ROLLED
    for (int chunk = 1; chunk <= a_.chunks; ++chunk) {
      const Matrix weights{pipeline_.data() & Matrix::kAddressMask, 8 * kRowBytes};
      const uint32_t empty = pipeline_.empty();
      VK_EACH(k, kSteps)
      now[k] = {round_tf32(next[k].x), round_tf32(next[k].y), round_tf32(next[k].z), round_tf32(next[k].w)};
      wgmma_fence();
      VK_EACH(k, kSteps) wgmma(AsTf32{}, sums, now[k], weights.descriptor(k * kStepBytes), 1);
      wgmma_commit();
      pipeline_.advance();
      __syncwarp();
      if (copied < a_.chunks) copy_next();
      if (chunk < a_.chunks) read_planes(next);
      wgmma_await_all(sums);
      if (lane_index() == 0) mbarrier_arrive(empty);
    }
  }

  // ---- The epilogue

  // Each output channel's scale and bias.
  __device__ __forceinline__ float2* terms() const {
    return reinterpret_cast<float2*>(memory_ + a_.plan.barrier_offset + kPipelineBarrierBytes);
  }
  __device__ __forceinline__ Vector<T>* residuals() const {
    return reinterpret_cast<Vector<T>*>(terms() + kColumns) + warp_ * (kLines * kLength / kPerVector<T>);
  }
  __device__ __forceinline__ float* stage() const {
    return reinterpret_cast<float*>(memory_) + warp_ * kLines * kPitch;
  }

  __device__ __forceinline__ void stage_terms() const {
    VK_ROLLED
    for (int c = threadIdx.x; c < kColumns; c += a_.plan.groups * kWarpgroup) {
      const auto own = a_.epilogue.template as<T>().channel(min(first_output_ + c, a_.outputs - 1));
      terms()[c] = {own.scale, own.bias};
    }
  }

  __device__ __forceinline__ void stage_sums(const Sums& d) const {
    const int row = lane_index() / 4, column = lane_index() % 4 * 2;
    float* const first = stage() + (kPlanar ? column * kPitch + 2 * row : row * kPitch + column);
    VK_EACH(octet, kColumns / 8) {
      const float4 t = *reinterpret_cast<const float4*>(terms() + octet * 8 + column);
      const float* const sums = d + 4 * octet;
      const float2 upper{fmaf(sums[0], t.x, t.y), fmaf(sums[1], t.z, t.w)};
      const float2 lower{fmaf(sums[2], t.x, t.y), fmaf(sums[3], t.z, t.w)};
      float2* const to = reinterpret_cast<float2*>(first + octet * 8 * (kPlanar ? kPitch : 1));
      to[0] = kPlanar ? float2{upper.x, lower.x} : upper;
      to[(kPlanar ? 1 : 8) * kPitch / 2] = kPlanar ? float2{upper.y, lower.y} : lower;
    }
  }

  // The lanes take turns at the pieces of a warp's tile, which are kWidth values along a line of the stage.
  template <int kWidth>
  struct Piece {
    static constexpr int kCount = kLines * kLength / kWidth;
    int line, along;

    __device__ __forceinline__ explicit Piece(uint32_t index)
        : line(index / (kLength / kWidth)), along(index % (kLength / kWidth) * kWidth) {}
  };

  // Where a piece lies in a tensor, or -1. The whole warp must ask.
  template <int kWidth>
  __device__ __forceinline__ int offset_of(Piece<kWidth> piece, const Images& tensor, int located) const {
    const int pixel = __shfl_sync(~0u, located, kPlanar ? piece.along : piece.line);
    const int channel = first_output_ + (kPlanar ? piece.line : piece.along);
    return pixel >= 0 && channel < a_.outputs ? pixel + channel * tensor.channel : -1;
  }

  __device__ __forceinline__ void fetch_residual(int located) const {
    if (a_.residual.data == nullptr || !a_.plan.output_vectors) return;
    VK_ROLLED
    for (int round = 0; round < Piece<kPerVector<T>>::kCount / kWarp; ++round) {
      const int index = round * kWarp + lane_index(),
                offset = offset_of(Piece<kPerVector<T>>(index), a_.residual, located);
      sm80::copy_async<uint4>(reinterpret_cast<char*>(residuals() + index),
                              static_cast<const T*>(a_.residual.data) + max(offset, 0), offset >= 0);
    }
    sm80::commit_copies();
  }

  __device__ __forceinline__ void store_vectors(int located) const {
    constexpr int kWidth = kPerVector<T>, kRounds = Piece<kWidth>::kCount / kWarp;
    constexpr int kTogether = kRounds % 3 == 0                                ? 3
                              : kRounds % 4 == 0 && kColumns > kAcrossOutputs ? 4
                                                                              : lesser(kRounds, 2);
    VK_ROLLED
    for (int round = 0; round < kRounds; round += kTogether) {
      float values[kTogether][kWidth];
      int offsets[kTogether];
      VK_EACH(i, kTogether) {
        const Piece<kWidth> piece((round + i) * kWarp + lane_index());
        const float4* const staged = reinterpret_cast<const float4*>(stage() + piece.line * kPitch + piece.along);
        VK_EACH(j, kWidth / 4) unpack_vector<float>(same_bits<uint4>(float4(staged[j])), values[i] + 4 * j);
        offsets[i] = offset_of(piece, a_.output, located);
      }
      if (a_.residual.data != nullptr) VK_EACH(i, kTogether) {
          const Vector<T> others = residuals()[(round + i) * kWarp + lane_index()];
          VK_EACH(c, kWidth) values[i][c] = fmaf(a_.epilogue.beta, float(others.at[c]), values[i][c]);
        }
      Activations::with(a_.epilogue.activation, [&](auto function) {
        VK_EACH(i, kTogether) VK_EACH(c, kWidth) values[i][c] = value_for<T>(function, values[i][c], a_.epilogue.slope);
      });
      VK_EACH(i, kTogether) {
        const uint4 vector = pack_vector<T>(values[i]);
        if (offsets[i] >= 0) *reinterpret_cast<uint4*>(static_cast<T*>(a_.output.data) + offsets[i]) = vector;
      }
    }
  }

  __device__ __forceinline__ void store_elements(int output, int residual) const {
    constexpr int kTogether = 4;
    VK_ROLLED
    for (int round = 0; round < Piece<1>::kCount / kWarp; round += kTogether) {
      float values[kTogether];
      VK_EACH(i, kTogether) {
        const Piece<1> piece((round + i) * kWarp + lane_index());
        values[i] = stage()[piece.line * kPitch + piece.along];
        if (a_.residual.data == nullptr) continue;
        const int offset = offset_of(piece, a_.residual, residual);
        values[i] = fmaf(a_.epilogue.beta, float(static_cast<const T*>(a_.residual.data)[max(offset, 0)]), values[i]);
      }
      Activations::with(a_.epilogue.activation, [&](auto function) {
        VK_EACH(i, kTogether) values[i] = value_for<T>(function, values[i], a_.epilogue.slope);
      });
      VK_EACH(i, kTogether) {
        const int offset = offset_of(Piece<1>((round + i) * kWarp + lane_index()), a_.output, output);
        if (offset >= 0) static_cast<T*>(a_.output.data)[offset] = T(values[i]);
      }
    }
  }

  const SingleTapArguments& a_;
  char* memory_;
  int warp_;
  Pipeline pipeline_;
  int tile_, first_output_;
  Pixels tap_;
};

// Of the largest blocks, which sets the registers. The planner counts on it.
constexpr int resident_blocks(bool planar, int columns) {
  const int held = columns + (planar ? 64 : 0);
  return held <= 32 ? 4 : held <= 64 ? 3 : held <= 128 ? 2 : 1;
}

template <Math kMath, bool kPlanar, int kColumns>
__global__ void __launch_bounds__(kMostGroups* kWarpgroup + kWarp, resident_blocks(kPlanar, kColumns))
    single_tap(const __grid_constant__ SingleTapArguments a) {
  extern __shared__ __align__(1024) char memory[];
  Block<kMath, kPlanar, kColumns>(a, memory).run();
}

template <Math kMath, bool kPlanar, int... kColumns>
void launch_among(const SingleTapArguments& a, const Call& call) {
  const LaunchShape shape{int64_t{a.tiles} * a.tap_count.value * a.column_tiles.value,
                          a.plan.groups * kWarpgroup + kWarp, a.plan.shared_bytes};
  const auto start = [&]<int kWidth>() {
    launch<single_tap<kMath, kPlanar, kWidth>, Start::kOverlapped>(shape, call, a);
    return true;
  };
  if (!((a.plan.columns == kColumns && start.template operator()<kColumns>()) || ...)) {
    throw std::invalid_argument("no single-tap kernel was built for this plan");
  }
}

void encode_maps(SingleTapArguments& a, const Problem& p, const Call& call) {
  const SingleTapPlan& plan = a.plan;
  const int chunk = kRowBytes / element_bytes(plan.math);
  TmaTensor{call.weight, p.weight, plan.math}.encode_boxes(
      a.weight_map, {plan.weights_across ? kAcrossOutputs : plan.columns, chunk, 1, 1, 1},
      plan.weights_across ? kByOutputs : kByRows);
  if (plan.planar) return;
  TmaTensor{call.input, all_in_one_row(p.input), plan.math}.encode_boxes(
      a.input_map, {1, chunk, 1, 1, plan.groups * kGroupPixels}, kByRows);
}

}  // namespace

void run_single_tap(const SingleTapPlan& plan, const Problem& p, const Call& call) {
  const bool transposed = p.form == Form::kTransposed;
  const Dims &coarse = transposed ? p.input.size : p.output.size, &filter = p.weight.size;
  const Triple one{1, 1, 1}, read = transposed ? one : p.stride, written = transposed ? p.stride : one;
  const Raster image = Raster::of({int(coarse.z), int(coarse.y), int(coarse.x)});
  const Raster taps = Raster::of({int(filter.z), int(filter.y), int(filter.x)});
  SingleTapArguments a{
      .plan = plan,
      .input = Images::of(call.input, p.input, read),
      .output = Images::of(call.output, p.output, written),
      .residual = Images::of(p.extras.has_residual ? call.extras.residual : nullptr, p.extras.residual, written),
      .epilogue = Epilogue<float>::of(p, call),
      .image = image,
      .taps = taps,
      .image_pixels = image.count,
      .column_tiles = ceil_div<int64_t>(filter.n, plan.columns),
      .tap_count = taps.count,
      .pixels = int(coarse.n * image.count),
      .tiles = int(ceil_div<int64_t>(coarse.n * image.count, plan.groups * kGroupPixels)),
      .channels = int(filter.c),
      .outputs = int(filter.n),
      .chunks = int(ceil_div<int64_t>(filter.c * element_bytes(plan.math), kRowBytes))};
  a.input.tap = {};
  encode_maps(a, p, call);
  if (plan.planar) return launch_among<Math::kTf32, true, 32, 64, 96, 128, 192>(a, call);
  Maths<Math::kFloat16, Math::kBfloat16, Math::kTf32>::with(
      plan.math, [&](auto math) { launch_among<math.value, false, 16, 32, 48, 64, 96, 128, 192, 256>(a, call); });
}

}  // namespace vk::sm90
