// The first step from accumulators to the output: a stage in shared memory, with one row of 64 channels for each
// accumulator column. It holds the operands' own type, or floats where more arithmetic follows.
#pragma once

#include "sm90/scheduler.cuh"

namespace vk::sm90 {

// A row has 128 bytes, so the last 32 channels of floats follow all the first. Vectors are permuted within a row, so
// that columns 1 apart and columns 8 apart both fall in distinct banks. TMA's swizzle does only the former.
template <typename S>
__device__ __forceinline__ uint32_t stage_offset(int columns, int column, int vector) {
  const int row = column + (sizeof(S) == 4 ? vector / 8 * columns : 0);
  return row * kRowBytes + ((vector ^ column ^ column >> 3) & 7) * kVectorBytes;
}

// The thread's place in its warpgroup, read anew each time. Otherwise the compiler keeps what follows from it in
// registers throughout the main loop.
__device__ __forceinline__ uint32_t group_thread() {
  uint32_t thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread % kWarpgroup;
}

__device__ __forceinline__ uint32_t group_lane() { return group_thread() % kWarp; }

// A thread's accumulators cover two channels, 8 apart, and two adjacent columns of every 8.
__device__ __forceinline__ int first_channel_of_thread() {
  const uint32_t thread = group_thread();
  return thread / kWarp * 16 + thread % kWarp / 4;
}

// The epilogue may have more accumulators than wgmma filled. It leaves off after the last group of octets that has
// sums.
template <int kCount, typename Action>
__device__ __forceinline__ void each_octet(int columns, const Action& action) {
  constexpr int kTogether = 4;
  VK_EACH(octet, kCount / 4) {
    if (octet % kTogether == 0 && octet * 8 >= columns) break;
    action(octet);
  }
}

// The row that a lane names for stmatrix or ldmatrix, in the first octet of a 16-bit stage.
template <typename S>
__device__ __forceinline__ uint32_t matrix_row_offset(int columns) {
  const uint32_t lane = group_lane();
  return stage_offset<S>(columns, lane % 8, first_channel_of_thread() / 16 * 2 + lane / 8 % 2);
}

// What a thread does to its two channels while they are still in its registers. The main loop leaves room only for
// the bias to be fetched ahead.
template <typename T>
class ChannelTerms {
 public:
  __device__ __forceinline__ ChannelTerms(const TileScheduler& s, int group_channel) {
    const Destination& out = s.a.output;
    VK_EACH(i, 2) bias_[i] = s.rank == 0 ? out.epilogue.as<T>().fetch_bias(channel(out, group_channel, i)) : 0;
  }

  template <typename List, int kCount>
  __device__ __forceinline__ void apply(const TiledArguments& a, int group_channel, float (&d)[kCount], int columns,
                                        bool adds, uint32_t buffer) const {
    typename Epilogue<T>::Channel own[2];
    VK_EACH(i, 2) own[i] = a.output.epilogue.as<T>().channel(channel(a.output, group_channel, i), bias_[i]);
    if constexpr (sizeof(T) == 2) {
      if (__builtin_expect(adds, false)) add_residual(own, a.output.epilogue.beta, d, columns, buffer);
    }
    List::with(a.output.early, [&](auto function) {
      each_octet<kCount>(columns, [&](int octet) {
        VK_EACH(i, 4) {
          const auto [scale, bias, slope] = own[i / 2];
          d[octet * 4 + i] = value_for<T>(function, fmaf(d[octet * 4 + i], scale, bias), slope);
        }
      });
    });
  }

 private:
  // The residual lies in the stage as TMA has brought it. It follows the scale and the bias, so those are used up here.
  template <int kCount>
  static __device__ __forceinline__ void add_residual(typename Epilogue<T>::Channel (&own)[2], float beta,
                                                      float (&d)[kCount], int columns, uint32_t buffer) {
    const uint32_t first = buffer + matrix_row_offset<T>(columns);
    each_octet<kCount>(columns, [&](int octet) {
      const uint2 words = load_transposed(first + octet * 8 * kRowBytes, octet * 8 < columns);
      const float2 upper = unpack_pair<T>(words.x), lower = unpack_pair<T>(words.y);
      const float residuals[] = {upper.x, upper.y, lower.x, lower.y};
      VK_EACH(i, 4)
      d[octet * 4 + i] = fmaf(beta, residuals[i], fmaf(d[octet * 4 + i], own[i / 2].scale, own[i / 2].bias));
    });
    VK_EACH(i, 2) own[i].scale = 1, own[i].bias = -0.f;
  }

  static __device__ __forceinline__ int channel(const Destination& out, int group_channel, int which) {
    return min(group_channel + first_channel_of_thread() + 8 * which, out.channels - 1);
  }

