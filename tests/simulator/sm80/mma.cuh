// The twin of csrc/sm80/mma.cuh, with the PTX manual's layout of fragments.
#pragma once

#include "common/elements.h"
#include "threads.h"

namespace vk {

template <Math kMath>
constexpr bool kHasMma = true;

template <Math kMath>
float word_product(uint32_t a, uint32_t b) {
  if constexpr (kMath == Math::kTf32) {
    constexpr uint32_t kTf32Bits = 0xffffe000;
    return __uint_as_float(a & kTf32Bits) * __uint_as_float(b & kTf32Bits);
  } else {
    static const auto values = [] {
      std::vector<float> all;
      for (int bits = 0; bits < 1 << 16; ++bits) all.push_back(std::bit_cast<Element<kMath>>(uint16_t(bits)));
      return all;
    }();
    return values[a & 0xffff] * values[b & 0xffff] + values[a >> 16] * values[b >> 16];
  }
}

template <Math kMath>
void mma(float (&d)[4], uint4 a, uint2 b) {
  struct Operands {
    uint4 a;
    uint2 b;
  };
  const Operands* lanes = simulator::exchange(Operands{a, b});
  for (int i = 0; i < 4; ++i) {
    const int row = simulator::lane() / 4, column = simulator::lane() % 4 * 2 + i % 2;
    for (int k = 0; k < 4; ++k) {
      const uint4 left = lanes[row * 4 + k].a;
      const uint2 right = lanes[column * 4 + k].b;
      d[i] += word_product<kMath>(i < 2 ? left.x : left.y, right.x);
      d[i] += word_product<kMath>(i < 2 ? left.z : left.w, right.y);
    }
  }
}

}  // namespace vk
