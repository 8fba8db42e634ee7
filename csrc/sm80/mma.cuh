// One warp's 16 x 8 matrix product, with all operands in registers.
#pragma once

#include "common/elements.h"

namespace vk {

#define VK_MMA(shape_and_types)                                                                              \
  asm("mma.sync.aligned." shape_and_types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                                       \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))

// Lane l brings two words of row l / 4 (a.x, a.z), of row l / 4 + 8 (a.y, a.w) and of column l / 4 (b).
// It gets columns 2 (l % 4) and the next, of those two rows.
template <Math kMath>
__device__ __forceinline__ void mma(float (&d)[4], uint4 a, uint2 b) {
#if __CUDA_ARCH__ >= 800
  if constexpr (kMath == Math::kFloat16) {
    VK_MMA("m16n8k16.row.col.f32.f16.f16.f32");
  } else if constexpr (kMath == Math::kBfloat16) {
    VK_MMA("m16n8k16.row.col.f32.bf16.bf16.f32");
  } else {
    VK_MMA("m16n8k8.row.col.f32.tf32.tf32.f32");
  }
#elif __CUDA_ARCH__ >= 750  // Turing has fp16 alone, at half the depth
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%8}, {%0, %1, %2, %3};"
      "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%6, %7}, {%9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
#endif
}

// Whether the architecture that is being compiled has this instruction. vggkernels/planner/plans.py agrees.
template <Math kMath>
#ifdef __CUDA_ARCH__
constexpr bool kHasMma = __CUDA_ARCH__ >= (kMath == Math::kFloat16 ? 750 : 800);
#else
constexpr bool kHasMma = false;
#endif

#undef VK_MMA

}  // namespace vk
