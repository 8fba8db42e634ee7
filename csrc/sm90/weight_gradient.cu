// The weight gradient of 16-bit channels-last layers on wgmma: output channels are M, (tap, input channel) is N,
// and the sum runs over pixels. Both operands lie in shared memory as TMA brings them, a row for each pixel.
//
// A unit is 64 input channels of one tap. Usually each unit is an im2col load of its own. For 3x3 in a plane, one
// load of a tile eight pixels wide serves all nine: a warpgroup takes a row of taps, whose units lie one pixel apart.
// Blocks divide the pixels, and reduce_splits.cu adds up what they leave in the workspace.
#include "common/launch.cuh"
#include "sm90/numbers.cuh"
#include "sm90/pipeline.cuh"
#include "sm90/reduce_splits.h"
#include "sm90/tensor_map.cuh"
#include "wgmma.cuh"

namespace vk::sm90 {
namespace {

constexpr int kUnit = 64;                         // channels
constexpr int kRunPixels = 64;                    // of an im2col load
constexpr int kTileWidth = 8, kHalo = 2;          // of a 3x3 tile
constexpr int kPairPixels = 2 * kStepRows;        // wgmmas go in pairs
constexpr int kWidestUnits = 4, kMostGroups = 3;  // registers allow two warpgroups of the widest

struct WeightGradientArguments {
  CUtensorMap gradient_map, input_map;
  WeightGradientPlan plan;
  Unfolding unfolding;
  Raster tiles;
  Divisor jobs, unit_blocks, taps;
  int outputs, inputs, height;
  int units;                       // of the whole problem
  int output_units, input_units;   // of one block
  int pixels;                      // of one load
  int split_loads, longer_splits;  // the first splits have one load more
  void* result;                    // the weights, or the workspace
  int64_t stride_split, stride_output, stride_tap;
};

struct Share {
  int split, output, unit, first_load, loads;

