// Convolution on mma.sync tensor cores: any filter, stride and dilation, in either layout, from sm_75 up.
//
// A convolution is one matrix product per tap, accumulated; a 1x1 filter and a linear layer have just one. A block
// keeps the patch of input under its tile in shared memory. Each lane of ldmatrix names a row of its own, so a tap
// is only an offset on those rows, and a pixel is fetched once however many taps read it.
#include <utility>

#include "sm80/mma.cuh"
#include "sm80/mma/loader.cuh"
#include "sm80/mma/store.cuh"
#include "sm80/pack.h"

namespace vk::sm80 {
namespace {

constexpr int kSliceBytes = 32;  // the depth of one mma

template <typename Shape>
constexpr int kSlices = kChunkBytes / kSliceBytes / Shape::kWarpSets;  // of one warp in each step

// Tensor cores truncate fp32 to TF32, so adding half of TF32's last place rounds it. A NaN comes out quiet, and
// so survives the truncation.
__device__ __forceinline__ uint32_t round_tf32(uint32_t bits) {
  constexpr uint32_t kSignAndExponent = 0xff800000;
  return __float_as_uint(fmaf(__uint_as_float(bits & kSignAndExponent), 0x1p-11f, __uint_as_float(bits)));
}

// One slice of a warp's operands.
template <Math kMath, typename Shape>
struct Fragments {
  uint4 pixels[Shape::kWarpPixels / kSide], weights[Shape::kWarpChannels / kSide];

  __device__ __forceinline__ void multiply_into(Sums<Shape>& sums) const {
#pragma unroll
    for (int i = 0; i < Shape::kWarpPixels / kSide; ++i) {
#pragma unroll
      for (int j = 0; j < Shape::kWarpChannels / kSide; ++j) {
        const uint4 a = rounded(pixels[i]), b = rounded(weights[j]);
        mma<kMath>(sums[i][2 * j], a, {b.x, b.y});
        mma<kMath>(sums[i][2 * j + 1], a, {b.z, b.w});
      }
    }
  }

  __device__ __forceinline__ static uint4 rounded(uint4 words) {
    if constexpr (kMath != Math::kTf32) return words;
    return {round_tf32(words.x), round_tf32(words.y), round_tf32(words.z), round_tf32(words.w)};
  }
};

// The rows of shared memory that this lane names to ldmatrix, in the order that mma takes its operands.
template <Math kMath, typename Shape>
class Reader {
 public:
  __device__ __forceinline__ explicit Reader(const MmaArguments& a) : a_(a) {
    const int lane = threadIdx.x % kWarp, start = Shape::warp_set() * kSlices<Shape> * kSliceBytes;
    weight_ = start + (Shape::first_channel() + lane % 8 + lane / 16 * 8) * kPitch + lane / 8 % 2 * kVectorBytes;
#pragma unroll
    for (int i = 0; i < Shape::kWarpPixels / kSide; ++i) {
      const int pixel = lesser(Shape::first_pixel() + i * kSide + lane % kSide, a.tile.count - 1);
      pixels_[i] = shared_memory() + kWeightPipelineBytes<Shape> + start +
                   dot(a.tile.pixel(pixel), a.pixel_rows) * kPitch + lane / kSide * kVectorBytes;
    }
  }

  __device__ __forceinline__ void begin_chunk() {
    next_patch_ =
        a_.patch_steps.chunk - cycle(patch_slot_, a_.patch_bytes, a_.patch_pipeline_bytes) * a_.patch_pipeline_bytes;
  }

  __device__ __forceinline__ void advance(bool next_chunk) {
    cycle(weight_slot_, kWeightSlotBytes<Shape>, kWeightPipelineBytes<Shape>);
    const int step = cycle(tap_x_, 1, a_.filter.x) ? a_.patch_steps.line : a_.patch_steps.tap;
    const int move = next_chunk ? next_patch_ : step;
#pragma unroll
    for (const char*& row : pixels_) row += move;
  }

  __device__ __forceinline__ Fragments<kMath, Shape> read(int slice) const {
    const char* weights = shared_memory() + weight_slot_ + weight_ + slice * kSliceBytes;
    Fragments<kMath, Shape> fragments;
#pragma unroll
    for (int i = 0; i < Shape::kWarpPixels / kSide; ++i)
      fragments.pixels[i] = load_matrices(pixels_[i] + slice * kSliceBytes);
#pragma unroll
    for (int j = 0; j < Shape::kWarpChannels / kSide; ++j) {
      fragments.weights[j] = load_matrices(weights + j * kSide * kPitch);
    }
    return fragments;
  }

