// The first step from accumulators to the output: a stage in shared memory, with one row of 64 channels for each
// accumulator column. It holds the operands' own type, or floats where more arithmetic follows.
#pragma once

#include "sm90/scheduler.cuh"

namespace vk::sm90 {

// A row has 128 bytes, so the last 32 channels of floats follow all the first. Vectors are permuted within a row, so
// that columns 1 apart and columns 8 apart both fall in distinct banks. TMA's swizzle does only the former.
template <typename S>
__device__ __forceinline__ uint32_t stage_offset(int columns, int column, int vector, bool for_tma = false) {
  const int row = column + (sizeof(S) == 4 ? vector / 8 * columns : 0);
  return row * kRowBytes + ((vector ^ column ^ (for_tma ? 0 : column >> 3)) & 7) * kVectorBytes;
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

constexpr int kOctetsTogether = 4;

// The epilogue may have more accumulators than wgmma filled. It leaves off after the last group of octets that has
// sums.
template <int kCount, typename Action>
__device__ __forceinline__ void each_octet(int columns, const Action& action) {
  VK_EACH(octet, kCount / 4) {
    if (octet % kOctetsTogether == 0 && octet * 8 >= columns) break;
    action(octet);
  }
}

// The row that a lane names for stmatrix or ldmatrix, in the first octet of a 16-bit stage.
template <typename S>
__device__ __forceinline__ uint32_t matrix_row_offset(int columns) {
  const uint32_t lane = group_lane();
  return stage_offset<S>(columns, lane % 8, first_channel_of_thread() / 16 * 2 + lane / 8 % 2);
}

// Where a thread's four values of each octet lie in a stage.
template <typename S>
class Fragments {
 public:
  __device__ __forceinline__ Fragments(int columns, bool for_tma, uint32_t buffer)
      : twists_(for_tma ? 0 : 7 * kVectorBytes), buffer_(buffer) {
    const int channel = first_channel_of_thread();
    first_ = sizeof(S) == 2 ? matrix_row_offset<S>(columns)
                            : stage_offset<S>(columns, group_lane() % 4 * 2, channel / kPerVector<S>) +
                                  channel % kPerVector<S> * sizeof(S);
  }

  __device__ __forceinline__ void write(int octet, const float* v, bool wanted) const {
    if constexpr (sizeof(S) == 2) {
      store_transposed(address(octet, 0), pack_pair<S>(v[0], v[1]), pack_pair<S>(v[2], v[3]), wanted);
    } else {
      VK_EACH(i, 4) store_shared(address(octet, i), __float_as_uint(v[i]), wanted);
    }
  }

  __device__ __forceinline__ float4 read(int octet) const {
    if constexpr (sizeof(S) == 2) {
      const uint2 words = load_transposed(address(octet, 0));
      const float2 upper = unpack_pair<S>(words.x), lower = unpack_pair<S>(words.y);
      return {upper.x, upper.y, lower.x, lower.y};
    } else {
      const auto value = [&](int i) { return __uint_as_float(load_shared_word(address(octet, i))); };
      return {value(0), value(1), value(2), value(3)};
    }
  }

 private:
  // The next column flips bit 0 of the vector, and channel + 8 flips bit 1. A 16-bit stage moves all four at once.
  __device__ __forceinline__ uint32_t address(uint32_t octet, int value) const {
    const uint32_t offset = first_ ^ (octet % 8 * kVectorBytes & twists_);
    return buffer_ + (offset ^ value * kVectorBytes) + (octet * 8 + value % 2) * kRowBytes;
  }

  uint32_t first_, twists_, buffer_;
};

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
  __device__ __forceinline__ void apply(const TiledArguments& a, int group_channel, float (&d)[kCount],
                                        int columns) const {
    typename Epilogue<T>::Channel own[2];
    fetch(a.output, group_channel, own);
    List::with(a.output.early, [&](auto function) {
      each_octet<kCount>(columns, [&](int octet) {
        VK_EACH(i, 4) {
          const auto [scale, bias, slope] = own[i / 2];
          d[octet * 4 + i] = value_for<T>(function, fmaf(d[octet * 4 + i], scale, bias), slope);
        }
      });
    });
  }

  // The whole epilogue in one sweep over a stage in which TMA has left the residual. Each warp overwrites only what it
  // has read, a few octets at a time so that the reads overlap. The activation is a floor.
  template <int kCount>
  __device__ __forceinline__ void stage_over_residual(const Destination& out, int group_channel,
                                                      const float (&d)[kCount], int columns, uint32_t buffer) const {
    typename Epilogue<T>::Channel own[2];
    fetch(out, group_channel, own);
    const Floor<T> floor(out.early);
    const auto value = [&](int at, float residual) {
      return fmaf(out.epilogue.beta, residual, fmaf(d[at], own[at / 2 % 2].scale, own[at / 2 % 2].bias));
    };
    if constexpr (sizeof(T) == 2) {
      const uint32_t first = buffer + matrix_row_offset<T>(columns);
      const auto finish = [&](int at, uint32_t residuals) {
        const float2 pair = unpack_pair<T>(residuals);
        return floor(pack_pair<T>(value(at, pair.x), value(at + 1, pair.y)));
      };
      const auto read = [&](int octet) { return load_transposed(first + octet * 8 * kRowBytes); };
      sweep<kCount>(columns, read, [&](int octet, uint2 words) {
        store_transposed(first + octet * 8 * kRowBytes, finish(octet * 4, words.x), finish(octet * 4 + 2, words.y),
                         true);
      });
    } else {
      const Fragments<T> fragments(columns, true, buffer);
      const auto finish = [&](int at, float residual) {
        return __uint_as_float(floor(__float_as_uint(value(at, residual))));
      };
      const auto read = [&](int octet) { return fragments.read(octet); };
      sweep<kCount>(columns, read, [&](int octet, float4 r) {
        const float results[] = {finish(octet * 4, r.x), finish(octet * 4 + 1, r.y), finish(octet * 4 + 2, r.z),
                                 finish(octet * 4 + 3, r.w)};
        fragments.write(octet, results, true);
      });
    }
  }

 private:
  // The accumulators are all filled, or else whole groups of octets are.
  template <int kCount, typename Read, typename Write>
  static __device__ __forceinline__ void sweep(int columns, const Read& read, const Write& write) {
    decltype(read(0)) residuals[kOctetsTogether];
    each_octet<kCount>(columns, [&](int octet) {
      VK_EACH(i, kOctetsTogether) {
        if (octet % kOctetsTogether == 0 && octet + i < kCount / 4) residuals[i] = read(octet + i);
      }
      write(octet, residuals[octet % kOctetsTogether]);
    });
  }

  __device__ __forceinline__ void fetch(const Destination& out, int group_channel,
                                        typename Epilogue<T>::Channel (&own)[2]) const {
    VK_EACH(i, 2) own[i] = out.epilogue.as<T>().channel(channel(out, group_channel, i), bias_[i]);
  }

  static __device__ __forceinline__ int channel(const Destination& out, int group_channel, int which) {
    return min(group_channel + first_channel_of_thread() + 8 * which, out.channels - 1);
  }

  uint32_t bias_[2];
};

template <typename S, int kCount>
__device__ __forceinline__ void stage(const float (&d)[kCount], int columns, bool for_tma, uint32_t buffer) {
  const Fragments<S> fragments(columns, for_tma, buffer);
  each_octet<kCount>(columns, [&](int octet) { fragments.write(octet, d + octet * 4, octet * 8 < columns); });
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
        places[i] = {a_.unfolding.output_pixel(origin_.n + origin_.x + index, remainders), index,
                     index < out.part.count};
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
    return wanted ? int(stage_offset<S>(a_.plan.columns, column, vector, sizeof(S) == 2 && a_.plan.stages_residual))
                  : -1;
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
