// Layers in which an output pixel reads a single input pixel: 1x1 filters, and transposed ones as wide as their stride.
//
// These are plain matrix products, and most are over in a few microseconds or wait for DRAM. So a block is small,
// starts and ends quickly, and may share its multiprocessor. Pixels are wgmma's M, and its N fits any number of
// outputs. The taps of a transposed filter count as further outputs. A block keeps its outputs, and walks over tiles of
// pixels. Such products ask more of L2 than those of larger filters, so a cluster can share its loads.
//
// wgmma reads 32-bit operands from shared memory only along the sum. So in NCHW the pixels pass through registers.
#include "sm90/pack.h"
#include "sm90/single_tap_load.cuh"
#include "sm90/single_tap_store.cuh"
#include "sm90/tensor_map.cuh"

namespace vk::sm90 {
namespace {

// One of the warps that multiply and store.
template <Math kMath, bool kPlanar, int kColumns>
class Consumer {
 public:
  __device__ __forceinline__ Consumer(const SingleTapArguments& a, char* memory, const Pipeline& pipeline, int warp)
      : a_(a), memory_(memory), warp_(warp), pipeline_(pipeline) {}

  __device__ __forceinline__ void run() {
    const Results results(a_.plan, a_.epilogue, memory_, warp_);
    const auto own = [&] { return Results::Stage::own_pixel(warp_, a_.plan.output_vectors); };
    await_previous_kernel_alone();
    describe_columns(results);
    VK_ROLLED
    for (int pixel = a_.first_pixel(); pixel < a_.end_pixel(); pixel += a_.pixel_step()) {
      if (a_.epilogue.residuals != nullptr) results.fetch_residual(a_.locate(a_.residual, pixel + own()));
      Sums sums;
      if constexpr (kPlanar) {
        multiply_planes(sums);
      } else {
        multiply_rows(sums);
      }
      if (a_.plan.stage_offset == 0) meet();  // the stages then lie over the pipeline
      results.stage_results(sums);
      if (kPlanar || !a_.plan.tma_store) {
        results.store_by_threads(a_.locate(a_.output, pixel + own()));
      } else if constexpr (!kPlanar) {
        results.store_by_tma(a_.output_map, blockIdx.x * kColumns, pixel);
      }
    }
    await_stores_read();
  }

 private:
  using T = Element<kMath>;
  using Results = SingleTapStore<T, kPlanar, kColumns>;
  using Sums = Results::Sums;

  __device__ __forceinline__ void meet() const { named_sync(1, a_.plan.groups * kWarpgroup); }

  // Every lane makes the same rounds. Otherwise ptxas would keep the main loop's descriptors out of the uniform
  // registers.
  __device__ __forceinline__ void describe_columns(const Results& results) const {
    VK_ROLLED
    for (int first = warp_ * kWarp; first < kColumns; first += a_.plan.groups * kWarpgroup) {
      const int own = first + lane_index();
      int major = blockIdx.x * kColumns + own;
      const int minor = a_.minor.take(major), channel = kPlanar ? major : minor, tap = kPlanar ? minor : major;
      const bool real = channel < a_.outputs && tap < a_.taps.count;
      const auto offset = [&](const Images& tensor) {
        return real ? channel * tensor.channel + dot(tensor.tap, a_.taps.pixel(tap)) : -1;
      };
      if (own < kColumns) results.describe(own, real ? channel : 0, offset(a_.output), offset(a_.residual));
    }
    meet();
  }

  __device__ __forceinline__ void multiply_rows(Sums& sums) {
    using Across = std::tuple_element_t<int(kMath), std::tuple<AsFloat16SecondAcross, AsBfloat16SecondAcross, AsTf32>>;
    const auto with_steps = [&]<int kSteps>() {
      sizeof(T) == 2 && a_.plan.weights_across ? walk<Across, kSteps>(sums, kAcrossBytes, kStepRows * kRowBytes)
                                               : walk<OperandsOf<kMath>, kSteps>(sums, kVectorBytes, kStepBytes);
    };
    if (a_.plan.row_bytes == kRowBytes) return with_steps.template operator()<kRowSteps>();
    a_.plan.row_bytes == kStepBytes ? with_steps.template operator()<1>() : with_steps.template operator()<2>();
  }