 private:
  const MmaArguments& a_;
  const char* pixels_[Shape::kWarpPixels / kSide];
  int weight_;
  int weight_slot_ = 0, tap_x_ = 0, patch_slot_ = 0;
  int next_patch_ = 0;  // bytes from this chunk's last tap to the next one's first
};

// Copies run kStages - 1 steps ahead of the products, and fragments one slice ahead. The barrier between two steps
// therefore comes before the last slice is multiplied, which hides the first read of the next step.
template <Math kMath, typename Shape>
__device__ __forceinline__ void accumulate(const MmaArguments& a, const Job& job, Sums<Shape>& sums) {
  Loader<Element<kMath>, Shape> loader(a, job);
  Reader<kMath, Shape> reader(a);
  const auto await_next_step = [] {
    await_copies<Shape::kStages - 2>();
    __syncthreads();
  };

  __syncthreads();
#pragma unroll 1
  for (int step = 0; step < Shape::kStages - 1; ++step) {
    if (step < a.lead) loader.fetch_patch();
    loader.fetch_weights();
  }
  await_next_step();
  Fragments<kMath, Shape> fragments = reader.read(0);
#pragma unroll 1
  for (int chunk = 0; chunk < a.chunks; ++chunk) {
    loader.fetch_patch();
    reader.begin_chunk();
    int taps = a.filter.y * a.filter.x;
#pragma unroll 1
    do {
#pragma unroll
      for (int slice = 1; slice <= kSlices<Shape>; ++slice) {
        if (slice == kSlices<Shape>) {
          await_next_step();
          reader.advance(taps == 1);
        }
        const Fragments<kMath, Shape> next = reader.read(slice % kSlices<Shape>);
        if (slice == 1) loader.fetch_weights();
        fragments.multiply_into(sums);
        fragments = next;
      }
    } while (--taps > 0);
  }
  await_copies<0>();
}

template <Math kMath, typename Shape>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kResidentBlocks)
    mma_convolution(const __grid_constant__ MmaArguments a) {
  if constexpr (kHasMma<kMath>) {
    const Job job(a, Shape::kChannels);
    Sums<Shape> sums = {};
    accumulate<kMath, Shape>(a, job, sums);
    const Store<Element<kMath>, Shape> store(a, job);
    __syncthreads();  // the stage takes the place of the pipelines
    if constexpr (Shape::kWarpSets > 1) store.unite(sums);
    if (Shape::warp_set() == 0) store.stage(sums);
    __syncthreads();
    store.empty_stage();
  } else {
    __trap();
  }
}

void pack_weights(MmaArguments& a, int element_bytes, const Call& call) {
  auto& [size, stride] = a.problem.weight;
  const auto packed =
      gather::repack(call.weight, gather::Steps::of(stride, 0), size, 1, element_bytes, call.workspace, call);
  stride = {packed.n, 1, 0, packed.axis[1], packed.axis[2]};
  a.weight = call.workspace;
}

MmaArguments arguments_of(const MmaPlan& plan, const Problem& problem, const Call& call) {
  MmaArguments a = {plan, problem, call.input, call.weight, Epilogue<float>::of(problem, call)};
  Floors::require(problem.activation);
  a.tile = Raster::of(plan.tile);
  a.pooled_tile = Raster::of({plan.tile.n, plan.tile.y / problem.pool, plan.tile.x / problem.pool});
  a.tiles = Raster::of(plan.tiles);
  a.patch = Raster::of(plan.patch);
  const auto rows = [&](Triple step) {
    return Pixels{plan.patch.y * plan.patch.x, int(step.y / plan.sample.y * plan.patch.x), int(step.x / plan.sample.x)};
  };
  a.pixel_rows = rows(problem.stride);
  a.filter = {1, int(problem.weight.size.y), int(problem.weight.size.x)};
  a.patch_bytes = a.patch.count * kPitch;
  a.patch_pipeline_bytes = plan.patch_slots * a.patch_bytes;
  const Pixels taps = rows(problem.dilation);
  a.patch_steps = Steps<int>::of(a.filter, taps.x * kPitch, taps.y * kPitch, a.patch_bytes);
  return a;
}

template <Math kMath, typename Shape>
void run_with(MmaArguments a, const Call& call) {
  using T = Element<kMath>;
  if (a.plan.pack_weight) pack_weights(a, sizeof(T), call);
  const Dims stride = a.problem.weight.stride;
  a.weight_steps = Steps<int64_t>::of(a.filter, stride.x * sizeof(T), stride.y * sizeof(T), kChunkBytes);
  a.lead = ceil_div(Shape::kStages - 1, a.filter.y * a.filter.x);
  a.chunks = ceil_div<int64_t>(a.problem.input.size.c * sizeof(T), kChunkBytes);
  a.channel_blocks = Divisor(ceil_div<int64_t>(a.problem.output.size.c, Shape::kChannels));
  const int64_t blocks = int64_t{a.tiles.count} * a.channel_blocks.value;
  launch<mma_convolution<kMath, Shape>>({blocks, Shape::kThreads, a.plan.shared_bytes}, call, a);
}

template <Math kMath, size_t kIndex = 0>
void run_with_shape(const MmaArguments& a, const Call& call) {
  if constexpr (kMath == Math::kSplit || kIndex == std::tuple_size_v<BlockShapes>) {
    throw std::invalid_argument("the mma.sync kernel is not built for this plan");
  } else if (a.plan.shape == kIndex) {
    run_with<kMath, std::tuple_element_t<kIndex, BlockShapes>>(a, call);
  } else {
    run_with_shape<kMath, kIndex + 1>(a, call);
  }
}

}  // namespace

void run_mma(const MmaPlan& plan, const Problem& problem, const Call& call) {
  with_math(plan.math, [&](auto math) { run_with_shape<math.value>(arguments_of(plan, problem, call), call); });
}

}  // namespace vk::sm80
