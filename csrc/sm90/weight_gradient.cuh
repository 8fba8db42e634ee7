// Weight gradients of channels-last layers on wgmma: what the 16-bit and the 32-bit kernel share. The sum runs over
// pixels, and TMA brings both operands as boxes that have a row of 128 bytes for each pixel.
//
// A unit is 64 input channels of one tap. Usually each unit is an im2col load of its own. For 3x3 in a plane, one
// load of a tile eight pixels wide serves all nine: a warpgroup takes a row of taps, whose units lie one pixel apart.
// A row of a cluster has the same outputs, and a column the same units, so they can share those loads.
// Blocks divide the pixels, and reduce_splits.cu adds up what they leave in the workspace.
#pragma once

#include "common/launch.cuh"
#include "sm90/multicast.cuh"
#include "sm90/numbers.cuh"
#include "sm90/tensor_map.cuh"

namespace vk::sm90 {

constexpr int kUnit = 64;                 // channels
constexpr int kTileWidth = 8, kHalo = 2;  // of a 3x3 tile
constexpr int kTileUnits = kHalo + 1;
constexpr int kOperands = 2;

// A box has this many channels, and an im2col load as many pixels.
template <Math kMath>
constexpr int kBoxSide = kRowBytes / sizeof(Element<kMath>);

// One warp cannot issue im2col loads as fast as small blocks use them in 16 bits, so two take turns on each operand.
template <Math kMath>
constexpr int kCopyingWarps = kOperands * (sizeof(Element<kMath>) == 2 ? 2 : 1);

struct WeightGradientArguments {
  CUtensorMap gradient_map, input_map;
  WeightGradientPlan plan;
  Unfolding unfolding;
  Raster tiles;
  Multicast cluster;
  Divisor jobs, unit_blocks, taps;  // the first two count clusters
  int outputs, inputs, height;
  int block_outputs, block_units;  // of one block
  int pixels;                      // of one load
  int input_offset;                // in a slot, after the block's boxes of the gradient
  int split_loads, longer_splits;  // the first splits have one load more
  void* result;                    // the weights, or the workspace
  bool float_result;
  int64_t stride_split, stride_output, stride_tap;
  void* bias_result;  // the bias, or its place after the weights in the first split's sums; may be null
  bool float_bias;
};

struct Share {
  int split, output, unit, first_load, loads;

  __device__ __forceinline__ explicit Share(const WeightGradientArguments& a) {
    split = blockIdx.x >> (__ffs(a.cluster.columns) - 1);
    int job = a.jobs.take(split);
    unit = (a.unit_blocks.take(job) * a.cluster.columns + a.cluster.column()) * a.block_units;
    output = (job * a.cluster.rows + a.cluster.row()) * a.block_outputs;
    first_load = split * a.split_loads + min(split, a.longer_splits);
    loads = a.split_loads + (split < a.longer_splits);
  }

