// A warp's products in each kind of math. docs/functions.md explains the rounding and the split.
#pragma once

#include "sm80/mma.cuh"

namespace vk::gather {

constexpr int kSide = 16;        // rows or columns in one fragment
constexpr int kSliceBytes = 32;  // the depth of one mma

// Tensor cores truncate fp32 to TF32, so adding half of TF32's last place rounds it. A NaN comes out quiet, and
// so survives the truncation. From sm_90 one instruction does the same.
__device__ __forceinline__ uint32_t nudge_to_tf32(uint32_t bits) {
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
  return bits;
#else
  constexpr uint32_t kSignAndExponent = 0xff800000;
  return __float_as_uint(fmaf(__uint_as_float(bits & kSignAndExponent), 0x1p-11f, __uint_as_float(bits)));
#endif
}

// Every word of an operand passes through one of these, on its way into shared memory or out of it.
template <Math kMath>
__device__ __forceinline__ uint32_t rounded(uint32_t word) {
  return kMath == Math::kTf32 ? nudge_to_tf32(word) : word;
}

template <Math kMath>
__device__ __forceinline__ uint4 rounded(uint4 words) {
  return {rounded<kMath>(words.x), rounded<kMath>(words.y), rounded<kMath>(words.z), rounded<kMath>(words.w)};
}

// Sixteen rows or columns of one slice, ready to be multiplied.
template <Math kMath>
struct Fragment {
  uint4 words;

  Fragment() = default;
  __device__ __forceinline__ explicit Fragment(uint4 rounded) : words(rounded) {}
};

// x = high + low. Infinity and NaN live in `words` alone: a correction could only turn infinity into NaN.
template <>
struct Fragment<Math::kSplit> {
  uint4 words, high, low;

  Fragment() = default;
  __device__ __forceinline__ explicit Fragment(uint4 raw) {
    split(raw.x, words.x, high.x, low.x), split(raw.y, words.y, high.y, low.y);
    split(raw.z, words.z, high.z, low.z), split(raw.w, words.w, high.w, low.w);
  }

 private:
  __device__ __forceinline__ static void split(uint32_t bits, uint32_t& main, uint32_t& high, uint32_t& low) {
    constexpr float kLargestTf32 = 0x1.ffcp127f;  // anything above could round to infinity, and is truncated
    constexpr uint32_t kTf32Bits = 0xffffe000;
    const float value = __uint_as_float(bits);
    main = (fabsf(value) > kLargestTf32 ? bits : nudge_to_tf32(bits)) & kTf32Bits;
    const float rest = value - __uint_as_float(main);
    high = rest == rest ? main : 0, low = rest == rest ? __float_as_uint(rest) : 0;
  }
};

// Adds the product of sixteen rows and eight of a fragment's columns: the first eight, or the second.
template <Math kMath>
__device__ __forceinline__ void multiply(float (&sums)[4], const Fragment<kMath>& rows, const Fragment<kMath>& columns,
                                         int half) {
  const auto eight = [half](uint4 words) { return half == 0 ? uint2{words.x, words.y} : uint2{words.z, words.w}; };
  if constexpr (kMath == Math::kSplit) {
    mma<Math::kTf32>(sums, rows.low, eight(columns.high));
    mma<Math::kTf32>(sums, rows.high, eight(columns.low));
    mma<Math::kTf32>(sums, rows.words, eight(columns.words));
  } else {
    mma<kMath>(sums, rows.words, eight(columns.words));
  }
}

// A warp's sums for kRows x kColumns fragments.
template <Math kMath, int kRows, int kColumns>
struct Sums {
  float at[kRows][2 * kColumns][4] = {};

  // `row(i)` and `column(j)` give one slice's fragments, rounded. Only the first `used` of the rows count.
  template <typename Row, typename Column>
  __device__ __forceinline__ void add_slice(Row row, Column column, int used = kRows) {
    Fragment<kMath> columns[kColumns];
#pragma unroll
    for (int j = 0; j < kColumns; ++j) columns[j] = Fragment<kMath>(column(j));
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (i >= used) break;
      const Fragment<kMath> rows(row(i));
#pragma unroll
      for (int j = 0; j < 2 * kColumns; ++j) multiply(at[i][j], rows, columns[j / 2], j % 2);
    }
  }

  // Lets `run` add a few slices. Tensor cores truncate their running sum, so in full fp32 a run starts from zero,
  // and joins the total in rounded arithmetic.
  template <typename Run>
  __device__ __forceinline__ void add_run(Run run) {
    if constexpr (kMath == Math::kSplit) {
      Sums part;
      run(part);
      for_each([&](int i, int j, int k) { at[i][j][k] += part.at[i][j][k]; });
    } else {
      run(*this);
    }
  }

  template <typename Action>
  __device__ __forceinline__ static void for_each(Action action) {
#pragma unroll
    for (int i = 0; i < kRows * 2 * kColumns * 4; ++i) action(i / (8 * kColumns), i / 4 % (2 * kColumns), i % 4);
  }
};

}  // namespace vk::gather
