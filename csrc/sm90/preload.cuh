// A kernel asks L2 for its weights while the previous kernel still runs, so that DRAM does not idle
// between them. That is safe even if that kernel writes the weights: all loads and stores meet in L2.
#pragma once

#include "common/launch.cuh"
#include "sm90/ptx.cuh"

namespace vk::sm90 {

// For a linear kernel: the start of each row that the first wave of blocks reads.
struct Preload {
  static constexpr int64_t kMostBytes = 4 << 20;  // about what DRAM delivers in the gap
  static constexpr int kLineBytes = 128, kShare = 4;

  const char* weights;
  int64_t row_step;
  int rows, bytes;

  // `resident_rows` are those of the blocks that one multiprocessor holds.
  static Preload of(const Problem& p, const Call& call, int element_bytes, int resident_rows) {
    const int64_t rows = lesser<int64_t>(p.weight.size.n, multiprocessors(call.device) * resident_rows);
    const int64_t row_bytes = p.weight.size.c * element_bytes;
    const int64_t each = lesser(kMostBytes, p.weight.size.n * row_bytes / kShare) / rows;
    const int bytes = lesser(row_bytes, each / kLineBytes * kLineBytes);
    return {static_cast<const char*>(call.weight), p.weight.stride.n * element_bytes, bytes > 0 ? int(rows) : 0, bytes};
  }

  __device__ __forceinline__ void start(int row, uint64_t policy) const {
    if (row >= rows) return;
    asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;"
                 :
                 : "l"(weights + row * row_step), "r"(bytes), "l"(policy));
  }
};

// For the kernel that packs weights. A block may start long before the previous kernel ends, or just
// as it does. So it fetches its share a piece at a time, and stops when the wait is over.
struct SharedPreload {
  static constexpr int kPieceBytes = 4096, kPieceCycles = 48;
  // A full grid still leaves a few multiprocessors free, and these blocks start there. Together they fetch everything.
  static constexpr int kEarlyBlocks = 4;

  const char* weights;
  int pieces, early_share, share;

  static SharedPreload of(const Problem& p, const Call& call, int element_bytes, int64_t blocks) {
    const auto [size, stride] = p.weight;
    const int64_t bytes = size.n * size.c * size.z * size.y * size.x * element_bytes;
    const int64_t last = p.weight.offset(size.n - 1, size.c - 1, size.z - 1, size.y - 1, size.x - 1);
    const bool dense =
        (last + 1) * element_bytes == bytes && reinterpret_cast<uintptr_t>(call.weight) % kVectorBytes == 0;
    const int pieces = call.overlap && dense && bytes <= kMostKeptBytes ? bytes / kPieceBytes : 0;
    return {static_cast<const char*>(call.weight), pieces, ceil_div(pieces, kEarlyBlocks),
            int(ceil_div<int64_t>(pieces, blocks))};
  }

  // Two warps of a block call this, and the first `waits`. Their barrier takes one arrival.
  __device__ __forceinline__ void run(uint32_t barrier, bool waits) const {
    if (pieces == 0) return;
    if (waits) await_previous_kernel();
    if (lane_index() == 0) waits ? mbarrier_arrive(barrier) : fetch_until(barrier);
    __syncwarp();
  }

 private:
  __device__ __forceinline__ void fetch_until(uint32_t barrier) const {
    const int count = blockIdx.x < kEarlyBlocks ? early_share : share, first = blockIdx.x * count;
    VK_ROLLED
    for (int piece = first; piece < min(first + count, pieces) && !mbarrier_test(barrier, 0); ++piece) {
      const uint32_t began = clock();
      asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(weights + piece * kPieceBytes), "n"(kPieceBytes));
      while (uint32_t(clock()) - began < kPieceCycles);  // a queue of prefetches would hold up the block's own loads
    }
  }
};

}  // namespace vk::sm90
