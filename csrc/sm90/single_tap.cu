// Layers in which an output pixel reads a single input pixel: 1x1 filters, and transposed ones as wide as their stride.
//
// These are plain matrix products, and most are over in a few microseconds or wait for DRAM. So a block is small,
// starts and ends quickly, and may share its multiprocessor. Pixels are wgmma's M, and its N fits any number of
// outputs. The taps of a transposed filter count as further outputs. A block keeps its outputs, and walks over tiles of
// pixels. Such products ask more of L2 than those of larger filters, so a cluster can share its loads.
//
// wgmma reads 32-bit operands only along the sum. So in NCHW each warpgroup copies its own pixels, and hands them over
// in registers.
#include "sm90/operands.cuh"
#include "sm90/pack.h"
#include "sm90/single_tap_store.cuh"
#include "sm90/tensor_map.cuh"

namespace vk::sm90 {
namespace {

constexpr int kMostGroups = 2, kMostPlanarSlots = 6, kPreloadedChunks = 4;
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
  CUtensorMap input_map, weight_map, output_map;
  SingleTapPlan plan;
  const void* input_data;
  Images input, output, residual;
  Epilogue<float> epilogue;
  Raster image, taps;  // their first axis is the depth
  Divisor image_pixels;
  Divisor minor;  // the columns count through the outputs first, or in NCHW through the taps
  Divisor pixel_readers, ranks, column_clusters;  // a block's index falls into these, and then its cluster's walker
  uint16_t same_pixels, same_weights;             // the ranks that share a load with the first, or 0
  int input_rows, weight_rows;                    // of a box
  int pixels, channels, outputs, chunks;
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
    if (warp_ == 0) pipeline_.initialize(1, threads / kWarp * a_.ranks.value);
    if (threadIdx.x == threads && !kPlanar) prefetch_tensor_map(a_.input_map);
    if (threadIdx.x == threads) prefetch_tensor_map(a_.weight_map);
    if (threadIdx.x == threads && a_.plan.tma_store) prefetch_tensor_map(a_.output_map);
    fence_async_proxy();
    if (clustered()) publish_barriers(), cluster_meet();
    __syncthreads();
    if (warp_ * kWarp < threads) return multiply_and_store();
    if (lane_index() == 0) copy_operands();
  }

 private:
  using T = Element<kMath>;
  using Results = SingleTapStore<T, kPlanar, kColumns>;
  static constexpr int kChunk = kRowBytes / sizeof(T);  // channels
  using Sums = Results::Sums;
  using Planes = PlaneStage<kChunk, 1>;
  static constexpr int kAcrossBoxes = ceil_div(kColumns, kAcrossOutputs);

  __device__ __forceinline__ bool clustered() const { return a_.ranks.value > 1; }
  __device__ __forceinline__ int cluster() const { return a_.ranks.quotient(blockIdx.x); }
  __device__ __forceinline__ int column_rank() const { return a_.pixel_readers.remainder(blockIdx.x); }
  __device__ __forceinline__ int pixel_rank() const {
    return a_.pixel_readers.quotient(a_.ranks.remainder(blockIdx.x));
  }
  __device__ __forceinline__ int first_column() const {
    return (a_.column_clusters.remainder(cluster()) * a_.plan.pixel_readers + column_rank()) * kColumns;
  }
  __device__ __forceinline__ int first_pixel() const {
    return (a_.column_clusters.quotient(cluster()) * a_.plan.weight_readers + pixel_rank()) * tile_pixels();
  }
  // A block goes on while the first of its cluster has pixels, since that needs its loads.
  __device__ __forceinline__ int end_pixel() const { return a_.pixels + pixel_rank() * tile_pixels(); }
  __device__ __forceinline__ int input_bytes() const { return tile_pixels() * a_.plan.row_bytes; }
  __device__ __forceinline__ int tile_pixels() const { return a_.plan.groups * kGroupPixels; }
  __device__ __forceinline__ int pixel_step() const { return a_.plan.walkers * tile_pixels(); }

  __device__ __forceinline__ bool across() const { return sizeof(T) == 2 && a_.plan.weights_across; }
  __device__ __forceinline__ int weight_bytes() const {
    return across() ? kAcrossBoxes * kAcrossBytes : kColumns * kRowBytes;
  }

  // Resident weights lie before the pipeline, and others after their slot's pixels.
  __device__ __forceinline__ uint32_t weights_of(int chunk) const {
    if (a_.plan.resident) return shared_address(memory_) + chunk * weight_bytes();
    return pipeline_.data() + input_bytes();
  }

