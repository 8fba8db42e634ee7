// Index arithmetic without division instructions, which cost a lone warp hundreds of cycles.
#pragma once

#include <bit>

#include "common/problem.h"

namespace vk {

// Divides any value under 2^31 with one multiplication.
struct Divisor {
  uint32_t value, reciprocal, shift;

  static Divisor of(uint32_t value) {
    const uint32_t shift = std::bit_width(value - 1);
    return {value, uint32_t(ceil_div<uint64_t>(uint64_t{1} << (31 + shift), value)), shift};
  }

  __device__ __forceinline__ int quotient(uint32_t n) const { return __umulhi(2 * n, reciprocal) >> shift; }
  __device__ __forceinline__ int remainder(uint32_t n) const { return n - quotient(n) * value; }
};

// Numbers the pixels of a box row by row.
struct Raster {
  Divisor height, width;
  int count;

  static Raster of(Pixels box) { return {Divisor::of(box.y), Divisor::of(box.x), box.n * box.y * box.x}; }

  __device__ __forceinline__ Pixels pixel(int index) const {
    const int line = width.quotient(index);
    return {height.quotient(line), height.remainder(line), width.remainder(index)};
  }
};

VK_PORTABLE int dot(Pixels a, Pixels b) { return a.n * b.n + a.y * b.y + a.x * b.x; }
VK_PORTABLE Pixels operator+(Pixels a, Pixels b) { return {a.n + b.n, a.y + b.y, a.x + b.x}; }

}  // namespace vk
