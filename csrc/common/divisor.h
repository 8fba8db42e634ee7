// Index arithmetic without division instructions, which cost a lone warp hundreds of cycles.
#pragma once

#include <bit>

#include "common/problem.h"

namespace vk {

// Divides any value under 2^31 with one multiplication.
struct Divisor {
  int value = 1;
  uint32_t shift = 0, reciprocal = 1u << 31;

  Divisor() = default;
  Divisor(int64_t divisor)
      : value(divisor),
        shift(std::bit_width<uint32_t>(divisor - 1)),
        reciprocal(ceil_div<uint64_t>(uint64_t{1} << (31 + shift), divisor)) {}

  VK_PORTABLE int quotient(uint32_t n) const {
#ifdef __CUDA_ARCH__
    return __umulhi(2 * n, reciprocal) >> shift;
#else
    return uint64_t{2 * n} * reciprocal >> 32 >> shift;
#endif
  }

  VK_PORTABLE int remainder(uint32_t n) const { return n - uint32_t(quotient(n)) * value; }
  VK_PORTABLE int ceiling(int n) const { return quotient(n + value - 1); }

  // Takes the lowest digit off a number of mixed radix.
  VK_PORTABLE int take(int& n) const {
    const int digit = remainder(n);
    n = quotient(n);
    return digit;
  }
};

// Numbers the pixels of a box row by row.
struct Raster {
  Divisor height, width;
  int count;

  static Raster of(Pixels box) { return {Divisor(box.y), Divisor(box.x), box.n * box.y * box.x}; }

  VK_PORTABLE Pixels pixel(int index) const {
    const int line = width.quotient(index);
    return {height.quotient(line), height.remainder(line), width.remainder(index)};
  }
};

VK_PORTABLE int dot(Pixels a, Pixels b) { return a.n * b.n + a.y * b.y + a.x * b.x; }
VK_PORTABLE Pixels operator+(Pixels a, Pixels b) { return {a.n + b.n, a.y + b.y, a.x + b.x}; }

}  // namespace vk