  uint32_t bias_[2];
};

template <typename S, int kCount>
__device__ __forceinline__ void stage(const float (&d)[kCount], int columns, bool for_tma, uint32_t buffer) {
  const uint32_t twists = for_tma ? 0 : 7 * kVectorBytes, lane = group_lane();
  const int channel = first_channel_of_thread();
  const uint32_t first = sizeof(S) == 2 ? matrix_row_offset<S>(columns)
                                        : stage_offset<S>(columns, lane % 4 * 2, channel / kPerVector<S>) +
                                              channel % kPerVector<S> * sizeof(S);
  each_octet<kCount>(columns, [&](int octet) {
    const float* v = d + octet * 4;
    const uint32_t offset = first ^ (octet % 8 * kVectorBytes & twists);
    const bool wanted = octet * 8 < columns;
    if constexpr (sizeof(S) == 2) {
      store_transposed(buffer + offset + octet * 8 * kRowBytes, pack_pair<S>(v[0], v[1]), pack_pair<S>(v[2], v[3]),
                       wanted);
    } else {
      VK_EACH(i, 4) {  // the next column flips bit 0 of the vector, and channel + 8 flips bit 1
        store_shared(buffer + (offset ^ i * kVectorBytes) + (octet * 8 + i % 2) * kRowBytes, __float_as_uint(v[i]),
                     wanted);
      }
    }
  });
}

// Whether the store has an activation to apply that is no floor, in a kernel that has those of the list.
template <typename List>
__device__ __forceinline__ bool needs_floats(const Destination& out) {
  return !std::is_same_v<List, Floors> && !Floors::has(out.late);
}

// The late activation on rows of floats. Row i starts at the output's channel `first_channel(i)`.
template <typename T, typename List, int kRows, int kWidth, typename First>
__device__ __forceinline__ void activate_late(const Destination& out, float (&rows)[kRows][kWidth],
                                              const First& first_channel) {
  List::with(out.late, [&](auto function) {
    VK_EACH(c, kWidth) VK_EACH(i, kRows) {
      const float slope = out.epilogue.as<T>().slope_of(min(first_channel(i) + c, out.channels - 1));
      rows[i][c] = function.value(rows[i][c], slope);
    }
  });
}

// A thread stores four vectors at a time, to overlap their latency.
constexpr int kStoreBatch = 4;

// An output pixel, or a pooling window, and its first column in the stage.
struct Place {
  Voxel at;
  int column;
  bool in_part;
};

// One warpgroup's stage, as the stores read it.
class Staged {
 public:
  __device__ __forceinline__ Staged(const TileScheduler& s, const Job& part, uint32_t buffer)
      : a_(s.a), buffer_(buffer), origin_(s.voxel(part.origin)) {
    origin_.y >>= a_.output.pool, origin_.x >>= a_.output.pool;
  }

  // Of the pixels first, first + step and so on.
  template <int kCount>
  __device__ __forceinline__ void locate(int first, int step, Place (&places)[kCount]) const {
    const Destination& out = a_.output;
    if (out.unfolded) {
      const Pixels remainders = a_.unfolding.remainders(origin_.y);
#pragma unroll
      for (int i = 0, index = first; i < kCount; ++i, index += step) {
        places[i] = {a_.unfolding.output_pixel(origin_.x + index, remainders), index, index < out.part.count};
      }
    } else {
#pragma unroll
      for (int i = 0, index = first; i < kCount; ++i, index += step) {
        const Pixels at = out.part.pixel(index);
        const int column = dot({at.n, at.y << out.pool, at.x << out.pool}, a_.plan.column_step);
        places[i] = {{origin_.n + at.n, origin_.z, origin_.y + at.y, origin_.x + at.x}, column, index < out.part.count};
      }
    }
  }

  __device__ __forceinline__ int corner_shift(int corner) const {
    return corner / 2 * a_.plan.column_step.y + corner % 2 * a_.plan.column_step.x;
  }

  // -1 asks `read` for nothing in particular.
  template <typename S>
  __device__ __forceinline__ int offset(bool wanted, int column, int vector) const {
    return wanted ? int(stage_offset<S>(a_.plan.columns, column, vector)) : -1;
  }

  __device__ __forceinline__ uint4 read_own(int offset) const { return load_shared(buffer_ + max(offset, 0)); }

  // Adds up the ranks of a cluster.
  template <typename S>
  __device__ __forceinline__ void read(const int (&offsets)[kStoreBatch], uint4 (&values)[kStoreBatch]) const {
    if (sizeof(S) == 4 && a_.plan.ranks > 1) return add_ranks(offsets, values);
#pragma unroll
    for (int i = 0; i < kStoreBatch; ++i) values[i] = read_own(offsets[i]);
  }

 private:
  // Always in rank order, so the result repeats bit for bit.
  __device__ __forceinline__ void add_ranks(const int (&offsets)[kStoreBatch], uint4 (&sums)[kStoreBatch]) const {
    constexpr int kTogether = 4;
#pragma unroll
    for (int i = 0; i < kStoreBatch; ++i) sums[i] = {};
#pragma unroll 1
    for (int first = 0; first < a_.plan.ranks; first += kTogether) {
      uint4 parts[kTogether * kStoreBatch] = {};
#pragma unroll
      for (int j = 0; j < kTogether * kStoreBatch; ++j) {
        const int rank = first + j / kStoreBatch, i = j % kStoreBatch;
        if (rank < a_.plan.ranks && offsets[i] >= 0) parts[j] = load_from_rank(buffer_ + offsets[i], rank);
      }
#pragma unroll
      for (int j = 0; j < kTogether * kStoreBatch; ++j) {
        uint4& sum = sums[j % kStoreBatch];
        sum = {add(sum.x, parts[j].x), add(sum.y, parts[j].y), add(sum.z, parts[j].z), add(sum.w, parts[j].w)};
      }
    }
  }

  static __device__ __forceinline__ uint32_t add(uint32_t a, uint32_t b) {
    return __float_as_uint(__uint_as_float(a) + __uint_as_float(b));
  }

  const TiledArguments& a_;
  uint32_t buffer_;
  Voxel origin_;
};

}  // namespace vk::sm90
