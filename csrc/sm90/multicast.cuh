// A pipeline whose loads the blocks of a cluster share, so that L2 delivers each only once.
#pragma once

#include "sm90/pipeline.cuh"

namespace vk::sm90 {

// The blocks form rows, whose ranks are adjacent, and columns.
struct Multicast {
  int columns, rows, ranks;          // powers of two
  uint16_t first_row, first_column;  // a bit for each rank, or 0 where there is only one

  static Multicast of(int columns, int rows) {
    const auto mask = [](int count, int step) {
      return uint16_t(count == 1 ? 0 : ((1 << count * step) - 1) / ((1 << step) - 1));
    };
    return {columns, rows, columns * rows, mask(columns, 1), mask(rows, columns)};
  }

  // These count the blocks of the grid.
  __device__ __forceinline__ int column() const { return blockIdx.x & (columns - 1); }
  __device__ __forceinline__ int row() const { return blockIdx.y & (rows - 1); }

  __device__ __forceinline__ uint16_t own_row() const { return first_row << row() * columns; }
  __device__ __forceinline__ uint16_t own_column() const { return first_column << column(); }

  // After the barriers have been initialised, and before any is used.
  __device__ __forceinline__ void start() const {
    fence_async_proxy();
    if (ranks > 1) publish_barriers(), cluster_meet();
    __syncthreads();
  }
};

// A slot is vacant once every warp of the cluster has said so. Each of a warp's first lanes tells one block.
class Release {
 public:
  __device__ __forceinline__ Release(int ranks, uint32_t shared) {
    const int rank = thread_here() % kWarp;
    distance_ = address_at_rank(shared, rank & (ranks - 1)) - shared, tells_ = rank < ranks;
  }

  __device__ __forceinline__ void operator()(uint32_t empty, bool wanted = true) const {
    mbarrier_arrive_in_cluster(empty + distance_, wanted && tells_);
  }

 private:
  uint32_t distance_;
  bool tells_;
};

}  // namespace vk::sm90
