// The mma.sync kernel's block shapes and arguments, and where a block's job lies.
#pragma once

#include <tuple>

#include "common/divisor.h"
#include "common/elements.h"
#include "common/epilogue.h"
#include "sm80/mma/plans.h"

namespace vk::sm80 {

constexpr int kChunkBytes = 128;  // of one pixel's channels
constexpr int kChunkVectors = kChunkBytes / kVectorBytes;
constexpr int kPitch = kChunkBytes + kVectorBytes;  // so that eight adjacent rows lie in different banks
constexpr int kSide = 16;                           // pixels or output channels in one load of fragments

// A set of warps covers the block's outputs. Two sets divide each chunk between them: a block that has a
// multiprocessor to itself then gives each scheduler a second warp to turn to, and reads no more shared memory.
template <int kWarpPixels_, int kWarpChannels_, int kPixelWarps_, int kChannelWarps, int kWarpSets_, int kStages_,
          int kResidentBlocks_>
struct BlockShape {
  static constexpr int kWarpPixels = kWarpPixels_, kWarpChannels = kWarpChannels_, kPixelWarps = kPixelWarps_;
  static constexpr int kStages = kStages_;                  // slots in the pipeline of weights
  static constexpr int kResidentBlocks = kResidentBlocks_;  // that registers must leave room for
  static constexpr int kChannels = kWarpChannels * kChannelWarps;
  static constexpr int kWarpSets = kWarpSets_, kWarpSetThreads = kPixelWarps * kChannelWarps * kWarp;
  static constexpr int kThreads = kWarpSets * kWarpSetThreads;

  __device__ static int warp_set() { return kWarpSets == 1 ? 0 : threadIdx.x / kWarpSetThreads; }
  __device__ static int first_pixel() { return threadIdx.x / kWarp % kPixelWarps * kWarpPixels; }
  __device__ static int first_channel() { return threadIdx.x / kWarp / kPixelWarps % kChannelWarps * kWarpChannels; }
};

// As in vggkernels/planner/sm80/mma.py.
using BlockShapes =
    std::tuple<BlockShape<64, 64, 4, 1, 1, 4, 2>, BlockShape<64, 64, 2, 2, 1, 3, 2>, BlockShape<112, 32, 2, 2, 2, 4, 1>,
               BlockShape<112, 32, 2, 2, 1, 4, 2>, BlockShape<64, 32, 2, 2, 1, 3, 3>, BlockShape<32, 16, 2, 2, 1, 6, 4>,
               BlockShape<16, 16, 1, 2, 1, 8, 8>>;

// Bytes from a tap to the next on its line of the filter, from a line's last to the next line's first, and from a
// chunk's last to the next chunk's first.
template <typename Offset>
struct Steps {
  Offset tap, line, chunk;

  static Steps of(Pixels filter, Offset across, Offset down, Offset deeper) {
    const Offset line = (filter.x - 1) * across;
    return {across, down - line, deeper - (filter.y - 1) * down - line};
  }
};

struct MmaArguments {
  MmaPlan plan;
  Problem problem;  // with the weights' layout after packing
  const void *input, *weight;
  Epilogue<float> epilogue;
  Raster tile, pooled_tile, tiles, patch;
  Divisor channel_blocks;
  Pixels filter;
  Pixels pixel_rows;  // rows of the patch between neighbouring output pixels
  int chunks, lead;   // the copies of patches run `lead` chunks ahead
  int patch_bytes, patch_pipeline_bytes;
  Steps<int> patch_steps;
  Steps<int64_t> weight_steps;
};

// One block's part of the output. Blocks that share a patch are neighbours, so that they meet in L2.
struct Job {
  Pixels corner;  // before pooling
  int channel;

  __device__ __forceinline__ Job(const MmaArguments& a, int block_channels) {
    const Pixels index = a.tiles.pixel(a.channel_blocks.quotient(blockIdx.x));
    corner = {index.n * a.plan.tile.n, index.y * a.plan.tile.y, index.x * a.plan.tile.x};
    channel = a.channel_blocks.remainder(blockIdx.x) * block_channels;
  }
};

// A warp's accumulators, as tiles of 16 pixels by 8 channels.
template <typename Shape>
using Sums = float[Shape::kWarpPixels / kSide][Shape::kWarpChannels / 8][4];

}  // namespace vk::sm80
