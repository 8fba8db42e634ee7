// The top of the optimisation ladder: one short kernel that takes up Hopper's features one at a time.
//
// It computes a 3x3 convolution of stride 1 in fp16, channels innermost. A job is 16x16 pixels by 64 output channels,
// and one block on each multiprocessor takes job after job. For each tap and each chunk of 64 inputs, it brings
// [64 outputs][64 inputs] weights and [256 pixels][64 inputs] values into shared memory, and adds up their product.
// Two warpgroups share the weights, and each takes eight columns of pixels.
//
// Every row in shared memory is 128 bytes, and is swizzled as wgmma and TMA expect it.
#include "common/epilogue.h"
#include "sm80/mma.cuh"
#include "sm80/ptx.cuh"
#include "sm90/pipeline.cuh"
#include "sm90/tensor_map.cuh"
#include "study/plans.h"
#include "wgmma.cuh"

namespace vk::study {
namespace {

using namespace sm90;
using enum HopperStep;

// As in vggkernels/planner/study/hopper.py.
constexpr int kFilter = 3;
constexpr int kSide = 16, kChannels = kRowBytes / sizeof(Float16);  // of a job; a chunk has as many inputs
constexpr int kOctet = 8;                                           // rows that the tensor cores read together
constexpr int kConsumers = kSide / kOctet * kWarpgroup, kGroupPixels = kSide * kOctet;
constexpr int kSums = kChannels * kGroupPixels / kWarpgroup;  // of one thread
constexpr int kRowVectors = kRowBytes / kVectorBytes, kVectorChannels = kPerVector<Float16>;

// Shared memory, in order: a stage for each warpgroup's output, slots of weights, slots of input, and barriers.
constexpr int kSwizzleBytes = kOctet * kRowBytes;  // the pattern's period, at which each of them must start
constexpr int kStageBytes = kGroupPixels * kRowBytes, kWeightBytes = kChannels * kRowBytes;
constexpr int kWeightSlots = 8, kAllInputBytes = 128 << 10;
constexpr int kWeightOffset = kConsumers / kWarpgroup * kStageBytes;
constexpr int kInputOffset = kWeightOffset + kWeightSlots * kWeightBytes;
constexpr int kBarrierOffset = kInputOffset + kAllInputBytes;
constexpr int kSharedBytes = kSwizzleBytes + kBarrierOffset + 2 * kPipelineBarrierBytes;

// The side of the box of input pixels that one load brings.
template <HopperStep kStep>
constexpr int kBoxSide = kStep >= kPatch ? kSide + kFilter - 1 : kSide;

template <HopperStep kStep>
constexpr int kBlockThreads = kStep >= kPipeline ? kConsumers + kWarp : kConsumers;

struct Arguments {
  CUtensorMap input_map, weight_map, output_map;
  Problem problem;
  const Float16 *input, *weight;
  Epilogue<Float16> epilogue;
  PipelinePlan inputs, weights;
  Raster tiles;
  Divisor channel_blocks;
  int jobs, blocks;
};

// The first output pixel and channel of a job.
struct Job {
  Pixels at;
  int channel;

  __device__ __forceinline__ Job(const Arguments& a, int index) {
    channel = a.channel_blocks.take(index) * kChannels;
    const Pixels tile = a.tiles.pixel(index);
    at = {tile.n, tile.y * kSide, tile.x * kSide};
  }
};

// One tap of the chunk of inputs that starts at `channel`.
struct Tap {
  int y, x, channel;

