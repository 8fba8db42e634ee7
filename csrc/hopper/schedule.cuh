// The tiled kernel's arguments, and which work falls to which block.
//
// A job is one tile of output pixels by 64 or 128 output channels. Its main loop walks chunks of input
// channels; each chunk has one or three input loads, and each load serves several filter taps.
#pragma once

#include "hopper/ring.cuh"
#include "hopper/rows.cuh"

namespace vk::hopper {

constexpr int kGroups = 2;          // warpgroups that multiply
constexpr int kGroupChannels = 64;  // wgmma's M
constexpr int kGroupWarps = kWarpgroup / kWarp;
constexpr int kMaxTaps = 9;

// Division by multiplication. Exact while value * divisor stays under 2^31.
struct SmallDivisor {
  uint32_t divisor, reciprocal;

  static SmallDivisor of(uint32_t divisor) { return {divisor, uint32_t(ceil_div<uint64_t>(1u << 31, divisor))}; }
  __device__ __forceinline__ int quotient(uint32_t value) const { return __umulhi(2 * value, reciprocal); }
};

// Numbers the pixels of a small box row by row.
struct Raster {
  SmallDivisor height, width;
  int count;

  static Raster of(Pixels box) { return {SmallDivisor::of(box.y), SmallDivisor::of(box.x), box.n * box.y * box.x}; }

  __device__ __forceinline__ Pixels pixel(int index) const {
    const int line = width.quotient(index), n = height.quotient(line);
    return {n, line - n * int(height.divisor), index - line * int(width.divisor)};
  }
};

VK_PORTABLE int dot(Pixels a, Pixels b) { return a.n * b.n + a.y * b.y + a.x * b.x; }
VK_PORTABLE Pixels operator+(Pixels a, Pixels b) { return {a.n + b.n, a.y + b.y, a.x + b.x}; }

// The output tensor, and what happens on the way to it.
struct Destination {
  void* data;
  int64_t stride_n, stride_c, stride_y, stride_x;
  int channels;
  Pixels size;
  Raster part;   // one warpgroup's pixels, after pooling
  bool vectors;  // channels are adjacent, and come in whole aligned vectors
  bool relu, pool;
  const void* bias;
  int64_t bias_stride;
};

struct TiledArguments {
  CUtensorMap input_map, weight_map;
  TiledPlan plan;
  Source input;
  Raster box;
  Destination output;
  Pixels first_input;  // the input pixel that output pixel 0 reads first: minus the padding
  int job_channels, channel_blocks, jobs;
  int taps;  // per input load
  struct Tap {
    int y, x, offset;  // the offset is into the input slot, in bytes
  } tap[kMaxTaps];
};

struct Job {
  Pixels origin;  // before pooling
  int channel;
};

// One block's share: every clusters-th job, and one rank's range of the chunks.
struct Schedule {
  const TiledArguments& a;
  int rank, cluster, clusters, jobs, first_chunk, chunks;

  __device__ __forceinline__ explicit Schedule(const TiledArguments& arguments) : a(arguments) {
    const unsigned ranks = a.plan.ranks;
    rank = blockIdx.x % ranks, cluster = blockIdx.x / ranks, clusters = gridDim.x / ranks;
    jobs = ceil_div<unsigned>(a.jobs - cluster, clusters);
    first_chunk = rank * a.plan.chunks / ranks;
    chunks = (rank + 1) * a.plan.chunks / ranks - first_chunk;
  }

  // Channel blocks vary fastest, so blocks that run together share their input in L2.
  __device__ __forceinline__ Job job(int index) const {
    const TiledPlan& plan = a.plan;
    const unsigned id = cluster + index * clusters, tile = id / a.channel_blocks, band = tile / plan.tiles.x;
    const Pixels at{int(band / plan.tiles.y), int(band % plan.tiles.y), int(tile % plan.tiles.x)};
    return {{at.n * plan.tile.n, at.y * plan.tile.y, at.x * plan.tile.x}, int(id % a.channel_blocks) * a.job_channels};
  }

  __device__ __forceinline__ int loads_per_job() const { return chunks * a.plan.shifts; }
  __device__ __forceinline__ int taps_per_job() const { return loads_per_job() * a.taps; }
};

}  // namespace vk::hopper
