// Hands a full stage to TMA, which stores it while the warpgroup goes on to its next job.
//
// A channels-last output takes the ordinary stage. An NCHW output takes wide tiles: there a thread holds two whole
// rows of each of its channels, and stages them as [channel][y][x].
#pragma once

#include "sm90/stage.cuh"

namespace vk::sm90 {

constexpr int kWideRows = 8;

// Rows of 32, 64 or 128 bytes are swizzled, and others are not. The result masks the number of a 128-byte line.
VK_PORTABLE int plane_swizzle(int row_bytes) { return row_bytes & (row_bytes - 1) ? 0 : row_bytes / kVectorBytes - 1; }

template <typename T, int kCount>
__device__ __forceinline__ void stage_planes(const float (&d)[kCount], int width, uint32_t buffer) {
  const int row_bytes = width * sizeof(T), swizzle = plane_swizzle(row_bytes);
  const uint32_t lane = group_lane();
  const bool swaps = lane / 4 % 2;  // odd channels take their rows in the other order, and so use the other banks
#pragma unroll
  for (int channel = 0; channel < 2; ++channel) {
    const int first_row = (first_channel_of_thread() + channel * 8) * kWideRows + lane % 4 * 2;
#pragma unroll
    for (int x = 0; x + kPerVector<T> <= kCount / 4; x += kPerVector<T>) {
      if (x >= width) break;
      uint4 rows[2];
#pragma unroll
      for (int y = 0; y < 2; ++y) {
        float values[kPerVector<T>];
#pragma unroll
        for (int j = 0; j < kPerVector<T>; ++j) values[j] = d[(x + j) * 4 + channel * 2 + y];
        rows[y] = pack_vector<T>(values);
      }
#pragma unroll
      for (int y = 0; y < 2; ++y) {
        const uint32_t start = (first_row + (y ^ swaps)) * row_bytes,
                       twist = (start / kRowBytes & swizzle) * kVectorBytes;
        const uint4 own = rows[y], other = rows[y ^ 1];
        store_shared(buffer + (start + x * sizeof(T) ^ twist), swaps ? other : own);
      }
    }
  }
}

// One warp calls `action` with each box's place in the stage and in the tensor. A part whose columns have gaps moves
// row by row.
template <typename T, typename Action>
__device__ __forceinline__ void each_box(const TileScheduler& s, const Job& part, uint32_t buffer,
                                         const Action& action) {
  const TiledArguments& a = s.a;
  const Raster& copies = a.output.copies;
#pragma unroll 1
  for (int copy = lane_index(); copy < copies.count; copy += kWarp) {
    const Pixels index = copies.pixel(copy), row{index.n, index.y, 0};
    const Voxel at = s.voxel(part.origin + row);
    const int channel = part.channel + index.x * kRowBytes / sizeof(T);  // floats take two rows
    const uint32_t from = buffer + (index.x * a.plan.columns + dot(row, a.plan.column_step)) * kRowBytes;
    Coordinates to{channel, at.x, at.y, at.n, at.z};
    if (a.plan.transposed) to = {channel, at.y, at.x, at.n, at.z};
    if (a.plan.store == Store::kTmaPlanes) to = {at.x, at.y, channel, at.n, at.z};
    action(from, to);
  }
}

template <typename T>
__device__ __forceinline__ void copy_stage(const TileScheduler& s, const Job& part, uint32_t buffer) {
  each_box<T>(s, part, buffer, [&](uint32_t from, Coordinates to) { tma_store(s.a.output_map, from, to); });
  commit_stores();
}

}  // namespace vk::sm90
