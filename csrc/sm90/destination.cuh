// The tiled kernel's results: where they go, and what happens on the way.
#pragma once

#include "common/epilogue.h"
#include "sm90/unfolding.cuh"

namespace vk::sm90 {

template <typename Index>
struct Target {
  void* data;  // null where the call has no such tensor
  Index stride_n, stride_c, stride_z, stride_y, stride_x, pitch;
  bool vectors;  // channels are adjacent, and come in whole aligned vectors

  static Target of(void* data, const Layout& layout, int element_bytes) {
    const auto [size, stride] = layout;
    const int64_t lengths = size.c | stride.n | stride.z | stride.y | stride.x;
    const bool vectors =
        stride.c == 1 && (lengths * element_bytes | reinterpret_cast<int64_t>(data)) % kVectorBytes == 0;
    return {data,
            Index(stride.n),
            Index(stride.c),
            Index(stride.z),
            Index(stride.y),
            Index(stride.x),
            Index(layout.pitch()),
            vectors};
  }

  __device__ __forceinline__ Index offset(Voxel at) const {
    return at.n * stride_n + at.z * stride_z + at.y * stride_y + at.x * stride_x;
  }
};

// What only the general and packed stores read. Their tensors span less than 2^32 elements.
struct GeneralTargets {
  Target<uint32_t> output, kept, residual, mask;
  Voxel computed;  // the unpooled pixels that have a value
  Keep keep;
  Mask masking;
};

struct Destination {
  Target<int64_t> output;
  int channels;
  Voxel size;
  Raster part;    // one warpgroup's pixels, after pooling
  Raster copies;  // that TMA makes of a part: over images, rows, and 128 bytes of channels
  bool unfolded;  // they are a run of an Unfolding's pixels
  bool pool;
  Epilogue<float> epilogue;
  Activation early, late;  // the epilogue's is one of these: on the accumulators, or on the way out of the stage
  GeneralTargets general;
  float* moments;        // may be null
  Divisor line_columns;  // from one row of a part to the next, or in a wide tile from one column
  Dtype dtype;
};

__device__ __forceinline__ bool within(Voxel at, Voxel size) {
  return at.n < size.n && at.z < size.z && at.y < size.y && at.x < size.x;
}

}  // namespace vk::sm90
