// Builds the 128-byte rows that wgmma reads, from any layout. One thread makes one row.
//
// A row holds one chunk of one pixel's channels:
//   fp16, bf16   64 channels
//   TF32         32 channels, rounded
//   split fp32   16 channels rounded to TF32, then 32 bf16 values that correct their product
// With x = xh + xl and w = wh + wl, the product is xh*wh + x*wl + xl*w to about 2^-21. Inputs store (x, xl)
// where weights store (wl, w), so one bf16 dot product over the second half gives both corrections.
#pragma once

#include "hopper/numbers.cuh"
#include "hopper/ptx.cuh"

namespace vk::hopper {

enum class Role { kInput, kWeight };

constexpr int kQuad = 4;                         // channels that are read together
constexpr int kGatherSide = 3, kGatherTaps = 9;  // the filter that Loader::kGather unfolds

template <Math kMath>
constexpr int kChunkChannels = kMath == Math::kSplit ? 16 : kRowBytes / sizeof(Element<kMath>);

// A tensor in global memory, as rows are read from it.
struct Source {
  const void* data;
  int64_t stride_n, stride_y, stride_x;
  int stride_c;
  int channels;
  Pixels size;
};

inline Source source_of(const void* data, const Layout& layout) {
  const auto [size, stride] = layout;
  return {data, stride.n, stride.y, stride.x, int(stride.c), int(size.c), {int(size.n), int(size.y), int(size.x)}};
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
      load_channels<kLoader>(pixel + int64_t{first} * source.stride_c, source.stride_c, count);
    }
  }

  // Converts, and writes the row to its swizzled place in shared memory.
  __device__ __forceinline__ void store(uint32_t row_address, Role role) const {
    const uint32_t swizzled = row_address + row_address / kRowBytes % 8 * kVectorBytes;
#pragma unroll
    for (int v = 0; v < kRowBytes / kVectorBytes; ++v) store_shared(swizzled ^ v * kVectorBytes, vector(v, role));
  }

 private:
  using Bits = std::conditional_t<sizeof(Element<kMath>) == 2, uint16_t, uint32_t>;
  static constexpr int kQuads = kChunkChannels<kMath> / kQuad;

  static __device__ __forceinline__ bool inside(const Source& source, unsigned n, unsigned y, unsigned x) {
    return n < source.size.n && y < source.size.y && x < source.size.x;
  }

  template <Loader kLoader>
  __device__ __forceinline__ void load_channels(const Bits* first, int stride, int count) {
    if constexpr (kLoader == Loader::kQuads && sizeof(Bits) == 4) {
#pragma unroll
      for (int c = 0; c < kChunkChannels<kMath>; c += kQuad) {
        const uint4 quad = c < count ? *reinterpret_cast<const uint4*>(first + c) : uint4{};
        bits_[c] = quad.x, bits_[c + 1] = quad.y, bits_[c + 2] = quad.z, bits_[c + 3] = quad.w;
      }
    } else {
#pragma unroll
      for (int c = 0; c < kChunkChannels<kMath>; ++c) bits_[c] = c < count ? *element(first, stride, c) : 0;
    }
  }

  // Each quad of the row is the channels of one tap.
  __device__ __forceinline__ void load_taps(const Source& source, const Bits* corner, Pixels at, int first_tap) {
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      const int tap = first_tap + quad, dy = tap / kGatherSide, dx = tap % kGatherSide;
      const int count = tap < kGatherTaps && inside(source, at.n, at.y + dy, at.x + dx) ? source.channels : 0;
      const Bits* pixel = corner + dy * source.stride_y + dx * source.stride_x;
#pragma unroll
      for (int c = 0; c < kQuad; ++c) bits_[quad * kQuad + c] = c < count ? *element(pixel, source.stride_c, c) : 0;
    }
  }

  // One multiply-add. Written as PTX, or the compiler keeps every channel's offset in two registers.
  static __device__ __forceinline__ const Bits* element(const Bits* first, int stride, int index) {
    const Bits* address;
    asm volatile("mad.wide.s32 %0, %1, %2, %3;"
                 : "=l"(address)
                 : "r"(stride), "r"(index * int(sizeof(Bits))), "l"(first));
    __builtin_assume(__isGlobal(address));
    return address;
  }

  __device__ __forceinline__ uint4 vector(int index, Role role) const {
    uint32_t words[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i] = word(index * 4 + i, role);
    return {words[0], words[1], words[2], words[3]};
  }

  __device__ __forceinline__ uint32_t word(int index, Role role) const {
    if constexpr (sizeof(Bits) == 2) {
      return __byte_perm(bits_[2 * index], bits_[2 * index + 1], 0x5410);
    } else {
      const float value = __uint_as_float(bits_[index % kChunkChannels<kMath>]), high = round_tf32(value);
      return index < kChunkChannels<kMath> ? __float_as_uint(high) : correction(value, high, role);
    }
  }

  // Infinity and NaN live in the TF32 product alone: a correction could only turn infinity into NaN.
  static __device__ __forceinline__ uint32_t correction(float value, float high, Role role) {
    const float low = value - high;
    const float first = role == Role::kInput ? value : low, second = role == Role::kInput ? low : high;
    uint32_t word;
    asm("cvt.rn.satfinite.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
    return low == low ? word : 0;
  }

  uint32_t bits_[kChunkChannels<kMath>];
};

}  // namespace vk::hopper
