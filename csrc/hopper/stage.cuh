// The first step from accumulators to the output: a stage in shared memory, with one row of 64 channels for each
// accumulator column. It holds the operands' own type, or floats where more arithmetic follows.
#pragma once

#include "hopper/schedule.cuh"

namespace vk::hopper {

template <typename S>
constexpr int kStageRowBytes = kGroupChannels * sizeof(S);

// Vectors are permuted within a row, so that columns 1 apart and columns 8 apart both fall in distinct banks.
template <typename S>
__device__ __forceinline__ uint32_t stage_offset(int column, int vector) {
  return column * kStageRowBytes<S> + (vector ^ (column ^ column >> 3) & 7) * kVectorBytes;
}

// A thread's accumulators cover two channels, 8 apart, and two adjacent columns of every 8.
__device__ __forceinline__ int first_channel_of_thread() {
  return threadIdx.x % kWarpgroup / kWarp * 16 + lane_index() / 4;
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

// What a thread does to its two channels while they are still in its registers.
template <typename T>
class ChannelTerms {
 public:
  __device__ __forceinline__ ChannelTerms(const Schedule& s, int group_channel) {
    const Destination& out = s.a.output;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int channel = group_channel + first_channel_of_thread() + 8 * i;
      if (s.rank == 0) bias_[i].load(out, out.bias, channel);
      scale_[i].load(out, out.scale, channel);
      slope_[i].load(out, out.slopes, channel);
    }
  }

  // Returns what remains to be done to each channel. A slope is applied here unless the general drain does it.
  template <int kCount>
  __device__ __forceinline__ void prepare(const TiledArguments& a, float (&d)[kCount], Affine (&rest)[2]) const {
    const Destination& out = a.output;
#pragma unroll
    for (int i = 0; i < 2; ++i)
      rest[i] = {out.alpha * (out.scale.data ? scale_[i].value(out) : 1), bias_[i].value(out)};
    if (!out.sloped() || a.plan.general_drain) return;
    const float slopes[] = {out.slope + slope_[0].value(out), out.slope + slope_[1].value(out)};
#pragma unroll
    for (int i = 0; i < kCount; ++i) d[i] = leak(rest[i / 2 % 2](d[i]), slopes[i / 2 % 2]);
    rest[0] = rest[1] = {1, -0.f};
  }

 private:
  ChannelValue<T> bias_[2], scale_[2], slope_[2];
};

template <typename S, int kCount>
__device__ __forceinline__ void stage(const float (&d)[kCount], const Affine (&terms)[2], uint32_t buffer) {
  const Affine low = terms[0], high = terms[1];
  int lane = lane_index();
  asm volatile("" : "+r"(lane));  // or every offset below is hoisted out of the job loop into registers
  const int channel = first_channel_of_thread();
#pragma unroll
  for (int octet = 0; octet < kCount / 4; ++octet) {
    const float* v = d + octet * 4;
    if constexpr (sizeof(S) == 2) {
      const uint32_t offset = stage_offset<S>(lane % 8, channel / 16 * 2 + lane / 8 % 2) ^ octet % 8 * kVectorBytes;
      store_transposed(buffer + offset + octet * 8 * kStageRowBytes<S>, pack_pair<S>(low(v[0]), low(v[1])),
                       pack_pair<S>(high(v[2]), high(v[3])));
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t offset =
            stage_offset<S>(lane % 4 * 2, channel / kPerVector<S>) + channel % kPerVector<S> * sizeof(S);
        const int flip = i ^ octet % 8;  // the next column flips bit 0 of the vector, and channel + 8 flips bit 1
        store_shared(buffer + (offset ^ flip * kVectorBytes) + (octet * 8 + i % 2) * kStageRowBytes<S>,
                     (i < 2 ? low : high)(v[i]));
      }
    }
  }
}

// A thread drains four vectors at a time, to overlap their latency.
constexpr int kDrainBatch = 4;

// An output pixel, or a pooling window, and its first column in the stage.
struct Place {
  Voxel at;
  int column;
  bool in_part;
};

// One warpgroup's stage, as the drains read it.
class Staged {
 public:
  __device__ __forceinline__ Staged(const Schedule& s, const Job& part, uint32_t buffer)
      : a_(s.a),
        buffer_(buffer),
        origin_{part.origin.n, part.origin.y >> s.a.output.pool, part.origin.x >> s.a.output.pool} {}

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
        const Pixels at = out.part.pixel(index), to = origin_ + at;
        const int column = dot({at.n, at.y << out.pool, at.x << out.pool}, a_.plan.column_step);
        places[i] = {{to.n, 0, to.y, to.x}, column, index < out.part.count};
      }
    }
  }

  __device__ __forceinline__ int corner_shift(int corner) const {
    return corner / 2 * a_.plan.column_step.y + corner % 2 * a_.plan.column_step.x;
  }

  // Adds up the ranks of a cluster. `offsets` are stage_offset()s, and -1 asks for nothing in particular.
  template <typename S>
  __device__ __forceinline__ void read(const int (&offsets)[kDrainBatch], uint4 (&values)[kDrainBatch]) const {
    if (sizeof(S) == 4 && a_.plan.ranks > 1) return add_ranks(offsets, values);
#pragma unroll
    for (int i = 0; i < kDrainBatch; ++i) values[i] = load_shared(buffer_ + max(offsets[i], 0));
  }

 private:
  // Always in rank order, so the result repeats bit for bit.
  __device__ __forceinline__ void add_ranks(const int (&offsets)[kDrainBatch], uint4 (&sums)[kDrainBatch]) const {
    constexpr int kTogether = 4;
#pragma unroll
    for (int i = 0; i < kDrainBatch; ++i) sums[i] = {};
#pragma unroll 1
    for (int first = 0; first < a_.plan.ranks; first += kTogether) {
      uint4 parts[kTogether * kDrainBatch] = {};
#pragma unroll
      for (int j = 0; j < kTogether * kDrainBatch; ++j) {
        const int rank = first + j / kDrainBatch, i = j % kDrainBatch;
        if (rank < a_.plan.ranks && offsets[i] >= 0) parts[j] = load_from_rank(buffer_ + offsets[i], rank);
      }
#pragma unroll
      for (int j = 0; j < kTogether * kDrainBatch; ++j) {
        uint4& sum = sums[j % kDrainBatch];
        sum = {add(sum.x, parts[j].x), add(sum.y, parts[j].y), add(sum.z, parts[j].z), add(sum.w, parts[j].w)};
      }
    }
  }

  static __device__ __forceinline__ uint32_t add(uint32_t a, uint32_t b) {
    return __float_as_uint(__uint_as_float(a) + __uint_as_float(b));
  }

  const TiledArguments& a_;
  uint32_t buffer_;
  Pixels origin_;
};

}  // namespace vk::hopper