  // ---- The copying thread

  // Each of the blocks that share a load asks for some of its rows.
  template <typename Action>
  __device__ __forceinline__ void each_weight_box(int chunk, const Action& action) const {
    const int row = pixel_rank() * a_.weight_rows;
    if (!across()) return action(row * kRowBytes, chunk * kChunk, first_column() + row);
    VK_EACH(box, kAcrossBoxes)
    action(box * kAcrossBytes + row * kRowBytes, first_column() + box * kAcrossOutputs, chunk * kChunk + row);
  }

  // The clusters that read the same weights share them out, and ask L2 for them while the previous kernel runs.
  __device__ __forceinline__ void prefetch_weights() const {
    const int clusters = a_.plan.walkers / a_.plan.weight_readers,
              end = min(a_.chunks, ((a_.plan.debug & 8) ? 16 : kPreloadedChunks) * clusters);
    VK_ROLLED
    for (int chunk = a_.column_clusters.quotient(cluster()); chunk < end; chunk += clusters) {
      each_weight_box(chunk, [&](int, int column, int row) { tma_prefetch(a_.weight_map, column, row); });
    }
  }

  __device__ __forceinline__ void copy_operands() {
    const uint16_t same_pixels = a_.same_pixels << pixel_rank() * a_.plan.pixel_readers;
    const uint16_t same_weights = a_.same_weights << column_rank();
    const int own_row = column_rank() * a_.input_rows;
    const uint64_t kept = l2_policy(true), input_policy = l2_policy(!(a_.plan.debug & 4));
    if (!a_.plan.packed_bytes) prefetch_weights();
    if (a_.plan.debug & 1) asm volatile("griddepcontrol.launch_dependents;");
    await_previous_kernel_alone();
    VK_ROLLED
    for (int pixel = first_pixel(); pixel < end_pixel(); pixel += pixel_step()) {
      const bool weights = !a_.plan.resident || pixel < pixel_step();
      VK_ROLLED
      for (int chunk = 0; chunk < a_.chunks; ++chunk, pipeline_.advance()) {
        const uint32_t full = pipeline_.full(), to = weights_of(chunk);
        pipeline_.await_vacant();
        mbarrier_expect(full, weights * weight_bytes() + !kPlanar * input_bytes());
        if (!kPlanar) {
          tma_load(pipeline_.data() + own_row * a_.plan.row_bytes, a_.input_map, full, chunk * kChunk, pixel + own_row,
                   same_pixels, input_policy);
        }
        if (weights) {
          each_weight_box(chunk, [&](int offset, int column, int row) {
            tma_load(to + offset, a_.weight_map, full, column, row, same_weights, kept);
          });
        }
      }
    }
    // A block must stay until the others have made their last arrivals at its barriers.
    VK_ROLLED
    for (int slot = 0; clustered() && slot < a_.plan.pipeline.slots; ++slot, pipeline_.advance())
      pipeline_.await_vacant();
  }

  // ---- The multiplying warps

  // The offset of a pixel in a tensor, or -1 beyond the last.
  __device__ __forceinline__ int locate(const Images& tensor, int pixel) const {
    const int within = dot(tensor.pixel, a_.image.pixel(a_.image_pixels.remainder(pixel)));
    return pixel < a_.pixels ? a_.image_pixels.quotient(pixel) * tensor.image + within : -1;
  }

  __device__ __forceinline__ void multiply_and_store() {
    const Results results(a_.plan, a_.epilogue, memory_, warp_);
    const auto own = [&] { return Results::Stage::own_pixel(warp_, a_.plan.output_vectors); };
    Lookahead ahead{pipeline_.data(), first_pixel()};
    if (kPlanar) ahead.offset = own_input(ahead.pixel);
    if (a_.plan.debug & 1) asm volatile("griddepcontrol.launch_dependents;");
    await_previous_kernel_alone();
    VK_ROLLED
    for (int slot = 0; kPlanar && slot < a_.plan.pipeline.slots; ++slot) copy_next(ahead);
    describe_columns(results);
    VK_ROLLED
    for (int pixel = first_pixel(); pixel < end_pixel(); pixel += pixel_step()) {
      if (a_.epilogue.residuals != nullptr) results.fetch_residual(locate(a_.residual, pixel + own()));
      Sums sums;
      if constexpr (kPlanar) {
        multiply_planes(sums, ahead, pixel < pixel_step());
      } else {
        multiply_rows(sums);
      }
      if (a_.plan.stage_offset == 0) meet();  // the stages then lie over the pipeline
      results.stage_results(sums);
      if (kPlanar || !a_.plan.tma_store) {
        results.store_by_threads(locate(a_.output, pixel + own()));
      } else if constexpr (!kPlanar) {
        results.store_by_tma(a_.output_map, first_column(), pixel);
      }
    }
    results.await_stage();
  }

