// One operand's tile for one step: how a block fills it from global memory, and how a warp reads fragments from it.
#pragma once

#include "sm80/gather/block.cuh"
#include "sm80/gather/geometry.cuh"
#include "sm80/gather/loads.cuh"
#include "sm80/gather/plans.h"
#include "sm80/gather/products.cuh"

namespace vk::gather {

// kLines lines of kPlaces adjacent elements. Each line and each place has a site.
template <typename T, int kLines, int kPlaces, int kPadding>
struct Lines {
  static constexpr int kPitch = kPlaces * sizeof(T) + kPadding, kBytes = kLines * kPitch;

  // A thread fills the same vector of every kAtOnce-th line.
  __device__ __forceinline__ static void fill(char* tile, const Operand& operand, const Site* lines,
                                              const Site* places) {
    if constexpr (sizeof(T) == 4) {
      if (operand.load_mode == LoadMode::kAcross) return copy_words(tile, operand, lines, places);
    }
    const bool down = operand.load_mode == LoadMode::kDown;
    const int thread = kLines == kThreads ? thread_here() : threadIdx.x;
    const int vector = down ? thread / kAtOnce : thread % kVectors, line = down ? thread % kAtOnce : thread / kVectors;
    if (kLines < kAtOnce && line >= kLines) return;
    char* to = tile + line * kPitch + vector * kVectorBytes;
    if (operand.load_mode <= LoadMode::kPacked) {
      copy_vectors(to, operand, lines + line, places[vector * kPerVector<T>]);
    } else {
      copy_elements(to, operand, lines + line, places + vector * kPerVector<T>);
    }
  }

 private:
  using Bits = BitsOf<T>;
  static constexpr int kVectors = kPlaces / kPerVector<T>, kAtOnce = kThreads / kVectors;

  __device__ __forceinline__ static const Bits* address(const Operand& operand, Site line, Site place) {
    return static_cast<const Bits*>(operand.data) + int(line.offset + place.offset);
  }

  __device__ __forceinline__ static bool exists(const Operand& operand, Site line, Site place) {
    return (~(line.bounds + place.bounds) & operand.guards) == 0;
  }

  __device__ __forceinline__ static void copy_vectors(char* to, const Operand& operand, const Site* lines, Site place) {
    constexpr int kCount = ceil_div(kLines, kAtOnce), kTogether = lesser(kCount, 4);
#pragma unroll
    for (int first = 0; first < kCount; first += kTogether) {
      Site own[kTogether];  // no load from shared memory can overtake a copy into it
#pragma unroll
      for (int i = 0; i < kTogether; ++i) own[i] = lines[(first + i) * kAtOnce];
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        sm80::copy_async<uint4>(to + (first + i) * kAtOnce * kPitch, address(operand, own[i], place),
                                exists(operand, own[i], place));
      }
    }
  }

  // Neighbouring lanes take neighbouring words, so that both the loads and the stores are dense.
  __device__ __forceinline__ static void copy_words(char* tile, const Operand& operand, const Site* lines,
                                                    const Site* places) {
    constexpr int kCount = kLines * kPlaces / kThreads, kTogether = lesser(kCount, 4);
    const int thread = thread_here(), first = thread / kPlaces * kCount;
    const Site place = places[thread % kPlaces];
    char* to = tile + first * kPitch + thread % kPlaces * sizeof(T);
#pragma unroll(kCount <= 16 ? kCount / kTogether : 1)
    for (int i = 0; i < kCount; i += kTogether) {
      const auto own = *reinterpret_cast<const Vector<Site, kTogether>*>(lines + first + i);
#pragma unroll
      for (int j = 0; j < kTogether; ++j) {
        sm80::copy_async<Bits>(to + (i + j) * kPitch, address(operand, own.at[j], place),
                               exists(operand, own.at[j], place));
      }
    }
  }

  // Sixteen bits are too few for an asynchronous copy. Two lines' loads are in flight before the first is stored.
  __device__ __forceinline__ static void copy_elements(char* to, const Operand& operand, const Site* lines,
                                                       const Site* places) {
    constexpr int kTogether = sizeof(T) == 2 && kLines > kAtOnce ? 2 : 1;
    const auto own = *reinterpret_cast<const Vector<Site, kPerVector<T>>*>(places);
#pragma unroll 1
    for (int i = 0; i < kLines; i += kTogether * kAtOnce) {
      Vector<Bits> loaded[kTogether];
#pragma unroll
      for (int j = 0; j < kTogether; ++j) {
        const Site line = lines[i + j * kAtOnce];
#pragma unroll
        for (int k = 0; k < kPerVector<T>; ++k) {
          const Bits* from = address(operand, line, own.at[k]);
          if constexpr (sizeof(T) == 2) {
            loaded[j].at[k] = exists(operand, line, own.at[k]) ? *from : 0;
          } else {
            sm80::copy_async<Bits>(to + i * kPitch + k * sizeof(T), from, exists(operand, line, own.at[k]));
          }
        }
      }
#pragma unroll
      for (int j = 0; j < kTogether * (sizeof(T) == 2); ++j) {
        *reinterpret_cast<Vector<Bits>*>(to + (i + j * kAtOnce) * kPitch) = loaded[j];
      }
    }
  }
};

