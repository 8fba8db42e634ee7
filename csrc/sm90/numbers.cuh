// Rounding, splitting and comparing elements with Hopper's instructions.
#pragma once

#include "common/activations.h"
#include "common/elements.h"
#include "sm90/plans.h"

namespace vk::sm90 {

// Rounds two floats to a 16-bit type, the first into the low half of the word.
template <typename T>
__device__ __forceinline__ uint32_t pack_pair(float low, float high) {
  uint32_t word;
  if constexpr (std::is_same_v<T, __half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  }
  return word;
}

template <typename T>
__device__ __forceinline__ float2 unpack_pair(uint32_t word) {
  if constexpr (std::is_same_v<T, __half>) return __half22float2(reinterpret_cast<const __half2&>(word));
  return {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000)};
}

// Between a vector of T and as many floats.
template <typename T>
__device__ __forceinline__ void unpack_vector(uint4 vector, float* values) {
  const uint32_t words[] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if constexpr (sizeof(T) == 4) {
      values[i] = __uint_as_float(words[i]);
    } else {
      const float2 pair = unpack_pair<T>(words[i]);
      values[2 * i] = pair.x, values[2 * i + 1] = pair.y;
    }
  }
}

template <typename T>
__device__ __forceinline__ uint4 pack_vector(const float* values) {
  const auto word = [&](int i) {
    return sizeof(T) == 4 ? __float_as_uint(values[i]) : pack_pair<T>(values[2 * i], values[2 * i + 1]);
  };
  return {word(0), word(1), word(2), word(3)};
}

// The maximum of each element in a 32-bit word. NaN wins.
template <typename T>
__device__ __forceinline__ uint32_t word_max(uint32_t a, uint32_t b) {
  if constexpr (std::is_same_v<T, __half>) {
    asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else {
    asm("max.NaN.f32 %0, %0, %1;" : "+r"(a) : "r"(b));
  }
  return a;
}

template <typename T>
__device__ __forceinline__ uint4 vector_max(uint4 a, uint4 b) {
  return {word_max<T>(a.x, b.x), word_max<T>(a.y, b.y), word_max<T>(a.z, b.z), word_max<T>(a.w, b.w)};
}

// One of the `Floors`, on values that are already rounded and packed.
template <typename T>
class Floor {
 public:
  __device__ __forceinline__ explicit Floor(Activation activation) {
    float least = -INFINITY;
    Floors::with(activation, [&](auto function) { least = function.value(least, 0); });
    word_ = sizeof(T) == 4 ? __float_as_uint(least) : pack_pair<T>(least, least);
  }

  __device__ __forceinline__ uint4 operator()(uint4 v) const { return vector_max<T>(v, {word_, word_, word_, word_}); }
  __device__ __forceinline__ uint32_t operator()(uint32_t word) const { return word_max<T>(word, word_); }

 private:
  uint32_t word_;
};

// All bits of each element of `a` that is NaN, or greater than that of `b`.
template <typename T>
__device__ __forceinline__ uint4 beats(uint4 a, uint4 b) {
  const auto word = [](uint32_t a, uint32_t b) {
#define VK_BEATS(type)                                                                                   \
  asm("{.reg .b32 g; set.gt.u32." type " g, %0, %1; set.nan.u32." type " %0, %0, %0; or.b32 %0, %0, g;}" \
      : "+r"(a)                                                                                          \
      : "r"(b))
    if constexpr (std::is_same_v<T, __half>) {
      VK_BEATS("f16x2");
    } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
      VK_BEATS("bf16x2");
    } else {
      a = __uint_as_float(a) > __uint_as_float(b) || isnan(__uint_as_float(a)) ? ~0u : 0;
    }
#undef VK_BEATS
    return a;
  };
  return {word(a.x, b.x), word(a.y, b.y), word(a.z, b.z), word(a.w, b.w)};
}

// Tensor cores truncate fp32 to TF32, which would bias every sum towards zero, so round first.
__device__ __forceinline__ uint32_t round_tf32(uint32_t bits) {
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
  return bits;
}

// An fp32 value as a TF32 value and what that leaves over. `low` is NaN for infinity and NaN.
struct Split {
  float high, low;

  __device__ __forceinline__ explicit Split(uint32_t bits) {
    constexpr float kLargestTf32 = 0x1.ffcp127f;  // anything above could round to infinity, and is truncated
    constexpr uint32_t kTf32Bits = 0xffffe000;
    const float value = __uint_as_float(bits);
    high = __uint_as_float(fabsf(value) > kLargestTf32 ? bits & kTf32Bits : round_tf32(bits));
    low = value - high;
  }
};

}  // namespace vk::sm90
