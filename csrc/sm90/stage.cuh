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

// A channel's number, left as bits so that nothing waits for the load until it is used.
template <typename T>
struct ChannelValue {
  uint32_t bits = 0;

  __device__ __forceinline__ void load(const Destination& out, const ChannelValues& values, int channel) {
    if (values.data == nullptr || channel >= out.channels) return;
    if (sizeof(T) == 4 || out.float_channels) {
      bits = static_cast<const uint32_t*>(values.data)[channel * values.stride];
    } else {
      bits = static_cast<const uint16_t*>(values.data)[channel * values.stride];
    }
  }

  __device__ __forceinline__ float value(const Destination& out) const {
    if (sizeof(T) == 4 || out.float_channels) return __uint_as_float(bits);
    return unpack_pair<T>(bits).x;
  }
};

struct Affine {
  float scale, bias;
  __device__ __forceinline__ float operator()(float sum) const { return fmaf(sum, scale, bias); }
};

// What is done to a thread's two channels as they are staged.
struct Terms {
  Affine channel[2];
  bool relu;

  // The least value, in each element of a word.
  template <typename S>
  __device__ __forceinline__ uint32_t floor() const {
    return relu ? 0 : sizeof(S) == 4 ? 0xff800000 : std::is_same_v<S, __half> ? 0xfc00fc00 : 0xff80ff80;
  }
};

// What a thread does to its two channels while they are still in its registers. The main loop leaves room only for
// the bias to be fetched ahead.
template <typename T>
class ChannelTerms {
 public:
  __device__ __forceinline__ ChannelTerms(const TileScheduler& s, int group_channel) {
    const Destination& out = s.a.output;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (s.rank == 0) bias_[i].load(out, out.bias, group_channel + first_channel_of_thread() + 8 * i);
    }
  }

  // Returns what remains to be done to each channel. A slope is applied here unless the general store does it.
  template <int kCount>
  __device__ __forceinline__ Terms prepare(const TiledArguments& a, int group_channel, float (&d)[kCount]) const {
    const Destination& out = a.output;
    Terms terms{{{out.alpha, bias_[0].value(out)}, {out.alpha, bias_[1].value(out)}},
                a.plan.copies() && out.activation == Activation::kRelu};
    if (out.scale.data != nullptr) {
      const float2 scales = pair(out, out.scale, group_channel);
      terms.channel[0].scale *= scales.x, terms.channel[1].scale *= scales.y;
    }
    if (!out.sloped() || a.plan.store == Store::kGeneral) return terms;
    const float2 slopes = pair(out, out.slopes, group_channel);
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      d[i] = leak(terms.channel[i / 2 % 2](d[i]), out.slope + (i & 2 ? slopes.y : slopes.x));
    return {{{1, -0.f}, {1, -0.f}}};
  }

 private:
  static __device__ __forceinline__ float2 pair(const Destination& out, const ChannelValues& values,
                                                int group_channel) {
    const int channel = group_channel + first_channel_of_thread();
    ChannelValue<T> low, high;
    low.load(out, values, channel), high.load(out, values, channel + 8);
    return {low.value(out), high.value(out)};
  }

  ChannelValue<T> bias_[2];
};

template <typename S, int kCount>
__device__ __forceinline__ void stage(const float (&d)[kCount], const Terms& terms, bool for_tma, uint32_t buffer) {
  constexpr int kColumns = 2 * kCount;
  const Affine low = terms.channel[0], high = terms.channel[1];
  const uint32_t floor = terms.floor<S>(), twists = for_tma ? 0 : 7 * kVectorBytes;
  const uint32_t lane = group_lane();
  const int channel = first_channel_of_thread();
#pragma unroll
  for (int octet = 0; octet < kCount / 4; ++octet) {
    const float* v = d + octet * 4;
    const uint32_t twist = octet % 8 * kVectorBytes & twists;
    if constexpr (sizeof(S) == 2) {
      const uint32_t offset = stage_offset<S>(kColumns, lane % 8, channel / 16 * 2 + lane / 8 % 2) ^ twist;
      store_transposed(buffer + offset + octet * 8 * kRowBytes, word_max<S>(pack_pair<S>(low(v[0]), low(v[1])), floor),
                       word_max<S>(pack_pair<S>(high(v[2]), high(v[3])), floor));
    } else {
      const uint32_t offset =
          stage_offset<S>(kColumns, lane % 4 * 2, channel / kPerVector<S>) + channel % kPerVector<S> * sizeof(S) ^
          twist;
#pragma unroll
      for (int i = 0; i < 4; ++i) {  // the next column flips bit 0 of the vector, and channel + 8 flips bit 1
        store_shared(buffer + (offset ^ i * kVectorBytes) + (octet * 8 + i % 2) * kRowBytes,
                     word_max<S>(__float_as_uint((i < 2 ? low : high)(v[i])), floor));
      }
    }
  }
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