  __device__ __forceinline__ void meet() const { named_sync(1, a_.plan.groups * kWarpgroup); }

  // A slot is vacant once every warp of the cluster has said so.
  __device__ __forceinline__ void release(uint32_t empty) const {
    if (!clustered()) {
      if (lane_index() == 0) mbarrier_arrive(empty);
    } else if (lane_index() < a_.ranks.value) {
      mbarrier_arrive_at_rank(empty, lane_index());
    }
  }

  __device__ __forceinline__ void describe_columns(const Results& results) const {
    VK_ROLLED
    for (int own = threadIdx.x; own < kColumns; own += a_.plan.groups * kWarpgroup) {
      int major = first_column() + own;
      const int minor = a_.minor.take(major), channel = kPlanar ? major : minor, tap = kPlanar ? minor : major;
      const bool real = channel < a_.outputs && tap < a_.taps.count;
      const auto offset = [&](const Images& tensor) {
        return real ? channel * tensor.channel + dot(tensor.tap, a_.taps.pixel(tap)) : -1;
      };
      results.describe(own, real ? channel : 0, offset(a_.output), offset(a_.residual));
    }
    meet();
  }

  __device__ __forceinline__ void multiply_rows(Sums& sums) {
    using Across = std::tuple_element_t<int(kMath), std::tuple<AsFloat16SecondAcross, AsBfloat16SecondAcross, AsTf32>>;
    const auto with_steps = [&]<int kSteps>() {
      across() ? walk<Across, kSteps>(sums, kAcrossBytes, kStepRows * kRowBytes)
               : walk<OperandsOf<kMath>, kSteps>(sums, kVectorBytes, kStepBytes);
    };
    if (a_.plan.row_bytes == kRowBytes) return with_steps.template operator()<kRowSteps>();
    a_.plan.row_bytes == kStepBytes ? with_steps.template operator()<1>() : with_steps.template operator()<2>();
  }

  template <typename Type, int kSteps>
  __device__ __forceinline__ void walk(Sums& sums, uint32_t unit_bytes, int step_bytes) {
    constexpr uint32_t kPixelBytes = kSteps * kStepBytes;
    const uint32_t own = warp_ / kGroupWarps * kGroupPixels * kPixelBytes;
    const int chunks = kSteps < kRowSteps ? 1 : a_.chunks;
    __builtin_assume(chunks > 0);
    uint32_t held = 0;  // the barrier of the slot that the tensor cores may still read
    VK_ROLLED
    for (int chunk = 0; chunk < chunks; ++chunk, held = pipeline_.empty(), pipeline_.advance()) {
      const Matrix pixels{(pipeline_.data() & Matrix::kAddressMask) + own, 8 * kPixelBytes, kVectorBytes, kPixelBytes};
      const Matrix weights{weights_of(chunk) & Matrix::kAddressMask, 8 * kRowBytes, unit_bytes};
      pipeline_.await_filled();
      wgmma_fence();
      VK_EACH(k, kSteps)
      wgmma(Type{}, sums, pixels.descriptor(k * kStepBytes), weights.descriptor(k * step_bytes), chunk + k);
      wgmma_commit();
      wgmma_wait<1>();
      if (chunk > 0) release(held);
    }
    wgmma_await_all(sums);
    release(held);
  }

  // ---- The same in NCHW

  // The next chunk that a warpgroup will copy. Only that warpgroup reads it, so it needs none of the pipeline's
  // barriers.
  struct Lookahead {
    uint32_t slot;
    int pixel, chunk = 0, offset = 0;
  };

  __device__ __forceinline__ int own_input(int tile_pixel) const {
    return locate(a_.input, tile_pixel + Planes::own_pixel(warp_, a_.plan.input_vectors));
  }

  __device__ __forceinline__ Planes own_planes(uint32_t slot) const {
    return {memory_ + (slot - shared_address(memory_)) + warp_ / kGroupWarps * kGroupPixels * kRowBytes,
            threadIdx.x % kWarpgroup};
  }