  __device__ __forceinline__ bool first() const { return y == 0 && x == 0; }
  __device__ __forceinline__ bool last() const { return y == kFilter - 1 && x == kFilter - 1; }
};

template <typename Action>
__device__ __forceinline__ void for_each_tap(const Arguments& a, Action action) {
  for (int channel = 0; channel < a.problem.input.size.c; channel += kChannels) {
    VK_ROLLED
    for (int y = 0; y < kFilter; ++y) {
      VK_EACH(x, kFilter) action(Tap{y, x, channel});
    }
  }
}

// Where a vector of a row lies. The swizzle puts the same vector of eight rows into different banks.
__device__ __forceinline__ uint32_t swizzled(uint32_t row, int vector) {
  return row + (vector ^ row / kRowBytes % kOctet) * kVectorBytes;
}

__device__ __forceinline__ char* pointer_to(uint32_t address) {
  return sm80::shared_memory() + (address - shared_address(sm80::shared_memory()));
}

__device__ __forceinline__ bool contains(const Dims& size, int n, int c, int y, int x) {
  return (n < int(size.n)) & (c < int(size.c)) & (unsigned(y) < unsigned(size.y)) & (unsigned(x) < unsigned(size.x));
}

// ---- Loading

struct Pipelines {
  Pipeline inputs, weights;
};

// Before TMA, every thread works out addresses and bounds, and copies 16 bytes at a time.
__device__ __forceinline__ void load_with_threads(const Arguments& a, const Job& job, Tap tap, const Pipelines& to) {
  constexpr int kRowsAtOnce = kConsumers / kRowVectors;
  const Layout &weight = a.problem.weight, &input = a.problem.input;
  const int row = threadIdx.x / kRowVectors, vector = threadIdx.x % kRowVectors;
  const auto copy = [&](const Pipeline& slot, int round, const Float16* from, bool real) {
    char* first = pointer_to(swizzled(slot.data() + row * kRowBytes, vector));
    sm80::copy_async<uint4>(first + round * kRowsAtOnce * kRowBytes, real ? from : a.input, real);
  };
  const int c = tap.channel + vector * kVectorChannels, output = job.channel + row;
  const int y = job.at.y + tap.y - a.problem.padding.y + row / kSide;
  const int x = job.at.x + tap.x - a.problem.padding.x + row % kSide;
  const Float16* weights = a.weight + weight.offset(output, 0, tap.y, tap.x) + c;
  const Float16* values = a.input + input.offset(job.at.n, 0, y, x) + c;
  __syncthreads();
  VK_EACH(round, kChannels / kRowsAtOnce) {
    const int n = round * kRowsAtOnce;
    copy(to.weights, round, weights + n * weight.stride.n, contains(weight.size, output + n, c, 0, 0));
  }
  VK_EACH(round, kSide * kSide / kRowsAtOnce) {
    const int dy = round * kRowsAtOnce / kSide;
    copy(to.inputs, round, values + dy * input.stride.y, contains(input.size, job.at.n, c, y + dy, x));
  }
  sm80::commit_copies();
  sm80::await_copies<0>();
  fence_async_proxy();
  __syncthreads();
}

__device__ __forceinline__ void request_box(Pipeline& pipeline, const CUtensorMap& map, int rows, Coordinates at) {
  pipeline.await_vacant();
  mbarrier_expect(pipeline.full(), rows * kRowBytes);
  tma_load(pipeline.data(), map, pipeline.full(), at);
  pipeline.advance();
}

// With TMA, one thread names two boxes. A patch is the first tap's box, grown to cover the other eight.
template <HopperStep kStep>
__device__ __forceinline__ void load_with_tma(const Arguments& a, const Job& job, Tap tap, Pipelines& to) {
  if (kStep < kPatch || tap.first()) {
    const int top = job.at.y + tap.y - a.problem.padding.y, left = job.at.x + tap.x - a.problem.padding.x;
    request_box(to.inputs, a.input_map, kBoxSide<kStep> * kBoxSide<kStep>, {tap.channel, left, top, job.at.n});
  }
  request_box(to.weights, a.weight_map, kChannels, {tap.channel, tap.x, tap.y, job.channel});
}

// ---- Multiplying
//
// Both ways leave warp w of a warpgroup with channels 16 w to 16 w + 15. In row y of the job, lane l holds columns
// 2 (l % 4) and the next: sums 4 y and 4 y + 1 are those of channel l / 4, and the other two those of channel l / 4
// + 8.

// mma.sync takes its operands from registers, so each of the four warps has to read all the pixels.
__device__ __forceinline__ void multiply_with_mma(float (&sums)[kSums], Matrix weights, Matrix pixels) {
  const int warp = threadIdx.x % kWarpgroup / kWarp, lane = lane_index();
  auto& rows = reinterpret_cast<float (&)[kSide][4]>(sums);
  const uint32_t channel = weights.address + (warp * kStepRows + lane % kStepRows) * kRowBytes;
  const uint32_t pixel = pixels.address + lane / kStepRows * pixels.octet_bytes + lane % kOctet * kRowBytes;
#pragma unroll 2  // with more, the fragments outgrow the registers
  for (int k = 0; k < kRowBytes / kStepBytes; ++k) {
    const uint4 left = sm80::load_matrices(pointer_to(swizzled(channel, 2 * k + lane / kStepRows)));
    const char* first = pointer_to(swizzled(pixel, 2 * k + lane / kOctet % 2));  // rows of a box are swizzled alike
    VK_EACH(pair, kSide / 2) {
      const uint4 right = sm80::load_matrices(first + 2 * pair * pixels.octet_bytes);
      mma<Math::kFloat16>(rows[2 * pair], left, {right.x, right.y});
      mma<Math::kFloat16>(rows[2 * pair + 1], left, {right.z, right.w});
    }
  }
}

// wgmma reads shared memory itself, once for all four warps.
__device__ __forceinline__ void multiply_with_wgmma(float (&sums)[kSums], Matrix weights, Matrix pixels) {
  wgmma_fence();
  VK_EACH(k, kRowBytes / kStepBytes) {
    wgmma(AsFloat16{}, sums, weights.descriptor(k * kStepBytes), pixels.descriptor(k * kStepBytes), true);
  }
  wgmma_commit();
  wgmma_await_all(sums);
}

// In a patch, a tap only moves the address at which the pixels start.
template <HopperStep kStep>
__device__ __forceinline__ void multiply(float (&sums)[kSums], Tap tap, int group, const Pipelines& from) {
  const int first_pixel = group * kOctet + (kStep >= kPatch ? tap.y * kBoxSide<kStep> + tap.x : 0);
  const Matrix weights{from.weights.data(), kOctet * kRowBytes};
  const Matrix pixels{from.inputs.data() + first_pixel * kRowBytes, kBoxSide<kStep> * kRowBytes};
  if constexpr (kStep >= kWgmma) return multiply_with_wgmma(sums, weights, pixels);
  multiply_with_mma(sums, weights, pixels);
}

__device__ __forceinline__ void release(Pipeline& pipeline) {
  if (lane_index() == 0) mbarrier_arrive(pipeline.empty());
  pipeline.advance();
}

template <HopperStep kStep>
__device__ __forceinline__ void multiply_when_loaded(float (&sums)[kSums], Tap tap, int group, Pipelines& from) {
  if (kStep < kPatch || tap.first()) from.inputs.await_filled();
  from.weights.await_filled();
  __syncwarp();
  multiply<kStep>(sums, tap, group, from);
  if (kStep < kPatch || tap.last()) release(from.inputs);
  release(from.weights);
}

// ---- The epilogue

// A thread holds two channels of many pixels, and the output wants a pixel's channels together. The stage transposes.
class Stage {
 public:
  __device__ __forceinline__ Stage(const Arguments& a, const Job& job, int group, uint32_t shared)
      : a_(a), job_(job), group_(group), address_(shared + group * kStageBytes) {
    VK_EACH(i, 2) biases_[i] = a.epilogue.fetch_bias(channel(i));
  }

