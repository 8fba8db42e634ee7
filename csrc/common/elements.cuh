// The element type of each kind of math.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "common/problem.h"

namespace vk {

// The type that a kind of math has in global memory.
template <Math kMath>
using Element = std::conditional_t<kMath == Math::kFloat16, __half,
                                   std::conditional_t<kMath == Math::kBfloat16, __nv_bfloat16, float>>;

// Calls `action` with the math as a compile-time constant.
template <typename Action>
void with_math(Math math, Action action) {
  switch (math) {
    case Math::kFloat16:
      return action(std::integral_constant<Math, Math::kFloat16>{});
    case Math::kBfloat16:
      return action(std::integral_constant<Math, Math::kBfloat16>{});
    case Math::kTf32:
      return action(std::integral_constant<Math, Math::kTf32>{});
    case Math::kSplit:
      return action(std::integral_constant<Math, Math::kSplit>{});
  }
}

// How many elements make a 16-byte vector.
template <typename T>
constexpr int kPerVector = kVectorBytes / sizeof(T);

// Adjacent elements that are loaded and stored as one.
template <typename T, int kCount = kPerVector<T>>
struct alignas(kCount * sizeof(T)) Vector {
  T at[kCount];
};

}  // namespace vk
