// The tiled kernel's arguments, and which work falls to which block.
//
// A job is one tile of output pixels by 64 or 128 output channels. Its main loop walks chunks of input
// channels; each chunk has one or more input loads, and each load serves one or more filter taps.
#pragma once

#include "sm90/destination.cuh"
#include "sm90/pipeline.cuh"
#include "sm90/rows.cuh"

namespace vk::sm90 {

constexpr int kGroups = 2;          // warpgroups that multiply
constexpr int kGroupChannels = 64;  // wgmma's M
constexpr int kMaxLoads = 12, kMaxTaps = 50;

// A list that leads from the problem's images to those of a tensor. An entry that is out of range leads to the image
// after the last, which TMA reads as zeros and which no store writes.
struct ImageList {
  const int64_t* entries;  // null where the images come in their order
  int images;              // of the tensor

  __device__ __forceinline__ int operator[](int image) const {
    if (entries == nullptr) return image;
    const int64_t entry = entries[image];
    return uint64_t(entry) < uint64_t(images) ? entry : images;
  }
};

struct TiledArguments {
  CUtensorMap input_map, weight_map, output_map, residual_map;
  CUtensorMap earlier_map;  // of the frames that come before the input
  TiledPlan plan;
  Source input;
  InputMask input_mask;
  Raster box;
  Destination output;
  Pixels first_input;  // the input pixel that output pixel 0 reads first, for the loading warps
  Raster tiles;
  Divisor channel_blocks, ranks, clusters, input_slots, weight_slots;
  int job_channels, jobs;
  bool weights_once;  // all blocks read them at the same time and never again, so L2 may drop them first
  Divisor depth;      // a tile's n counts the planes of all images
  Pixels stride;      // along z, y and x
  int earlier_frames;
  int row_elements;  // of an operand, as the mixed variant has TMA read it

  // A round: the loads and taps of one chunk, or for Loader::kIm2col one load with its one tap.
  int loads, taps;
  Pixels load[kMaxLoads];  // where output pixel 0 has it start, along z, y and x
  struct Tap {
    int offset;     // into the input slot, in bytes
    int16_t index;  // in the filter
    bool last;      // of its load
  } tap[kMaxTaps];
  // Loader::kIm2col's. Its tiles are runs of pixels that start at n + x, and their y is the phase.
  Unfolding unfolding;

  // Only the mixed variant reads these.
  const void* guard;  // may be null
  ImageList gather, scatter;
};

struct Job {
  Pixels origin;  // before pooling
  int channel;
};

// One block's share: every clusters-th job, and one rank's range of the chunks.
struct TileScheduler {
  const TiledArguments& a;
  int rank, cluster, jobs, first_chunk, chunks;

  __device__ __forceinline__ explicit TileScheduler(const TiledArguments& arguments) : a(arguments) {
    rank = a.ranks.remainder(blockIdx.x), cluster = a.ranks.quotient(blockIdx.x);
    jobs = a.clusters.quotient(a.jobs - 1 - cluster) + 1;
    first_chunk = a.ranks.quotient(rank * a.plan.chunks);
    chunks = a.ranks.quotient((rank + 1) * a.plan.chunks) - first_chunk;
  }

  // The same scheduler, made anew. Otherwise the compiler reads all that a store needs before the first job, and
  // spills it to make room for the sums.
  __device__ __forceinline__ TileScheduler anew() const {
    int zero;
    asm volatile("mov.u32 %0, %%ctaid.z;" : "=r"(zero));
    return TileScheduler((&a)[zero]);
  }

  // Channel blocks vary fastest, so blocks that run together share their input in L2.
  __device__ __forceinline__ Job job(int index) const {
    const int id = cluster + index * a.clusters.value;
    const Pixels at = a.tiles.pixel(a.channel_blocks.quotient(id)), tile = a.plan.tile;
    return {{at.n * tile.n, at.y * tile.y, at.x * tile.x}, a.channel_blocks.remainder(id) * a.job_channels};
  }

  // One warpgroup's part of a job.
  __device__ __forceinline__ Job part(int index, int group) const {
    Job part = job(index);
    if (group == 1) part.origin = part.origin + a.plan.second_part;
    if (group == 1 && a.plan.schedule == Schedule::kCooperativeChannels) part.channel += kGroupChannels;
    return part;
  }

  // A warpgroup takes every `job_step`-th job from its first.
  __device__ __forceinline__ int first_job(int group) const {
    return a.plan.schedule == Schedule::kPingPong ? group : 0;
  }
  __device__ __forceinline__ int job_step() const { return a.plan.schedule == Schedule::kPingPong ? kGroups : 1; }

  // Numbers the warpgroups' parts of the pixels, tile by tile.
  __device__ __forceinline__ int part_number(int index, int group) const {
    const int tile = a.channel_blocks.quotient(cluster + index * a.clusters.value);
    return a.plan.schedule == Schedule::kCooperativePixels ? tile * kGroups + group : tile;
  }

  __device__ __forceinline__ Voxel voxel(Pixels at) const {
    return {a.depth.quotient(at.n), a.depth.remainder(at.n), at.y, at.x};
  }

  // Where a part of one image is stored.
  __device__ __forceinline__ Job scattered(Job part) const {
    const Voxel at = voxel(part.origin);
    part.origin.n = a.scatter[at.n] * a.depth.value + at.z;
    return part;
  }

  __device__ __forceinline__ int rounds_per_chunk(int index) const {
    if (a.plan.loader != Loader::kIm2col) return 1;
    return a.unfolding.phases.count > 1 ? a.unfolding.taps(job(index).origin.y) : a.plan.shifts;
  }

  // A phase without taps still has one round, of zeros.
  __device__ __forceinline__ int rounds(int index) const { return max(chunks * rounds_per_chunk(index), 1); }
};

}  // namespace vk::sm90
