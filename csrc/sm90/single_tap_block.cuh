// The single-tap kernel's arguments, and which tiles fall to a block.
//
// The grid has a row for each walker over the pixels, and in it a block for each tile of columns. So a row of a cluster
// has the same pixels, and a column of it the same weights.
#pragma once

#include "common/epilogue.h"
#include "sm90/multicast.cuh"
#include "sm90/operands.cuh"
#include "sm90/single_tap_stage.cuh"

namespace vk::sm90 {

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
  Multicast cluster;
  int input_rows, weight_rows;    // of a block's part of a load
  int input_bytes, weight_bytes;  // of a whole load
  int pixels, channels, outputs, chunks;

  __device__ __forceinline__ int tile_pixels() const { return plan.groups * kGroupPixels; }
  __device__ __forceinline__ int first_pixel() const { return blockIdx.y * tile_pixels(); }
  __device__ __forceinline__ int pixel_step() const { return plan.walkers * tile_pixels(); }

  // A block goes on while the first of its cluster has pixels, since that needs its loads.
  __device__ __forceinline__ int end_pixel() const { return pixels + cluster.row() * tile_pixels(); }

  // The offset of a pixel in a tensor, or -1 beyond the last.
  __device__ __forceinline__ int locate(const Images& tensor, int pixel) const {
    const int within = dot(tensor.pixel, image.pixel(image_pixels.remainder(pixel)));
    return pixel < pixels ? image_pixels.quotient(pixel) * tensor.image + within : -1;
  }
};

// Where a tile's chunks of weights lie, one after the other: resident ones before the pipeline, and others after their
// slot's pixels.
class WeightWalk {
 public:
  __device__ __forceinline__ WeightWalk(const SingleTapArguments& a, uint32_t shared)
      : in_slot_(a.plan.resident ? 0 : 1),
        offset_(a.plan.resident ? shared : a.input_bytes),
        step_(a.plan.resident ? a.weight_bytes : 0) {}

  __device__ __forceinline__ uint32_t next(uint32_t slot) { return slot * in_slot_ + (offset_ += step_) - step_; }

 private:
  uint32_t in_slot_, offset_, step_;
};

}  // namespace vk::sm90
