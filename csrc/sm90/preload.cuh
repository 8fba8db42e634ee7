// A linear kernel asks L2 for its first weights while the previous kernel still runs, so that DRAM does not idle
// between them. That is safe even if that kernel writes the weights: all loads and stores meet in L2.
#pragma once

#include "common/launch.cuh"
#include "sm90/ptx.cuh"

namespace vk::sm90 {

// The start of each row that the first wave of blocks reads.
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

}  // namespace vk::sm90