  __device__ __forceinline__ void fill(const float (&sums)[kSums]) const {
    const Epilogue<Float16>::Channel terms[] = {a_.epilogue.channel(channel(0), biases_[0]),
                                                a_.epilogue.channel(channel(1), biases_[1])};
    const int vector = thread() / kWarp * 2 + lane_index() / kOctet % 2;
    if (thread() == 0) await_stores_read();
    meet();
    VK_EACH(y, kSide) {
      Vector<Float16, 2> pairs[2];
      VK_EACH(i, 4) pairs[i / 2].at[i % 2] = a_.epilogue.apply<Floors>(sums[4 * y + i], terms[i / 2]);
      const uint32_t row = address_ + (y * kOctet + lane_index() % kOctet) * kRowBytes;
      store_transposed(swizzled(row, vector), same_bits<uint32_t>(pairs[0]), same_bits<uint32_t>(pairs[1]), true);
    }
    fence_async_proxy();
    meet();
  }

  // The tensor cores wait while the warpgroup does this.
  __device__ __forceinline__ void store_with_threads() const {
    const Layout& output = a_.problem.output;
    const int vector = thread() % kRowVectors, c = job_.channel + vector * kVectorChannels;
    for (int pixel = thread() / kRowVectors; pixel < kGroupPixels; pixel += kWarpgroup / kRowVectors) {
      const int y = job_.at.y + pixel / kOctet, x = left() + pixel % kOctet;
      if (!contains(output.size, job_.at.n, c, y, x)) continue;
      Float16* to = static_cast<Float16*>(a_.epilogue.outputs) + output.offset(job_.at.n, 0, y, x) + c;
      *reinterpret_cast<uint4*>(to) = load_shared(swizzled(address_ + pixel * kRowBytes, vector));
    }
  }

