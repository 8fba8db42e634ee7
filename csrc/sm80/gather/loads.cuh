// An operand in global memory, and loads into registers for one whose elements do not come in vectors.
#pragma once

#include "common/elements.h"
#include "sm80/gather/block.cuh"
#include "sm80/gather/geometry.cuh"
#include "sm80/gather/plans.h"

namespace vk::gather {

struct Operand {
  const void* data;
  Steps steps;
  uint32_t guards;
  LoadMode load_mode;
};

template <typename T>
using BitsOf = std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>;

// Elements that are `step` apart. They stay in a register each until `word` is asked for, so nothing waits for them.
template <typename Bits, int kCount>
struct Strided {
  uint32_t at[kCount];

  // Those from `count` on are zero.
  __device__ __forceinline__ void load(const Bits* data, uint32_t offset, uint32_t step, int count) {
    const Bits* from = pinned(data + int(offset));
#pragma unroll
    for (int i = 0; i < kCount; ++i, from = pinned(from + int(step))) at[i] = i < count ? *from : 0;
  }

  __device__ __forceinline__ uint32_t word(int index) const {
    return sizeof(Bits) == 2 ? __byte_perm(at[2 * index % kCount], at[(2 * index + 1) % kCount], 0x5410) : at[index];
  }

  __device__ __forceinline__ uint4 vector(int index) const {
    return {word(4 * index), word(4 * index + 1), word(4 * index + 2), word(4 * index + 3)};
  }
};

template <typename Bits>
__device__ __forceinline__ uint4 load_strided(const Bits* data, uint32_t offset, uint32_t step, int count) {
  Strided<Bits, kPerVector<Bits>> elements;
  elements.load(data, offset, step, count);
  return elements.vector(0);
}

}  // namespace vk::gather