  template <typename Type, int kSteps>
  __device__ __forceinline__ void walk(Sums& sums, uint32_t unit_bytes, int step_bytes) {
    constexpr uint32_t kPixelBytes = kSteps * kStepBytes;
    const uint32_t own = warp_ / kGroupWarps * kGroupPixels * kPixelBytes;
    WeightWalk walk(a_, shared_address(memory_));
    const Release release(a_.cluster.ranks, shared_address(memory_));
    uint32_t held = 0;  // the barrier of the slot that the tensor cores may still read
    int chunk = 0;
    VK_ROLLED
    do {
      const Matrix pixels{(pipeline_.data() + own) & Matrix::kAddressMask, 8 * kPixelBytes, kVectorBytes, kPixelBytes};
      const Matrix weights{walk.next(pipeline_.data()) & Matrix::kAddressMask, 8 * kRowBytes, unit_bytes};
      pipeline_.await_filled();
      wgmma_fence();
      VK_EACH(k, kSteps)
      wgmma(Type{}, sums, pixels.descriptor(k * kStepBytes), weights.descriptor(k * step_bytes), k > 0 || chunk > 0);
      wgmma_commit();
      wgmma_wait<1>();
      release(held, chunk > 0);
      held = pipeline_.empty(), pipeline_.advance();
    } while (kSteps == kRowSteps && ++chunk < a_.chunks);
    wgmma_await_all(sums);
    release(held);
  }

  __device__ __forceinline__ void read_planes(uint4 (&steps)[kRowSteps]) const {
    const int offset = pipeline_.data() - shared_address(memory_) + warp_ / kGroupWarps * kGroupPixels * kRowBytes;
    const PlaneStage<kRowBytes / sizeof(T), 1> planes{memory_ + offset, threadIdx.x % kWarpgroup};
    pipeline_.await_filled();
    VK_EACH(k, kRowSteps) {
      const uint2 low = load_shared_pair(shared_address(planes.pair(k * 8)));
      const uint2 high = load_shared_pair(shared_address(planes.pair(k * 8 + 4)));
      steps[k] = {low.x, low.y, high.x, high.y};
    }
  }

  __device__ __forceinline__ void multiply_planes(Sums& sums) {
    WeightWalk walk(a_, shared_address(memory_));
    const Release release(a_.cluster.ranks, shared_address(memory_));
    uint4 next[kRowSteps], now[kRowSteps];
    read_planes(next);
    int chunk = 0;
    VK_ROLLED
    do {
      const Matrix weights{walk.next(pipeline_.data()) & Matrix::kAddressMask, 8 * kRowBytes};
      const uint32_t empty = pipeline_.empty();
      VK_EACH(k, kRowSteps)
      now[k] = {round_tf32(next[k].x), round_tf32(next[k].y), round_tf32(next[k].z), round_tf32(next[k].w)};
      wgmma_fence();
      VK_EACH(k, kRowSteps) wgmma(AsTf32{}, sums, now[k], weights.descriptor(k * kStepBytes), k > 0 || chunk > 0);
      wgmma_commit();
      pipeline_.advance();
      if (++chunk < a_.chunks) read_planes(next);
      wgmma_await_all(sums);
      release(empty);
    } while (chunk < a_.chunks);
  }