  // This returns at once, and TMA empties the stage while the next job multiplies.
  __device__ __forceinline__ void store_with_tma() const {
    if (thread() != 0) return;
    tma_store(a_.output_map, address_, {job_.channel, left(), job_.at.y, job_.at.n});
    commit_stores();
  }

 private:
  __device__ __forceinline__ static int thread() { return threadIdx.x % kWarpgroup; }
  __device__ __forceinline__ int left() const { return job_.at.x + group_ * kOctet; }
  __device__ __forceinline__ void meet() const { named_sync(1 + group_, kWarpgroup); }  // barrier 0 is the block's

  // A channel past the last takes the last one's bias, and is never stored.
  __device__ __forceinline__ int channel(int which) const {
    const int own = thread() / kWarp * kStepRows + which * kOctet + lane_index() / 4;
    return lesser<int>(job_.channel + own, a_.problem.output.size.c - 1);
  }

  const Arguments& a_;
  Job job_;
  int group_;
  uint32_t address_, biases_[2];
};

// ---- The two roles

// The producer runs ahead of the consumers by as many slots as there are, from one job into the next.
template <HopperStep kStep>
__device__ __forceinline__ void produce(const Arguments& a, Pipelines to) {
  for (int index = blockIdx.x; index < a.jobs; index += a.blocks) {
    const Job job(a, index);
    for_each_tap(a, [&](Tap tap) { load_with_tma<kStep>(a, job, tap, to); });
  }
}

// Until there is a producer, the consumers load each tap themselves and wait for it.
template <HopperStep kStep>
__device__ __forceinline__ void consume(const Arguments& a, Pipelines from, int group, uint32_t shared) {
  Pipelines to = from;
  for (int index = blockIdx.x; index < a.jobs; index += a.blocks) {
    const Job job(a, index);
    const Stage stage(a, job, group, shared);
    float sums[kSums] = {};
    for_each_tap(a, [&](Tap tap) {
      if constexpr (kStep < kTma) {
        load_with_threads(a, job, tap, to);
        multiply<kStep>(sums, tap, group, from);
      } else {
        if (kStep < kPipeline && threadIdx.x == 0) load_with_tma<kStep>(a, job, tap, to);
        multiply_when_loaded<kStep>(sums, tap, group, from);
      }
    });
    stage.fill(sums);
    kStep >= kOverlappedEpilogue ? stage.store_with_tma() : stage.store_with_threads();
  }
  await_stores_read();  // shared memory must outlive them
}

template <HopperStep kStep>
__global__ void __launch_bounds__(kBlockThreads<kStep>, 1) hopper_step(const __grid_constant__ Arguments a) {
  const uint32_t shared = ceil_div<uint32_t>(shared_address(sm80::shared_memory()), kSwizzleBytes) * kSwizzleBytes;
  const uint32_t barriers = shared + kBarrierOffset;
  const Pipelines pipelines{{a.inputs, shared, barriers}, {a.weights, shared, barriers + kPipelineBarrierBytes}};
  const int warp = warp_index();
  if (warp == 0) {
    pipelines.inputs.initialize(1, kConsumers / kWarp);
    pipelines.weights.initialize(1, kConsumers / kWarp);
  }
  fence_async_proxy();
  __syncthreads();
  await_previous_kernel();  // an overlapped launch has done all of the above while that kernel ran

  if (warp < kConsumers / kWarp) {
    consume<kStep>(a, pipelines, warp * kWarp / kWarpgroup, shared);
  } else if (kStep >= kPipeline && lane_index() == 0) {
    produce<kStep>(a, pipelines);
  }
}

template <HopperStep kStep>
void run_step(const HopperPlan& plan, const Problem& problem, Call call) {
  constexpr int kBox = kBoxSide<kStep>;
  constexpr int kSlotBytes = ceil_div(kBox * kBox * kRowBytes, kSwizzleBytes) * kSwizzleBytes;
  const Dims outputs = problem.output.size;
  Arguments a = {.problem = problem,
                 .input = static_cast<const Float16*>(call.input),
                 .weight = static_cast<const Float16*>(call.weight),
                 .epilogue = Epilogue<Float16>::of(problem, call)};
  a.inputs = {kInputOffset, kSlotBytes, kStep >= kPipeline ? kAllInputBytes / kSlotBytes : 1};
  a.weights = {kWeightOffset, kWeightBytes, kStep >= kPipeline ? kWeightSlots : 1};
  a.tiles = Raster::of({int(outputs.n), ceil_div<int>(outputs.y, kSide), ceil_div<int>(outputs.x, kSide)});
  a.channel_blocks = Divisor(ceil_div<int64_t>(outputs.c, kChannels));
  a.jobs = a.tiles.count * a.channel_blocks.value;
  a.blocks = plan.blocks;

  const auto encode = [](CUtensorMap& map, void* data, const Layout& layout, Dims box) {
    TmaTensor{data, layout, Math::kFloat16}.encode_boxes(map, box, kByRows);
  };
  encode(a.input_map, call.input, problem.input, {1, kChannels, 1, kBox, kBox});
  encode(a.weight_map, call.weight, problem.weight, {kChannels, kChannels, 1, 1, 1});
  encode(a.output_map, call.output, problem.output, {1, kChannels, 1, kSide, kOctet});
  launch<hopper_step<kStep>, Start::kOverlapped>({a.blocks, kBlockThreads<kStep>, kSharedBytes}, call, a);
}

}  // namespace

// The last step changes only how the kernel is launched.
void run_hopper(const HopperPlan& plan, const Problem& problem, const Call& given) {
  constexpr decltype(&run_step<kPlain>) kRuns[] = {run_step<kPlain>,
                                                   run_step<kWgmma>,
                                                   run_step<kTma>,
                                                   run_step<kPipeline>,
                                                   run_step<kPatch>,
                                                   run_step<kOverlappedEpilogue>,
                                                   run_step<kOverlappedEpilogue>};
  Floors::require(problem.activation);
  const DeviceScope scope(given.device);
  Call call = given;
  call.overlap &= plan.step == kOverlappedLaunch;
  kRuns[int(plan.step)](plan, problem, call);
}

}  // namespace vk::study
