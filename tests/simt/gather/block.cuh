// The twin of csrc/gather/block.cuh.
#pragma once

#include "portable/block.cuh"

namespace vk::gather {

inline uint4 load_transposed_matrices(const char* row) {
  simt::require_shared(row, kVectorBytes);
  using Row = std::array<uint16_t, 8>;
  const Row* rows = simt::exchange(simt::fault == nullptr ? *reinterpret_cast<const Row*>(row) : Row{});
  const auto word = [&](int matrix) {
    const Row* pair = rows + matrix * 8 + simt::lane() % 4 * 2;
    return pair[0][simt::lane() / 4] | uint32_t{pair[1][simt::lane() / 4]} << 16;
  };
  return {word(0), word(1), word(2), word(3)};
}

inline int thread_here() { return threadIdx.x; }
inline auto pinned(const auto* address) { return address; }
inline void prefetch_to_l2(const void*) {}
inline void await_earlier_kernels() {}

using portable::launch;

}  // namespace vk::gather