  // Of a unit's first channel in the result.
  __device__ __forceinline__ int64_t offset(const WeightGradientArguments& a, int of_unit, int of_output) const {
    return split * a.stride_split + of_output * a.stride_output + a.taps.remainder(of_unit) * a.stride_tap +
           a.taps.quotient(of_unit) * kUnit;
  }
};

// A tile's box of input, padded to the swizzle's period.
VK_PORTABLE constexpr int tile_box_bytes(int rows) {
  return ceil_div((rows + kHalo) * (kTileWidth + kHalo), 8) * 8 * kRowBytes;
}

template <int kSide>
__device__ __forceinline__ void copy_tiles(const WeightGradientArguments& a, const Share& share, Pipeline pipeline) {
  constexpr int kBoxes = kUnit / kSide;
  const Unfolding& u = a.unfolding;
  const int rows = a.plan.tile_rows, channel = a.taps.quotient(share.unit) * kUnit;
  const int front = u.z.lower + a.taps.remainder(share.unit) / a.block_units * u.z.offset_step;
  await_previous_kernel();
  for (int load = share.first_load; load < share.first_load + share.loads; ++load, pipeline.advance()) {
    const Pixels tile = a.tiles.pixel(load);
    const int x = tile.x * kTileWidth, y = tile.y * rows, n = u.z.grid.quotient(tile.n), z = u.z.grid.remainder(tile.n);
    pipeline.await_vacant();
    mbarrier_expect(pipeline.full(), kBoxes * (a.pixels + (rows + kHalo) * (kTileWidth + kHalo)) * kRowBytes);
    VK_EACH(box, kBoxes) {
      tma_load(pipeline.data() + box * a.pixels * kRowBytes, a.gradient_map, pipeline.full(),
               {share.output + box * kSide, x, y, n, z});
      tma_load(pipeline.data() + a.input_offset + box * tile_box_bytes(rows), a.input_map, pipeline.full(),
               {channel + box * kSide, x + u.x.lower, y + u.y.lower, n, z * u.z.stride + front});
    }
  }
}

// A warp fetches either the gradient or the input, for every kTurns-th load. Each lane has one box, and those past the
// last are left out. Blocks that share a box each ask for some of its pixels.
template <int kSide, int kTurns>
__device__ __forceinline__ void copy_runs(const WeightGradientArguments& a, const Share& share, Pipeline pipeline,
                                          bool input, int turn) {
  constexpr int kBoxes = kUnit / kSide, kBoxBytes = kSide * kRowBytes;
  const Unfolding& u = a.unfolding;
  const int lane = lane_index(), unit = share.unit + lane / kBoxes;
  const int tap = a.taps.remainder(unit), line = tap / u.x.filter;
  const Pixels offsets{line / u.y.filter * u.z.offset_step, line % u.y.filter * u.y.offset_step,
                       tap % u.x.filter * u.x.offset_step};
  const int channel = input ? a.taps.quotient(unit) * kUnit + lane % kBoxes * kSide : share.output + lane * kSide;
  const bool wanted = input ? lane / kBoxes < a.block_units && channel < a.inputs
                            : lane * kSide < a.block_outputs && channel < a.outputs;
  const int count = __popc(__ballot_sync(~0u, wanted));
  const int own_pixel =
      input ? a.cluster.row() * kSide / a.cluster.rows : a.cluster.column() * kSide / a.cluster.columns;
  const uint32_t offset = (input ? a.input_offset : 0) + lane * kBoxBytes + own_pixel * kRowBytes;
  const uint16_t ranks = input ? a.cluster.own_column() : a.cluster.own_row();
  if (turn > 0) pipeline.advance();
  await_previous_kernel();
  VK_ROLLED
  for (int load = turn; load < share.loads; load += kTurns) {
    const int pixel = (share.first_load + load) * kSide + own_pixel;
    const Voxel corner = input ? u.input_corner(pixel) : Voxel{};
    pipeline.await_vacant();
    if (lane == 0) mbarrier_expect(pipeline.full(), count * kBoxBytes);
    __syncwarp();
    if (wanted && input)
      u.load(pipeline.data() + offset, a.input_map, pipeline.full(), channel, corner, offsets, ranks);
    if (wanted && !input) tma_load(pipeline.data() + offset, a.gradient_map, pipeline.full(), channel, pixel, ranks);
    VK_EACH(i, kTurns) pipeline.advance();
  }
  if (a.cluster.ranks > 1) pipeline.await_last(share.loads);
}

// The work of the copying warps. `warp` counts from the first of them.
template <Math kMath>
__device__ __forceinline__ void copy_operands(const WeightGradientArguments& a, const Share& share, Pipeline pipeline,
                                              int warp) {
  if (a.plan.tile_rows == 0) {
    copy_runs<kBoxSide<kMath>, kCopyingWarps<kMath> / kOperands>(a, share, pipeline, warp % kOperands == 0,
                                                                 warp / kOperands);
  } else if (warp == 0 && lane_index() == 0) {
    copy_tiles<kBoxSide<kMath>>(a, share, pipeline);
  }
}

// A barrier ends this, after which any warp may use the pipeline.
__device__ __forceinline__ void set_up(const WeightGradientArguments& a, const Pipeline& pipeline, int warp) {
  if (warp == 0) pipeline.initialize(a.plan.tile_rows ? 1 : kOperands, a.plan.groups * kGroupWarps * a.cluster.ranks);
  if (threadIdx.x == kWarp) prefetch_tensor_map(a.gradient_map), prefetch_tensor_map(a.input_map);
  a.cluster.start();
}

void launch_16_bits(const WeightGradientArguments& a, const Call& call);
void launch_32_bits(const WeightGradientArguments& a, const Call& call);

}  // namespace vk::sm90