  const SingleTapArguments& a_;
  char* memory_;
  int warp_;
  Pipeline pipeline_;
};

// The planner counts on these.
constexpr int most_registers(Math math, int columns) {
  const int held = columns + (math == Math::kTf32 ? 64 : 0);
  return columns >= 192 ? 168 : held > 128 ? 128 : held > 48 ? 96 : 72;
}

// The multiplying warps come first, then those that copy planes, and last the one that talks to TMA.
VK_PORTABLE int plane_copiers(const SingleTapPlan& plan) { return plan.planar * plan.groups * kPlaneCopiers; }
VK_PORTABLE int threads_of(const SingleTapPlan& plan) { return plan.groups * kWarpgroup + plane_copiers(plan) + kWarp; }

template <Math kMath, bool kPlanar, int kColumns>
__global__ void __maxnreg__(most_registers(kMath, kColumns)) single_tap(const __grid_constant__ SingleTapArguments a) {
  extern __shared__ __align__(1024) char memory[];
  const Pipeline pipeline(a.plan.pipeline, shared_address(memory), shared_address(memory) + a.plan.barrier_offset);
  const int warp = warp_index(), consumers = a.plan.groups * kGroupWarps, last = threads_of(a.plan) / kWarp - 1;
  if (warp == 0) pipeline.initialize(1 + plane_copiers(a.plan), consumers * a.cluster.ranks);
  if (warp == last && is_elected()) {
    if (!kPlanar) prefetch_tensor_map(a.input_map);
    prefetch_tensor_map(a.weight_map);
    if (a.plan.tma_store) prefetch_tensor_map(a.output_map);
  }
  a.cluster.start();
  if (warp < consumers) return Consumer<kMath, kPlanar, kColumns>(a, memory, pipeline, warp).run();
  SingleTapLoad<Element<kMath>, kPlanar, kColumns> load(a, memory, pipeline);
  if (!kPlanar || warp == last) {
    if (is_elected()) load.by_tma();
  } else if constexpr (kPlanar) {
    a.plan.input_vectors ? load.template by_threads<uint4>(warp - consumers)
                         : load.template by_threads<uint32_t>(warp - consumers);
  }
}

using WidthsOf16Bits = std::integer_sequence<int, 16, 32, 48, 64, 80, 96, 128, 160, 192, 256>;
using WidthsOf32Bits = std::integer_sequence<int, 32, 64, 96, 128, 192>;

template <Math kMath, bool kPlanar, int... kColumns>
void launch_among(std::integer_sequence<int, kColumns...>, const SingleTapArguments& a, const Call& call) {
  const SingleTapPlan& plan = a.plan;
  const LaunchShape shape{ceil_div(a.outputs * a.taps.count, plan.columns),
                          threads_of(plan),
                          plan.shared_bytes,
                          plan.pixel_readers,
                          plan.walkers,
                          plan.weight_readers};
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
  prepare_weights(a, p, call).encode_matrix(a.weight_map, kRowBytes / bytes, a.weight_rows, kRowBytes);
  if (plan.planar) return;
  TmaTensor{call.input, all_in_one_row(p.input), plan.math}.encode_matrix(a.input_map, plan.row_bytes / bytes,
                                                                          a.input_rows, plan.row_bytes);
  if (!plan.tma_store) return;
  const int box = box_columns(plan.columns, bytes);
  TmaTensor{call.output, all_in_one_row(p.output), plan.math, false}.encode_matrix(a.output_map, box, kWarpPixels,
                                                                                   swizzle_for(box * bytes));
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
                       .minor = plan.planar ? taps.count : filter.n,
                       .cluster = Multicast::of(plan.pixel_readers, plan.weight_readers),
                       .input_rows = plan.groups * kGroupPixels / plan.pixel_readers,
                       .weight_rows = (plan.weights_across ? kAcrossOutputs : plan.columns) / plan.weight_readers,
                       .input_bytes = plan.groups * kGroupPixels * plan.row_bytes,
                       .weight_bytes = plan.weights_across ? ceil_div(plan.columns, kAcrossOutputs) * kAcrossBytes
                                                           : plan.columns * kRowBytes,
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
