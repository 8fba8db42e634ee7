// Layers in which an output pixel reads a single input pixel: 1x1 filters, and transposed ones as wide as their stride.
//
// These are plain matrix products, and most are over in a few microseconds or wait for DRAM. So a block is small,
// starts and ends quickly, and may share its multiprocessor. Pixels are wgmma's M, and its N fits any number of
// outputs. The taps of a transposed filter count as further outputs. A block keeps its outputs, and walks over tiles of
// pixels.
//
// wgmma reads 32-bit operands only along the sum. So in NCHW each warp copies its own pixels, and hands them over in
// registers.
#include "sm90/operands.cuh"
#include "sm90/single_tap_store.cuh"
#include "sm90/tensor_map.cuh"

namespace vk::sm90 {
namespace {

constexpr int kGroupPixels = 64, kMostGroups = 2, kMostPlanarSlots = 6, kPreloadedChunks = 4;
constexpr int kAcrossOutputs = 64, kAcrossBytes = kAcrossOutputs * kRowBytes;  // a box of weights that lie across

// A tensor of activations, as the product's pixels and the filter's taps step through it.
struct Images {
  int image, channel;
  Pixels pixel, tap;  // their first axis is the depth

  static Images of(const Layout& layout, Triple step) {
    const auto [n, c, z, y, x] = layout.stride;
    return {int(n), int(c), {int(z * step.z), int(y * step.y), int(x * step.x)}, {int(z), int(y), int(x)}};
  }
};

struct SingleTapArguments {
  CUtensorMap input_map, weight_map;
  SingleTapPlan plan;
  const void* input_data;
  Images input, output, residual;
  Epilogue<float> epilogue;
  Raster image, taps;  // their first axis is the depth
  Divisor image_pixels, column_tiles, outputs;
  int pixels, channels, chunks;
};

template <Math kMath, bool kPlanar, int kColumns>
class Block {
 public:
  __device__ __forceinline__ Block(const SingleTapArguments& a, char* memory)
      : a_(a),
        memory_(memory),
        warp_(warp_index()),
        pipeline_(a.plan.pipeline, shared_address(memory), shared_address(memory) + a.plan.barrier_offset) {}

