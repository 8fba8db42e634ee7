// The twin of csrc/sm80/gather/block.cuh.
#pragma once

#include "sm80/ptx.cuh"

namespace vk::gather {

inline uint4 load_transposed_matrices(const char* row) {
  simulator::require_shared(row, kVectorBytes);
  using Row = std::array<uint16_t, 8>;
  const Row* rows = simulator::exchange(simulator::fault == nullptr ? *reinterpret_cast<const Row*>(row) : Row{});
  const auto word = [&](int matrix) {
    const Row* pair = rows + matrix * 8 + simulator::lane() % 4 * 2;
    return pair[0][simulator::lane() / 4] | uint32_t{pair[1][simulator::lane() / 4]} << 16;
  };
  return {word(0), word(1), word(2), word(3)};
}

inline auto pinned(const auto* address) { return address; }
inline void prefetch_to_l2(const void*) {}

}  // namespace vk::gather
