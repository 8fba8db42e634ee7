// Builds the 128-byte rows that wgmma reads, from any layout. One thread makes one row.
//
// A row holds one chunk of one pixel's channels:
//   FP8, int8    128 channels
//   fp16, bf16   64 channels
//   TF32         32 channels, rounded
//   split fp32   16 channels rounded to TF32, then 32 bf16 values that correct their product
// With x = xh + xl and w = wh + wl, the product is xh*wh + xh*wl + xl*wh to about 2^-20. Inputs store (xh, xl)
// where weights store (wl, wh), so one bf16 dot product over the second half gives both corrections.
#pragma once

#include "sm90/numbers.cuh"
#include "sm90/ptx.cuh"

namespace vk::sm90 {

enum class Role { kInput, kWeight };

constexpr int kGatherSide = 3, kGatherTaps = 9;  // the filter that Loader::kGather unfolds

template <Math kMath>
constexpr int kChunkChannels = kMath == Math::kSplit ? 16 : kRowBytes / sizeof(Element<kMath>);

// The tensor cores truncate each sum, which shrinks a run of products by about 2^-22. Over a deep network that adds up,
// so the weights' corrections make it good on average. Those that bf16 holds exactly take no part, so exact results
// stay exact. Nor do the largest, which round worst. That leaves about half, and each gets this share of its weight.
constexpr float kTruncationShare = 0x1.8p-22f;

__device__ __forceinline__ float unbiased_low(Split weight) {
  const bool exact = (__float_as_uint(weight.low) & 0xffff) == 0;
  const bool small = fabsf(weight.low) < 0x1p-12f * fabsf(weight.high);
  return small && !exact ? fmaf(weight.high, kTruncationShare, weight.low) : weight.low;
}

// The two bf16 values that one fp32 value adds to the second half of a split row.
// Infinity and NaN live in the TF32 product alone: a correction could only turn infinity into NaN.
__device__ __forceinline__ uint32_t correction(Split value, Role role) {
  const float first = role == Role::kInput ? value.high : unbiased_low(value);
  const float second = role == Role::kInput ? value.low : value.high;
  uint32_t word;
  asm("cvt.rn.satfinite.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
  return value.low == value.low ? word : 0;
}

// Where a row's vector lies. The swizzle permutes the vectors by the row's place among eight.
__device__ __forceinline__ uint32_t vector_address(uint32_t row_address, int vector) {
  return row_address + (row_address / kRowBytes % 8 ^ vector) * kVectorBytes;
}

// A tensor in global memory, as rows are read from it.
struct Source {
  const void* data;
  int64_t stride_n, stride_c, stride_y, stride_x;
  int channels;
  Pixels size;
};

struct InputMask {
  const uint32_t* mask;  // null for none
  int height, width;
  bool unpools;
};

inline Source source_of(const void* data, const Layout& layout) {
  const auto [size, stride] = layout;
  return {data, stride.n, stride.c, stride.y, stride.x, int(size.c), {int(size.n), int(size.y), int(size.x)}};
}

template <Math kMath>
class Row {
 public:
  // Reads one chunk of the pixel at `at`. Whatever lies outside the tensor is zero.
  template <Loader kLoader>
  __device__ __forceinline__ void load(const Source& source, Pixels at, int chunk) {
    const Bits* pixel = static_cast<const Bits*>(source.data) + at.n * source.stride_n + at.y * source.stride_y +
                        at.x * source.stride_x;
    if constexpr (kLoader == Loader::kGather) {
      load_taps(source, pixel, at, sizeof(Bits) == 2 ? 0 : chunk * kQuads);  // one 16-bit row holds all taps
    } else {
      const int first = chunk * kChunkChannels<kMath>;
      const int count = inside(source, at.n, at.y, at.x) ? source.channels - first : 0;
      load_channels<kLoader>(pixel + first * source.stride_c, source.stride_c, count,
                             first + kChunkChannels<kMath> <= source.channels);
    }
  }

  // The same for a gradient that lies behind a mask of ReLU and pooling, whose channels come in sixteens.
  template <Loader kLoader>
  __device__ __forceinline__ void load_masked(const Source& source, const InputMask& input_mask, Pixels at, int chunk) {
    constexpr int kWordChannels = sizeof(uint32_t) * kQuad, kWords = kChunkChannels<kMath> / kWordChannels;
    const Pixels from{at.n, at.y >> input_mask.unpools, at.x >> input_mask.unpools};
    const int pixel_words = source.channels / kWordChannels;
    const int words = inside(source, from.n, from.y, from.x) ? pixel_words - chunk * kWords : 0;
    const uint32_t* mask =
        input_mask.mask + ((int64_t{at.n} * input_mask.height + at.y) * input_mask.width + at.x) * pixel_words;
    uint32_t open[kWords];
#pragma unroll
    for (int i = 0; i < kWords; ++i) open[i] = i < words ? mask[chunk * kWords + i] : 0;
    load<kLoader>(source, from, chunk);
#pragma unroll
    for (int c = 0; c < kChunkChannels<kMath>; ++c) {
      uint32_t& word = open[c / kWordChannels];
      if (c % kWordChannels == 0 && input_mask.unpools) word &= word >> kQuad;
      if (!(word & 1u << (c % kWordChannels / kQuad * 8 + c % kQuad))) bits_[c] = 0;
    }
  }

  // Converts, and writes the row to its swizzled place in shared memory.
  __device__ __forceinline__ void store(uint32_t row_address, Role role) const {
#pragma unroll
    for (int v = 0; v < kRowBytes / kVectorBytes; ++v) store_shared(vector_address(row_address, v), vector(v, role));
  }

 private:
  using Bits = std::tuple_element_t<sizeof(Element<kMath>) / 2, std::tuple<uint8_t, uint16_t, uint32_t>>;
  static constexpr int kQuads = kChunkChannels<kMath> / kQuad;

  static __device__ __forceinline__ bool inside(const Source& source, unsigned n, unsigned y, unsigned x) {
    return n < source.size.n && y < source.size.y && x < source.size.x;
  }

  template <Loader kLoader>
  __device__ __forceinline__ void load_channels(const Bits* first, int64_t stride, int count, bool whole) {
    if constexpr (kLoader == Loader::kQuads) {
#pragma unroll
      for (int c = 0; c < kChunkChannels<kMath>; c += kPerVector<Bits>) {
        const uint4 vector = c < count ? *reinterpret_cast<const uint4*>(first + c) : uint4{};
        const uint32_t words[] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
        for (int i = 0; i < kPerVector<Bits>; ++i)
          bits_[c + i] = sizeof(Bits) == 4 ? words[i] : words[i / 2] >> i % 2 * 16;
      }
    } else if (whole) {  // one test for the pixel, not one for each channel
      if (count > 0) load_run<kChunkChannels<kMath>>(bits_, first, stride, kChunkChannels<kMath>);
    } else {
      load_run<kChunkChannels<kMath>>(bits_, first, stride, count);
    }
  }

  // Each quad of the row is the channels of one tap.
  __device__ __forceinline__ void load_taps(const Source& source, const Bits* corner, Pixels at, int first_tap) {
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      const int tap = first_tap + quad, dy = tap / kGatherSide, dx = tap % kGatherSide;
      const int count = tap < kGatherTaps && inside(source, at.n, at.y + dy, at.x + dx) ? source.channels : 0;
      const Bits* pixel = corner + dy * source.stride_y + dx * source.stride_x;
      load_run<kQuad>(bits_ + quad * kQuad, pixel, source.stride_c, count);
    }
  }

  template <int kMost>
  static __device__ __forceinline__ void load_run(uint32_t* to, const Bits* from, int64_t stride, int count) {
#pragma unroll
    for (int c = 0; c < kMost; ++c, from += stride) {
      asm volatile("" : "+l"(from));  // or the compiler keeps every channel's offset in two registers
      __builtin_assume(__isGlobal(from));
      if (c < count) to[c] = *from;
    }
  }

  __device__ __forceinline__ uint4 vector(int index, Role role) const {
    uint32_t words[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i] = word(index * 4 + i, role);
    return {words[0], words[1], words[2], words[3]};
  }

  __device__ __forceinline__ uint32_t word(int index, Role role) const {
    if constexpr (sizeof(Bits) == 1) {
      const uint32_t* bytes = bits_ + 4 * index;
      return __byte_perm(__byte_perm(bytes[0], bytes[1], 0x40), __byte_perm(bytes[2], bytes[3], 0x40), 0x5410);
    } else if constexpr (sizeof(Bits) == 2) {
      return __byte_perm(bits_[2 * index], bits_[2 * index + 1], 0x5410);
    } else if constexpr (kMath == Math::kTf32) {
      return round_tf32(bits_[index]);
    } else {
      const Split value(bits_[index % kChunkChannels<kMath>]);
      return index < kChunkChannels<kMath> ? __float_as_uint(value.high) : correction(value, role);
    }
  }

  uint32_t bits_[kChunkChannels<kMath>] = {};
};

}  // namespace vk::sm90