  __device__ __forceinline__ void run() {
    const int threads = a_.plan.groups * kWarpgroup;
    if (warp_ == 0) pipeline_.initialize(1, threads / kWarp);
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
  using Results = SingleTapStore<T, kPlanar, kColumns>;
  static constexpr int kChunk = kRowBytes / sizeof(T);  // channels
  static constexpr int kAcrossBoxes = ceil_div(kColumns, kAcrossOutputs);

  __device__ __forceinline__ int walker() const { return a_.column_tiles.quotient(blockIdx.x); }
  __device__ __forceinline__ int first_column() const { return a_.column_tiles.remainder(blockIdx.x) * kColumns; }
  __device__ __forceinline__ int tile_pixels() const { return a_.plan.groups * kGroupPixels; }
  __device__ __forceinline__ int pixel_step() const { return a_.plan.walkers * tile_pixels(); }

  __device__ __forceinline__ bool across() const { return sizeof(T) == 2 && a_.plan.weights_across; }
  __device__ __forceinline__ int weight_bytes() const {
    return across() ? kAcrossBoxes * kAcrossBytes : kColumns * kRowBytes;
  }

  // Resident weights lie before the pipeline, and others after their slot's pixels.
  __device__ __forceinline__ uint32_t weights_of(int chunk) const {
    if (a_.plan.resident) return shared_address(memory_) + chunk * weight_bytes();
    return pipeline_.data() + tile_pixels() * kRowBytes;
  }

  // ---- The copying thread

  template <typename Action>
  __device__ __forceinline__ void each_weight_box(int chunk, const Action& action) const {
    if (!across()) return action(0, Coordinates{chunk * kChunk, 0, 0, first_column()});
    VK_EACH(box, kAcrossBoxes)
    action(box * kAcrossBytes, {first_column() + box * kAcrossOutputs, 0, 0, chunk * kChunk});
  }

  // The blocks that read the same weights share them out, and ask L2 for them while the previous kernel runs.
  __device__ __forceinline__ void copy_operands() {
    VK_ROLLED
    for (int chunk = walker(); chunk < min(a_.chunks, kPreloadedChunks * a_.plan.walkers); chunk += a_.plan.walkers) {
      each_weight_box(chunk, [&](int, Coordinates at) { tma_prefetch(a_.weight_map, at); });
    }
    await_previous_kernel_alone();
    VK_ROLLED
    for (int pixel = walker() * tile_pixels(); pixel < a_.pixels; pixel += pixel_step()) {
      const bool weights = !a_.plan.resident || pixel < pixel_step();
      VK_ROLLED
      for (int chunk = 0; chunk < a_.chunks; ++chunk, pipeline_.advance()) {
        const uint32_t full = pipeline_.full(), to = weights_of(chunk);
        pipeline_.await_vacant();
        mbarrier_expect(full, weights * weight_bytes() + !kPlanar * tile_pixels() * kRowBytes);
        if (!kPlanar) tma_load(pipeline_.data(), a_.input_map, full, {chunk * kChunk, pixel});
        if (weights)
          each_weight_box(chunk, [&](int offset, Coordinates at) { tma_load(to + offset, a_.weight_map, full, at); });
      }
    }
  }

  // ---- The multiplying warps

  // Each half of a warp holds the offsets of its pixels in a tensor, with -1 beyond the last.
  __device__ __forceinline__ int locate(const Images& tensor, int tile_pixel) const {
    const int pixel = tile_pixel + warp_ * kWarpPixels + lane_index() % kWarpPixels;
    const int within = dot(tensor.pixel, a_.image.pixel(a_.image_pixels.remainder(pixel)));
    return pixel < a_.pixels ? a_.image_pixels.quotient(pixel) * tensor.image + within : -1;
  }

  __device__ __forceinline__ void multiply_and_store() {
    const Results results(a_.plan, a_.epilogue, memory_, warp_);
    const int first = walker() * tile_pixels();
    Lookahead ahead{pipeline_.data(), first};
    if (kPlanar) ahead.offset = own_input(first);
    await_previous_kernel_alone();
    VK_ROLLED
    for (int slot = 0; kPlanar && slot < a_.plan.pipeline.slots; ++slot) copy_next(ahead);
    describe_columns(results);
    VK_ROLLED
    for (int pixel = first; pixel < a_.pixels; pixel += pixel_step()) {
      const bool adds = a_.epilogue.residuals != nullptr;
      if (adds) results.fetch_residual(locate(a_.residual, pixel));
      Sums sums = {};
      if constexpr (kPlanar) {
        multiply_planes(sums, ahead);
      } else {
        multiply_rows(sums);
      }
      if (a_.plan.stage_offset == 0) meet();  // the stages then lie over the pipeline
      results.store(sums, locate(a_.output, pixel), adds ? locate(a_.residual, pixel) : -1);
    }
  }

  __device__ __forceinline__ void meet() const { named_sync(1, a_.plan.groups * kWarpgroup); }

  __device__ __forceinline__ void describe_columns(const Results& results) const {
    VK_ROLLED
    for (int own = threadIdx.x; own < kColumns; own += a_.plan.groups * kWarpgroup) {
      int tap = first_column() + own;
      const int channel = a_.outputs.take(tap);
      const auto offset = [&](const Images& tensor) {
        return tap < a_.taps.count ? channel * tensor.channel + dot(tensor.tap, a_.taps.pixel(tap)) : -1;
      };
      results.describe(own, channel, offset(a_.output), offset(a_.residual));
    }
    meet();
  }

  __device__ __forceinline__ void multiply_rows(Sums& sums) {
    using Along = OperandsOf<kMath>;
    using Across = std::tuple_element_t<int(kMath), std::tuple<AsFloat16SecondAcross, AsBfloat16SecondAcross, AsTf32>>;
    const uint32_t own = warp_ / kGroupWarps * kGroupPixels * kRowBytes;
    uint32_t held = 0;  // the barrier of the slot that the tensor cores may still read
    const auto walk = [&](auto type, uint32_t unit_bytes, int step_bytes) {
      VK_ROLLED
      for (int chunk = 0; chunk < a_.chunks; ++chunk, held = pipeline_.empty(), pipeline_.advance()) {
        const Matrix pixels{(pipeline_.data() & Matrix::kAddressMask) + own, 8 * kRowBytes};
        const Matrix weights{weights_of(chunk) & Matrix::kAddressMask, 8 * kRowBytes, unit_bytes};
        pipeline_.await_filled();
        wgmma_fence();
        VK_EACH(k, kRowSteps)
        wgmma(type, sums, pixels.descriptor(k * kStepBytes), weights.descriptor(k * step_bytes), 1);
        wgmma_commit();
        wgmma_wait<1>();
        if (lane_index() == 0 && chunk > 0) mbarrier_arrive(held);
      }
      wgmma_await_all(sums);
    };
    across() ? walk(Across{}, kAcrossBytes, kStepRows * kRowBytes) : walk(Along{}, kVectorBytes, kStepBytes);
    if (lane_index() == 0) mbarrier_arrive(held);
  }

  // ---- The same in NCHW

  // The next chunk that a warp will copy. Only that warp reads it, so its groups of copies stand in for barriers.
  struct Lookahead {
    uint32_t slot;
    int pixel, chunk = 0, offset = 0;
  };

  __device__ __forceinline__ int own_input(int tile_pixel) const {
    return __shfl_sync(~0u, locate(a_.input, tile_pixel), a_.plan.input_vectors ? lane_index() % 4 * 4 : lane_index());
  }

  // A warp's part of a slot is [channel][pixel], with the halves of every other pair of channels swapped.
  __device__ __forceinline__ uint32_t plane_at(uint32_t slot, int channel, int pixel) const {
    return slot + ((warp_ * kChunk + channel) * kWarpPixels + (pixel ^ (channel & 2) * 4)) * sizeof(T);
  }

  template <typename Word>
  __device__ __forceinline__ void copy_planes(const Lookahead& at) const {
    constexpr int kWidth = sizeof(Word) / sizeof(T), kLanes = kWarpPixels / kWidth, kTogether = kWarp / kLanes;
    const int own = lane_index() / kLanes, first = at.chunk * kChunk + own;
    const int left = at.offset < 0 ? 0 : a_.channels - first;
    const T* from = static_cast<const T*>(a_.input_data) + (at.offset + first * a_.input.channel);
#pragma unroll 4
    for (int i = 0; i < kChunk; i += kTogether, from += kTogether * a_.input.channel) {
      const uint32_t to = plane_at(at.slot, own + i, lane_index() % kLanes * kWidth);
      sm80::copy_async<Word>(memory_ + (to - shared_address(memory_)), from, i < left);
    }
  }

  __device__ __forceinline__ void copy_next(Lookahead& at) const {
    if (at.pixel < a_.pixels) {
      a_.plan.input_vectors ? copy_planes<uint4>(at) : copy_planes<uint32_t>(at);
      at.slot = pipeline_.after(at.slot);
      if (++at.chunk == a_.chunks) at.chunk = 0, at.pixel += pixel_step(), at.offset = own_input(at.pixel);
    }
    sm80::commit_copies();
  }

  template <int kSlots = kMostPlanarSlots>
  __device__ __forceinline__ void await_oldest_copy() const {
    if (kSlots == 1 || a_.plan.pipeline.slots >= kSlots) return sm80::await_copies<kSlots - 1>();
    if constexpr (kSlots > 1) await_oldest_copy<kSlots - 1>();
  }

  // A lane's two rows of M are adjacent pixels.
  __device__ __forceinline__ void read_planes(uint4 (&steps)[kRowSteps]) const {
    await_oldest_copy();
    __syncwarp();
    VK_EACH(k, kRowSteps) {
      const auto pair = [&](int channel) {
        return load_shared_pair(plane_at(pipeline_.data(), k * 8 + channel, lane_index() / 4 * 2));
      };
      const uint2 low = pair(lane_index() % 4), high = pair(lane_index() % 4 + 4);
      steps[k] = {low.x, low.y, high.x, high.y};
    }
    pipeline_.await_filled();
  }

  __device__ __forceinline__ void multiply_planes(Sums& sums, Lookahead& ahead) {
    uint4 next[kRowSteps], now[kRowSteps];
    read_planes(next);
    VK_ROLLED
    for (int chunk = 0; chunk < a_.chunks; ++chunk) {
      const Matrix weights{weights_of(chunk) & Matrix::kAddressMask, 8 * kRowBytes};
      const uint32_t empty = pipeline_.empty();
      VK_EACH(k, kRowSteps)
      now[k] = {round_tf32(next[k].x), round_tf32(next[k].y), round_tf32(next[k].z), round_tf32(next[k].w)};
      wgmma_fence();
      VK_EACH(k, kRowSteps) wgmma(AsTf32{}, sums, now[k], weights.descriptor(k * kStepBytes), 1);
      wgmma_commit();
      pipeline_.advance();
      __syncwarp();
      copy_next(ahead);
      if (chunk + 1 < a_.chunks) read_planes(next);
      wgmma_await_all(sums);
      if (lane_index() == 0) mbarrier_arrive(empty);
    }
  }

  const SingleTapArguments& a_;
  char* memory_;
  int warp_;
  Pipeline pipeline_;
};

// Of the largest blocks, which sets the registers. The planner counts on it.
constexpr int resident_blocks(bool planar, int columns) {
  const int held = columns + (planar ? 64 : 0);
  return held <= 48 ? 3 : held <= 128 ? 2 : 1;
}

template <Math kMath, bool kPlanar, int kColumns>
__global__ void __launch_bounds__(kMostGroups* kWarpgroup + kWarp, resident_blocks(kPlanar, kColumns))
    single_tap(const __grid_constant__ SingleTapArguments a) {
  extern __shared__ __align__(1024) char memory[];
  Block<kMath, kPlanar, kColumns>(a, memory).run();
}

template <Math kMath, bool kPlanar, int... kColumns>
void launch_among(const SingleTapArguments& a, const Call& call) {
  const LaunchShape shape{int64_t{a.plan.walkers} * a.column_tiles.value, a.plan.groups * kWarpgroup + kWarp,
                          a.plan.shared_bytes};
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
  const Dims& size = p.weight.size;
  const Layout weights{{size.n * a.taps.count, size.c, 1, 1, 1}, {p.weight.stride.n, p.weight.stride.c}};
  TmaTensor{call.weight, weights, plan.math}.encode_boxes(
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
  SingleTapArguments a{.plan = plan,
                       .input_data = call.input,
                       .input = Images::of(p.input, read),
                       .output = Images::of(p.output, written),
                       .residual = Images::of(p.extras.residual, written),
                       .epilogue = Epilogue<float>::of(p, call),
                       .image = image,
                       .taps = taps,
                       .image_pixels = image.count,
                       .column_tiles = ceil_div<int64_t>(filter.n * taps.count, plan.columns),
                       .outputs = filter.n,
                       .pixels = int(coarse.n * image.count),
                       .channels = int(filter.c),
                       .chunks = int(ceil_div<int64_t>(filter.c * element_bytes(plan.math), kRowBytes))};
  encode_maps(a, p, call);
  if (plan.planar) return launch_among<Math::kTf32, true, 32, 64, 96, 128, 192>(a, call);
  Maths<Math::kFloat16, Math::kBfloat16, Math::kTf32>::with(
      plan.math, [&](auto math) { launch_among<math.value, false, 32, 48, 64, 96, 128, 192, 256>(a, call); });
}

}  // namespace vk::sm90
