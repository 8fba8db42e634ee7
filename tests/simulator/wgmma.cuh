// The twin of the header that csrc/sm90/generate_wgmma.py writes, with the PTX manual's layout of the accumulators.
#pragma once

#include "sm80/mma.cuh"
#include "sm90/ptx.cuh"

namespace vk::sm90 {

struct AsFloat16 {};

template <int kCount>
void wgmma(AsFloat16, float (&d)[kCount], Matrix a, Matrix b, bool accumulate) {
  simulator::products[threadIdx.x].push_back([=, &d] {
    for (int i = 0; i < kCount; ++i) {
      const int row = threadIdx.x % kWarpgroup / kWarp * 16 + i / 2 % 2 * 8 + lane_index() / 4;
      const int column = i / 4 * 8 + lane_index() % 4 * 2 + i % 2;
      if (!accumulate) d[i] = 0;
      for (int k = 0; k < kStepBytes / 4; ++k) d[i] += word_product<Math::kFloat16>(a.word(row, k), b.word(column, k));
    }
  });
}

}  // namespace vk::sm90