// mma takes the words of its two operands in different orders.
enum class Side { kRows, kColumns };

// The 8 x 16-byte matrix that this lane names to ldmatrix: which half of sixteen outer indices, and of a slice.
template <Side kSideOf>
struct Quarter {
  int outer = threadIdx.x >> (kSideOf == Side::kRows ? 3 : 4) & 1;
  int deep = threadIdx.x >> (kSideOf == Side::kRows ? 4 : 3) & 1;
};

// A tile whose lines run along the sum, as in a convolution: one line is one pixel's terms, or one output's.
template <typename T, Side kSideOf, int kOuter, int kDepth>
struct TileAlongSum : Lines<T, kOuter, kDepth, kVectorBytes> {
  using Base = Lines<T, kOuter, kDepth, kVectorBytes>;

  // The outer index that ends up in place `place` of a fragment's first or second eight.
  __device__ __forceinline__ static int index_of(int half, int place) { return 8 * half + place; }

  __device__ __forceinline__ static void fill(char* tile, const Operand& operand, const Site* outer, const Site* deep) {
    Base::fill(tile, operand, outer, deep);
  }

  __device__ __forceinline__ static uint4 fragment(const char* tile, int first, int slice) {
    const Quarter<kSideOf> quarter;
    const int own = (quarter.outer * 8 + threadIdx.x % 8) * Base::kPitch + quarter.deep * kVectorBytes;
    return sm80::load_matrices(tile + own + first * Base::kPitch + slice * kSliceBytes);
  }
};

// Reads a fragment from lines that run across the sum. `line(i)` is where sixteen outer indices start in a slice's
// line i. ldmatrix cannot transpose 32-bit words, so for rows a lane reads two neighbours, which take the places p
// and p + 8.
template <typename T, Side kSideOf, typename Line>
__device__ __forceinline__ uint4 fragment_across(Line line) {
  if constexpr (sizeof(T) == 4 && kSideOf == Side::kColumns) {
    const uint32_t* near = reinterpret_cast<const uint32_t*>(line(threadIdx.x % 4)) + threadIdx.x % kWarp / 4;
    const uint32_t* far = reinterpret_cast<const uint32_t*>(line(threadIdx.x % 4 + 4)) + threadIdx.x % kWarp / 4;
    return {near[0], far[0], near[8], far[8]};
  } else if constexpr (sizeof(T) == 4) {
    const uint2 near = reinterpret_cast<const uint2*>(line(threadIdx.x % 4))[threadIdx.x % kWarp / 4];
    const uint2 far = reinterpret_cast<const uint2*>(line(threadIdx.x % 4 + 4))[threadIdx.x % kWarp / 4];
    return {near.x, near.y, far.x, far.y};
  } else {
    const Quarter<kSideOf> quarter;
    return load_transposed_matrices(line(quarter.deep * 8 + threadIdx.x % 8) + quarter.outer * kVectorBytes);
  }
}

template <typename T, Side kSideOf>
__device__ __forceinline__ int index_across(int half, int place) {
  return sizeof(T) == 4 && kSideOf == Side::kRows ? 2 * place + half : 8 * half + place;
}

// A tile whose lines run across the sum, as in a weight gradient: one line is one of the pixels that are summed.
template <typename T, Side kSideOf, int kOuter, int kDepth>
struct TileAcrossSum : Lines<T, kDepth, kOuter, 8 * sizeof(T)> {
  using Base = Lines<T, kDepth, kOuter, 8 * sizeof(T)>;

  __device__ __forceinline__ static int index_of(int half, int place) { return index_across<T, kSideOf>(half, place); }

  __device__ __forceinline__ static void fill(char* tile, const Operand& operand, const Site* outer, const Site* deep) {
    Base::fill(tile, operand, deep, outer);
  }

  __device__ __forceinline__ static uint4 fragment(const char* tile, int first, int slice) {
    tile += slice * kSliceBytes / sizeof(T) * Base::kPitch + first * sizeof(T);
    return fragment_across<T, kSideOf>([&](int line) { return tile + line * Base::kPitch; });
  }
};

}  // namespace vk::gather
