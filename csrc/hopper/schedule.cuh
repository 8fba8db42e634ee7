// The tiled kernel's arguments, and which work falls to which block.
//
// A job is one tile of output pixels by 64 or 128 output channels. Its main loop walks chunks of input
// channels; each chunk has one or more input loads, and each load serves one or more filter taps.
#pragma once

#include "hopper/destination.cuh"
#include "hopper/ring.cuh"
#include "hopper/rows.cuh"

namespace vk::hopper {

constexpr int kGroups = 2;          // warpgroups that multiply
constexpr int kGroupChannels = 64;  // wgmma's M
constexpr int kGroupWarps = kWarpgroup / kWarp;
constexpr int kMaxTaps = 25;

struct TiledArguments {
  CUtensorMap input_map, weight_map, output_map;
  TiledPlan plan;
  Source input;
  Raster box;
  Destination output;
  Pixels first_input;  // the input pixel that output pixel 0 reads first: minus the padding
  Raster tiles;
  Divisor channel_blocks, ranks, clusters, input_slots, weight_slots;
  int job_channels, jobs;
  int taps;        // per input load
  int shift_taps;  // from one load's taps to the next one's
  struct Tap {
    int index, offset;  // in the filter, and into the input slot in bytes
  } tap[kMaxTaps];
  Unfolding unfolding;  // Loader::kIm2col's. Its tiles are runs along x, and their y is the phase
};

struct Job {
  Pixels origin;  // before pooling
  int channel;
};

// One block's share: every clusters-th job, and one rank's range of the chunks.
struct Schedule {
  const TiledArguments& a;
  int rank, cluster, jobs, first_chunk, chunks;

  __device__ __forceinline__ explicit Schedule(const TiledArguments& arguments) : a(arguments) {
    rank = a.ranks.remainder(blockIdx.x), cluster = a.ranks.quotient(blockIdx.x);
    jobs = a.clusters.quotient(a.jobs - 1 - cluster) + 1;
    first_chunk = a.ranks.quotient(rank * a.plan.chunks);
    chunks = a.ranks.quotient((rank + 1) * a.plan.chunks) - first_chunk;
  }

  // Channel blocks vary fastest, so blocks that run together share their input in L2.
  __device__ __forceinline__ Job job(int index) const {
    const int id = cluster + index * a.clusters.value;
    const Pixels at = a.tiles.pixel(a.channel_blocks.quotient(id)), tile = a.plan.tile;
    return {{at.n * tile.n, at.y * tile.y, at.x * tile.x}, a.channel_blocks.remainder(id) * a.job_channels};
  }

  __device__ __forceinline__ int loads_per_chunk(int index) const {
    return a.unfolding.phases.count > 1 ? a.unfolding.taps(job(index).origin.y) : a.plan.shifts;
  }

  // A phase without taps still makes one load, of zeros.
  __device__ __forceinline__ int loads(int index) const { return max(chunks * loads_per_chunk(index), 1); }
};

}  // namespace vk::hopper