  template <typename Word>
  __device__ __forceinline__ void copy_planes(const Lookahead& at) const {
    using Pieces = Piece<Planes, sizeof(Word) / sizeof(T)>;
    constexpr int kTogether = kChunk / Pieces::kRounds;
    const Planes to = own_planes(at.slot);
    const int first = at.chunk * kChunk + Pieces(to, 0).line, left = at.offset < 0 ? 0 : a_.channels - first;
    const T* from = static_cast<const T*>(a_.input_data) + (at.offset + first * a_.input.channel);
#pragma unroll 4
    for (int round = 0; round < Pieces::kRounds; ++round, from += kTogether * a_.input.channel) {
      sm80::copy_async<Word>(Pieces(to, round).place, from, round * kTogether < left);
    }
  }

  __device__ __forceinline__ void copy_next(Lookahead& at) const {
    if (at.pixel < end_pixel()) {
      a_.plan.input_vectors ? copy_planes<uint4>(at) : copy_planes<uint32_t>(at);
      at.slot = pipeline_.after(at.slot);
      if (++at.chunk == a_.chunks) at.chunk = 0, at.pixel += pixel_step(), at.offset = own_input(at.pixel);
    }
    sm80::commit_copies();
  }

  template <int kSlots = kMostPlanarSlots>
  __device__ __forceinline__ void await_oldest_of(int copies) const {
    if (kSlots == 1 || copies >= kSlots) return sm80::await_copies<kSlots - 1>();
    if constexpr (kSlots > 1) await_oldest_of<kSlots - 1>(copies);
  }

  // Once all warps have met here, they have read the slot before this one, and the next copy can go there.
  __device__ __forceinline__ void read_planes(uint4 (&steps)[kRowSteps], Lookahead& ahead, bool first) const {
    await_oldest_of(a_.plan.pipeline.slots - !first);
    Planes::sync(warp_);
    VK_EACH(k, kRowSteps) {
      const uint2 low = load_shared_pair(shared_address(own_planes(pipeline_.data()).pair(k * 8)));
      const uint2 high = load_shared_pair(shared_address(own_planes(pipeline_.data()).pair(k * 8 + 4)));
      steps[k] = {low.x, low.y, high.x, high.y};
    }
    if (!first) copy_next(ahead);
    pipeline_.await_filled();
  }

  __device__ __forceinline__ void multiply_planes(Sums& sums, Lookahead& ahead, bool first_tile) {
    uint4 next[kRowSteps], now[kRowSteps];
    read_planes(next, ahead, first_tile);
    VK_ROLLED
    for (int chunk = 0; chunk < a_.chunks; ++chunk) {
      const Matrix weights{weights_of(chunk) & Matrix::kAddressMask, 8 * kRowBytes};
      const uint32_t empty = pipeline_.empty();
      VK_EACH(k, kRowSteps)
      now[k] = {round_tf32(next[k].x), round_tf32(next[k].y), round_tf32(next[k].z), round_tf32(next[k].w)};
      wgmma_fence();
      VK_EACH(k, kRowSteps) wgmma(AsTf32{}, sums, now[k], weights.descriptor(k * kStepBytes), chunk + k);
      wgmma_commit();
      pipeline_.advance();
      if (chunk + 1 < a_.chunks) read_planes(next, ahead, false);
      wgmma_await_all(sums);
      release(empty);
    }
  }

  const SingleTapArguments& a_;
  char* memory_;
  int warp_;
  Pipeline pipeline_;
};

// Of the largest blocks, which sets the registers. The planner counts on it.
constexpr int resident_blocks(Math math, int columns) {
  const int held = columns + (math == Math::kTf32 ? 64 : 0);
  return held <= 48 ? 3 : held <= 128 ? 2 : 1;
}

template <Math kMath, bool kPlanar, int kColumns>
__global__ void __launch_bounds__(kMostGroups* kWarpgroup + kWarp, resident_blocks(kMath, kColumns))
    single_tap(const __grid_constant__ SingleTapArguments a) {
  extern __shared__ __align__(1024) char memory[];
  Block<kMath, kPlanar, kColumns>(a, memory).run();
}

using WidthsOf16Bits = std::integer_sequence<int, 16, 32, 48, 64, 80, 96, 128, 160, 192, 256>;
using WidthsOf32Bits = std::integer_sequence<int, 32, 64, 96, 128, 192>;

