// The element type of each dtype and of each kind of math, with a CUDA toolkit and without.
#pragma once

#include <cmath>
#include <tuple>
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

// e4m3, rounded to nearest even. It saturates, and keeps NaN.
struct Float8 {
  static constexpr float kMost = 448;
  uint8_t bits;

  Float8() = default;
  VK_PORTABLE explicit Float8(float value) {
    constexpr uint32_t kDropped = 20, kRebias = (127 - 7) << 3, kNan = 0x7f;
    const float size = std::fmin(std::fabs(value), kMost);
    const uint32_t word = same_bits<uint32_t>(size), tie = word >> kDropped & 1;
    const uint32_t normal = ((word + (1 << (kDropped - 1)) - 1 + tie) >> kDropped) - kRebias;
    const uint32_t code = size < 0x1p-6f ? uint32_t(std::rint(size * 0x1p9f)) : normal;
    bits = value != value ? kNan : code | (same_bits<uint32_t>(value) >> 31 << 7);
  }
};

// Rounded to nearest even. It saturates, and NaN becomes 0.
struct Int8 {
  int8_t bits;

  Int8() = default;
  VK_PORTABLE explicit Int8(float value)
      : bits(value == value ? int(std::rint(std::fmin(std::fmax(value, -128.f), 127.f))) : 0) {}
};

// Calls `action.template operator()<T>()` with the element type of a dtype that is summed in floats.
template <typename Action>
void with_float_dtype(Dtype dtype, Action action) {
  if (dtype == Dtype::kFloat16) return action.template operator()<Float16>();
  if (dtype == Dtype::kBfloat16) return action.template operator()<Bfloat16>();
  action.template operator()<float>();
}

// The same for any dtype that is not narrow.
template <typename Action>
void with_dtype(Dtype dtype, Action action) {
  dtype == Dtype::kFloat64 ? action.template operator()<double>() : with_float_dtype(dtype, action);
}

// The type that a kind of math has in global memory.
template <Math kMath>
using Element = std::tuple_element_t<int(kMath), std::tuple<Float16, Bfloat16, float, float, Float8, Int8>>;

// Calls `action` with the math as a compile-time constant, if it is one of these.
template <Math... kMaths>
struct Maths {
  template <typename Action>
  static void with(Math math, const Action& action) {
    (void)((math == kMaths && (action(std::integral_constant<Math, kMaths>{}), true)) || ...);
  }
};

// The same for all that are not narrow.
template <typename Action>
void with_math(Math math, Action action) {
  Maths<Math::kFloat16, Math::kBfloat16, Math::kTf32, Math::kSplit>::with(math, action);
}

// How many elements make a 16-byte vector.
template <typename T>
constexpr int kPerVector = kVectorBytes / sizeof(T);

// Adjacent elements that are loaded and stored as one.
template <typename T, int kCount = kPerVector<T>>
struct alignas(kCount * sizeof(T)) Vector {
  T at[kCount];
};

template <typename T, typename Real, int kCount>
VK_PORTABLE Vector<T, kCount> vector_of(const Real (&values)[kCount]) {
  Vector<T, kCount> result;
#if __CUDA_ARCH__ >= 890
  if constexpr (std::is_same_v<T, Float8>) {  // one instruction takes two
    uint32_t words[kCount / kQuad];
    VK_EACH(i, kCount / kQuad) {
      asm("{.reg .b16 a, b; cvt.rn.satfinite.e4m3x2.f32 a, %2, %1; cvt.rn.satfinite.e4m3x2.f32 b, %4, %3;"
          "mov.b32 %0, {a, b};}"
          : "=r"(words[i])
          : "f"(values[4 * i]), "f"(values[4 * i + 1]), "f"(values[4 * i + 2]), "f"(values[4 * i + 3]));
    }
    result = same_bits<decltype(result)>(words);
  } else
#endif
  {
    VK_EACH(i, kCount) result.at[i] = T(values[i]);
  }
  return result;
}

}  // namespace vk