  __device__ __forceinline__ explicit Share(const WeightGradientArguments& a) {
    const int job = a.jobs.remainder(blockIdx.x);
    split = a.jobs.quotient(blockIdx.x);
    output = a.unit_blocks.quotient(job) * a.output_units * kUnit;
    unit = a.unit_blocks.remainder(job) * a.input_units;
    first_load = split * a.split_loads + min(split, a.longer_splits);
    loads = a.split_loads + (split < a.longer_splits);
  }
};

// A slot holds the block's units of the gradient, and then those of the input.
__device__ __forceinline__ uint32_t input_offset(const WeightGradientArguments& a) {
  return a.output_units * a.pixels * kRowBytes;
}

__device__ __forceinline__ void copy_tiles(const WeightGradientArguments& a, const Share& share, Pipeline pipeline) {
  const Unfolding& u = a.unfolding;
  const int rows = a.plan.tile_rows, channel = a.taps.quotient(share.unit) * kUnit;
  const int front = u.z.lower + a.taps.remainder(share.unit) / a.input_units * u.z.offset_step;
  await_previous_kernel();
  for (int load = share.first_load; load < share.first_load + share.loads; ++load, pipeline.advance()) {
    const Pixels tile = a.tiles.pixel(load);
    const int x = tile.x * kTileWidth, y = tile.y * rows, n = u.z.grid.quotient(tile.n), z = u.z.grid.remainder(tile.n);
    pipeline.await_vacant();
    mbarrier_expect(pipeline.full(), (a.pixels + (rows + kHalo) * (kTileWidth + kHalo)) * kRowBytes);
    tma_load(pipeline.data(), a.gradient_map, pipeline.full(), {share.output, x, y, n, z});
    tma_load(pipeline.data() + input_offset(a), a.input_map, pipeline.full(),
             {channel, x + u.x.lower, y + u.y.lower, n, z * u.z.stride + front});
  }
}

// One warp fetches the gradient, and another the input. Each lane has one unit. Those past the last are left out.
__device__ __forceinline__ void copy_runs(const WeightGradientArguments& a, const Share& share, Pipeline pipeline,
                                          bool input) {
  const Unfolding& u = a.unfolding;
  const int lane = lane_index(), count = input ? min(a.input_units, a.units - share.unit) : a.output_units;
  const int tap = a.taps.remainder(share.unit + lane), line = tap / u.x.filter;
  const Pixels offsets{line / u.y.filter * u.z.offset_step, line % u.y.filter * u.y.offset_step,
                       tap % u.x.filter * u.x.offset_step};
  const int channel = input ? a.taps.quotient(share.unit + lane) * kUnit : share.output + lane * kUnit;
  const uint32_t offset = (input ? input_offset(a) : 0) + lane * kRunPixels * kRowBytes;
  await_previous_kernel();
  for (int load = share.first_load; load < share.first_load + share.loads; ++load, pipeline.advance()) {
    const Voxel corner = u.input_corner(load * kRunPixels);
    pipeline.await_vacant();
    if (lane == 0) mbarrier_expect(pipeline.full(), count * kRunPixels * kRowBytes);
    __syncwarp();
    if (lane < count && input) u.load(pipeline.data() + offset, a.input_map, pipeline.full(), channel, corner, offsets);
    if (lane < count && !input)
      tma_load(pipeline.data() + offset, a.gradient_map, pipeline.full(), {channel, load * kRunPixels, 0, 0});
  }
}

template <Math kMath, int kCount>
__device__ __forceinline__ void accumulate(const WeightGradientArguments& a, const Share& share, Pipeline pipeline,
                                           int group, float (&sums)[kCount]) {
  using Type = std::conditional_t<kMath == Math::kFloat16, AsFloat16BothAcross, AsBfloat16BothAcross>;
  const WeightGradientPlan& plan = a.plan;
  const uint32_t octet = (plan.tile_rows ? kTileWidth + kHalo : 8) * kRowBytes;
  const uint32_t unit = (plan.tile_rows ? 1 : kRunPixels) * kRowBytes;
  const uint32_t own_gradient = plan.share_outputs ? 0 : group * kRunPixels * kRowBytes;
  const uint32_t own_input =
      input_offset(a) + plan.share_outputs * group * (plan.tile_rows ? octet : plan.units * unit);
  uint32_t held = 0;  // the barrier of the slot that the tensor cores may still read
#pragma unroll 1
  for (int load = share.first_load; load < share.first_load + share.loads; ++load, pipeline.advance()) {
    const int rows_left = a.height - a.tiles.pixel(load).y * plan.tile_rows;
    int pixels = plan.tile_rows ? min(a.pixels, rows_left * kTileWidth) : kRunPixels;
    const uint32_t slot = pipeline.data() & Matrix::kAddressMask;
    Matrix gradient{slot + own_gradient, 8 * kRowBytes}, input{slot + own_input, octet, unit};
    pipeline.await_filled();
#pragma unroll 1
    do {
      wgmma_fence();
      wgmma(Type{}, sums, gradient.descriptor(0), input.descriptor(0), true);
      wgmma(Type{}, sums, gradient.descriptor(kStepRows * kRowBytes), input.descriptor(2 * octet), true);
      wgmma_commit();
      gradient.address += kPairPixels * kRowBytes, input.address += kPairPixels / 8 * octet;
      wgmma_wait<1>();
      if (held != 0 && lane_index() == 0) mbarrier_arrive(held);
      held = 0;
    } while ((pixels -= kPairPixels) > 0);
    held = pipeline.empty();
  }
  wgmma_await_all(sums);
}

// Stores one unit of one output channel, of which this lane has two values in every eight.
template <typename T>
__device__ __forceinline__ void store_unit(const WeightGradientArguments& a, const float* sums, int64_t offset,
                                           int channels) {
  const int lane = lane_index() % 4;
  if (a.plan.through_workspace) {
    float2* to = reinterpret_cast<float2*>(static_cast<float*>(a.result) + offset) + lane;
#pragma unroll
    for (int octet = 0; octet < kUnit / 8; ++octet) {
      if (octet * 8 < channels) to[octet * 4] = {sums[octet * 4], sums[octet * 4 + 1]};
    }
    return;
  }
#pragma unroll
  for (int octet = 0; octet < kUnit / 8; octet += 2) {  // neighbours swap halves, so that four lanes fill a sector
    const float* v = sums + octet * 4;
    const uint32_t first = pack_pair<T>(v[0], v[1]), second = pack_pair<T>(v[4], v[5]);
    const uint32_t got = __shfl_xor_sync(~0u, lane % 2 ? first : second, 1);
    const int channel = (octet + lane % 2) * 8 + lane / 2 * 4;
    uint2* to = reinterpret_cast<uint2*>(static_cast<T*>(a.result) + offset + channel);
    if (channel < channels) *to = lane % 2 ? uint2{got, second} : uint2{first, got};
  }
}

template <Math kMath, int kUnits>
__device__ __forceinline__ void multiply_and_store(const WeightGradientArguments& a, const Share& share,
                                                   Pipeline pipeline, int warp) {
  const int group = warp / (kWarpgroup / kWarp);
  float sums[kUnits * kUnit / 2] = {};
  await_previous_kernel();
  accumulate<kMath>(a, share, pipeline, group, sums);
  const int first_output = share.output + (a.plan.share_outputs ? warp % 4 : warp) * 16 + lane_index() / 4;
#pragma unroll
  for (int i = 0; i < 2 * kUnits; ++i) {
    const int unit = share.unit + a.plan.share_outputs * group * kUnits + i / 2, output = first_output + i % 2 * 8;
    const int channel = a.taps.quotient(unit) * kUnit;
    const int64_t offset =
        share.split * a.stride_split + output * a.stride_output + a.taps.remainder(unit) * a.stride_tap + channel;
    store_unit<Element<kMath>>(a, sums + i / 2 * kUnit / 2 + i % 2 * 2, offset,
                               output < a.outputs ? a.inputs - channel : 0);
  }
}

constexpr int threads_for(int groups) { return groups * kWarpgroup + 2 * kWarp; }

template <Math kMath, int kUnits>
__global__ void __launch_bounds__(threads_for(kMostGroups - (kUnits == kWidestUnits)), 1)
    weight_gradient(const __grid_constant__ WeightGradientArguments a) {
  extern __shared__ __align__(1024) char memory[];
  const uint32_t shared = shared_address(memory);
  const Pipeline pipeline(a.plan.pipeline, shared, shared + a.plan.barrier_offset);
  const int warp = warp_index(), multiplying_warps = a.plan.groups * kWarpgroup / kWarp;
  if (warp == 0) pipeline.initialize(a.plan.tile_rows ? 1 : 2, multiplying_warps);
  if (threadIdx.x == kWarp) prefetch_tensor_map(a.gradient_map), prefetch_tensor_map(a.input_map);
  const Share share(a);
  fence_async_proxy();
  __syncthreads();
  if (warp < multiplying_warps) {
    multiply_and_store<kMath, kUnits>(a, share, pipeline, warp);
  } else if (a.plan.tile_rows == 0) {
    copy_runs(a, share, pipeline, warp == multiplying_warps);
  } else if (threadIdx.x == multiplying_warps * kWarp) {
    copy_tiles(a, share, pipeline);
  }
}

void describe_loads(WeightGradientArguments& a, const Problem& p, const Call& call, Math math) {
  const Dims size = p.output.size;
  const int rows = a.plan.tile_rows;
  const TmaTensor input{call.input, p.input, math};
  a.unfolding = Unfolding::of(p);
  a.pixels = rows ? rows * kTileWidth : kRunPixels;
  if (rows) {
    a.tiles = Raster::of({int(size.n * size.z), ceil_div(a.height, rows), ceil_div<int>(size.x, kTileWidth)});
    input.encode_boxes(a.input_map, {1, kUnit, 1, rows + kHalo, kTileWidth + kHalo}, kByRows);
    TmaTensor{call.output, p.output, math}.encode_boxes(a.gradient_map, {1, kUnit, 1, rows, kTileWidth}, kByRows);
  } else {
    a.tiles = Raster::of({1, 1, ceil_div(a.unfolding.pixels(), kRunPixels)});
    input.encode_runs(a.input_map, a.unfolding, kRunPixels);
    TmaTensor{call.output, all_in_one_row(p.output), math}.encode_boxes(a.gradient_map, {1, kUnit, 1, 1, kRunPixels},
                                                                        kByRows);
  }
  a.split_loads = a.tiles.count / a.plan.splits, a.longer_splits = a.tiles.count % a.plan.splits;
}

void describe_jobs(WeightGradientArguments& a, const Problem& p, const Call& call) {
  const WeightGradientPlan& plan = a.plan;
  const Layout weight = in_one_row(p.weight);
  a.outputs = weight.size.n, a.inputs = weight.size.c, a.height = p.output.size.y;
  a.taps = Divisor(weight.size.x);
  a.units = weight.size.x * ceil_div(a.inputs, kUnit);
  a.output_units = plan.share_outputs ? 1 : plan.groups;
  a.input_units = plan.units * plan.groups / a.output_units;
  a.unit_blocks = Divisor(ceil_div(a.units, a.input_units));
  a.jobs = Divisor(a.unit_blocks.value * ceil_div(a.outputs, a.output_units * kUnit));
  a.result = plan.through_workspace ? call.workspace : call.weight;
  a.stride_tap = plan.through_workspace ? a.inputs : weight.stride.x;
  a.stride_output = plan.through_workspace ? weight.size.x * a.inputs : weight.stride.n;
  a.stride_split = a.outputs * a.stride_output;
}

template <Math kMath, int kUnits = kWidestUnits>
void launch_with_units(const WeightGradientArguments& a, const Call& call) {
  if constexpr (kUnits > 1) {
    if (a.plan.units < kUnits) return launch_with_units<kMath, kUnits - 1>(a, call);
  }
  launch<weight_gradient<kMath, kUnits>, Start::kOverlapped>(
      {int64_t{a.jobs.value} * a.plan.splits, threads_for(a.plan.groups), a.plan.shared_bytes}, call, a);
}

}  // namespace

void run_weight_gradient(const WeightGradientPlan& plan, const Problem& problem, const Call& call) {
  const DeviceScope scope(call.device);
  const bool half = problem.dtype == Dtype::kFloat16;
  WeightGradientArguments a = {};
  a.plan = plan;
  describe_jobs(a, problem, call);
  describe_loads(a, problem, call, half ? Math::kFloat16 : Math::kBfloat16);
  half ? launch_with_units<Math::kFloat16>(a, call) : launch_with_units<Math::kBfloat16>(a, call);
  if (plan.through_workspace) run_reduce_splits(plan, problem, call);
}

}  // namespace vk::sm90