template <Math kMath, bool kPlanar, int... kColumns>
void launch_among(std::integer_sequence<int, kColumns...>, const SingleTapArguments& a, const Call& call) {
  const LaunchShape shape{int64_t{a.plan.walkers} * a.column_clusters.value * a.plan.pixel_readers,
                          a.plan.groups * kWarpgroup + kWarp, a.plan.shared_bytes, int(a.ranks.value)};
  const auto start = [&]<int kWidth>() {
    launch<single_tap<kMath, kPlanar, kWidth>, Start::kOverlapped>(shape, call, a);
    return true;
  };
  if (!((a.plan.columns == kColumns && start.template operator()<kColumns>()) || ...)) {
    throw std::invalid_argument("no single-tap kernel was built for this plan");
  }
}

// As a matrix, with a row for each column of the product unless they lie across. It packs them where the plan says so.
TmaTensor prepare_weights(const SingleTapArguments& a, const Problem& p, const Call& call) {
  const int columns = a.outputs * a.taps.count;
  const int64_t c = p.weight.stride.c;
  const int64_t step = a.plan.planar && a.taps.count > 1 ? all_in_one_row(p.weight).stride.x : p.weight.stride.n;
  if (a.plan.weights_across) return {call.weight, {{1, columns, 1, 1, a.channels}, {0, step, 0, 0, c}}, a.plan.math};
  if (!a.plan.packed_bytes) return {call.weight, {{1, a.channels, 1, 1, columns}, {0, c, 0, 0, step}}, a.plan.math};
  Problem matrix = p;
  matrix.weight = {{columns, a.channels, 1, 1, 1}, {step, c}};
  run_pack({.math = a.plan.math, .chunks = a.chunks, .weight = true}, matrix, call);
  const int row = a.chunks * kRowBytes / element_bytes(a.plan.math);
  return {call.workspace, {{1, row, 1, 1, columns}, {0, 1, 0, 0, row}}, a.plan.math, false};
}

void encode_maps(SingleTapArguments& a, const Problem& p, const Call& call) {
  const SingleTapPlan& plan = a.plan;
  const int bytes = element_bytes(plan.math);
  prepare_weights(a, p, call).encode_matrix(a.weight_map, kRowBytes / bytes, a.weight_rows, kRowBytes, plan.debug);
  if (plan.planar) return;
  TmaTensor{call.input, all_in_one_row(p.input), plan.math}.encode_matrix(a.input_map, plan.row_bytes / bytes,
                                                                          a.input_rows, plan.row_bytes, plan.debug);
  if (!plan.tma_store) return;
  const int box = box_columns(plan.columns, bytes);
  TmaTensor{call.output, all_in_one_row(p.output), plan.math, false}.encode_matrix(a.output_map, box, kWarpPixels,
                                                                                   swizzle_for(box * bytes));
}

// A bit for each of `count` ranks that lie `step` apart.
uint16_t multicast_mask(int count, int step) { return count == 1 ? 0 : ((1 << count * step) - 1) / ((1 << step) - 1); }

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
                       .minor = plan.planar ? taps.count : filter.n,
                       .pixel_readers = plan.pixel_readers,
                       .ranks = plan.pixel_readers * plan.weight_readers,
                       .column_clusters = ceil_div<int64_t>(filter.n * taps.count, plan.columns * plan.pixel_readers),
                       .same_pixels = multicast_mask(plan.pixel_readers, 1),
                       .same_weights = multicast_mask(plan.weight_readers, plan.pixel_readers),
                       .input_rows = plan.groups * kGroupPixels / plan.pixel_readers,
                       .weight_rows = (plan.weights_across ? kAcrossOutputs : plan.columns) / plan.weight_readers,
                       .pixels = int(coarse.n * image.count),
                       .channels = int(filter.c),
                       .outputs = int(filter.n),
                       .chunks = int(ceil_div<int64_t>(filter.c * element_bytes(plan.math), kRowBytes))};
  encode_maps(a, p, call);
  if (plan.planar) return launch_among<Math::kTf32, true>(WidthsOf32Bits{}, a, call);
  if (plan.math == Math::kTf32) return launch_among<Math::kTf32, false>(WidthsOf32Bits{}, a, call);
  Maths<Math::kFloat16, Math::kBfloat16>::with(
      plan.math, [&](auto math) { launch_among<math.value, false>(WidthsOf16Bits{}, a, call); });
}

}  // namespace vk::sm90
