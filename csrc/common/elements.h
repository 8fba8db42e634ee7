// The element type of each dtype and of each kind of math, with a CUDA toolkit and without.
#pragma once

#include <type_traits>

#include "common/problem.h"

#if __has_include(<cuda_fp16.h>)
#include <cuda_bf16.h>
#include <cuda_fp16.h>

namespace vk {
using Float16 = __half;
using Bfloat16 = __nv_bfloat16;
}  // namespace vk
#else
#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

namespace vk {
using Float16 = c10::Half;
using Bfloat16 = c10::BFloat16;
}  // namespace vk
#endif

namespace vk {

// Calls `action.template operator()<T>()` with the element type of a dtype that is summed in floats.
template <typename Action>
void with_float_dtype(Dtype dtype, Action action) {
  if (dtype == Dtype::kFloat16) return action.template operator()<Float16>();
  if (dtype == Dtype::kBfloat16) return action.template operator()<Bfloat16>();
  action.template operator()<float>();
}

// The same for any dtype.
template <typename Action>
void with_dtype(Dtype dtype, Action action) {
  dtype == Dtype::kFloat64 ? action.template operator()<double>() : with_float_dtype(dtype, action);
}

// The type that a kind of math has in global memory.
template <Math kMath>
using Element =
    std::conditional_t<kMath == Math::kFloat16, Float16, std::conditional_t<kMath == Math::kBfloat16, Bfloat16, float>>;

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
