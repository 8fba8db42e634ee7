// From accumulators to the output, in two steps through a stage in shared memory.
//
// `stage` adds the bias and writes one row of 64 channels per accumulator column. `Drain` then walks the
// real output pixels: it adds up the ranks of a cluster, pools, applies ReLU, and stores in the output's layout.
// A stage holds the output's own type, or floats when ranks are still to be added.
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

template <typename T>
struct Bias {
  T low = {}, high = {};

  __device__ __forceinline__ void load(const Destination& out, int group_channel) {
    const T* values = static_cast<const T*>(out.bias);
    const int channel = group_channel + first_channel_of_thread();
    if (values != nullptr && channel < out.channels) low = values[channel * out.bias_stride];
    if (values != nullptr && channel + 8 < out.channels) high = values[(channel + 8) * out.bias_stride];
  }
};

template <typename S, typename T, int kCount>
__device__ __forceinline__ void stage(const float (&d)[kCount], Bias<T> bias, uint32_t buffer) {
  const float low = bias.low, high = bias.high;
  int lane = lane_index();
  asm volatile("" : "+r"(lane));  // or every offset below is hoisted out of the job loop into registers
  const int channel = first_channel_of_thread();
#pragma unroll
  for (int octet = 0; octet < kCount / 4; ++octet) {
    const float* v = d + octet * 4;
    if constexpr (sizeof(S) == 2) {
      const uint32_t offset = stage_offset<S>(lane % 8, channel / 16 * 2 + lane / 8 % 2) ^ octet % 8 * kVectorBytes;
      store_transposed(buffer + offset + octet * 8 * kStageRowBytes<S>, pack_pair<S>(v[0] + low, v[1] + low),
                       pack_pair<S>(v[2] + high, v[3] + high));
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t offset =
            stage_offset<S>(lane % 4 * 2, channel / kPerVector<S>) + channel % kPerVector<S> * sizeof(S);
        const int flip = i ^ octet % 8;  // the next column flips bit 0 of the vector, and channel + 8 flips bit 1
        store_shared(buffer + (offset ^ flip * kVectorBytes) + (octet * 8 + i % 2) * kStageRowBytes<S>,
                     v[i] + (i < 2 ? low : high));
      }
    }
  }
}

// Empties a stage of S into an output of T. Each thread moves four vectors at a time, to overlap their latency.
template <typename S, typename T>
class Drain {
 public:
  __device__ __forceinline__ Drain(const Schedule& s, const Job& part, uint32_t buffer)
      : plan_(s.a.plan), out_(s.a.output), rank_(s.rank), buffer_(buffer), channels_(out_.channels - part.channel) {
    const Pixels origin{part.origin.n, part.origin.y >> out_.pool, part.origin.x >> out_.pool};
    room_ = {out_.size.n - origin.n, out_.size.y - origin.y, out_.size.x - origin.x};
    data_ = static_cast<T*>(out_.data) + offset_of(origin) + part.channel * out_.stride_c;
  }

  __device__ __forceinline__ void run() const { out_.vectors ? run_vectors() : run_planes(); }

 private:
  static constexpr int kVectors = kGroupChannels / kPerVector<S>, kBatch = 4;

  struct Piece {
    T* to;
    int column, vector;
    int channels;  // how many are left in the output from here on; none for a pixel outside it
  };

  // Neighbouring threads take neighbouring channels.
  __device__ __forceinline__ void run_vectors() const {
    constexpr int kPixels = kWarpgroup / kVectors;
    const int thread = threadIdx.x % kWarpgroup, step = kPixels * plan_.ranks;
#pragma unroll 1
    for (int first = rank_ * kPixels + thread / kVectors; first < out_.part.count; first += kBatch * step) {
      Piece pieces[kBatch];
      uint4 values[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) pieces[i] = locate(first + i * step, thread % kVectors, 1);
      finish(pieces, values);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (pieces[i].channels > 0) store_vector(pieces[i].to, values[i]);
      }
    }
  }

  // Neighbouring threads take neighbouring pixels.
  __device__ __forceinline__ void run_planes() const {
    constexpr int kBatches = kVectors / kBatch;
    const int tasks = ceil_div(out_.part.count, kWarp) * kBatches, warp = threadIdx.x % kWarpgroup / kWarp;
#pragma unroll 1
    for (int task = warp * plan_.ranks + rank_; task < tasks; task += kGroupWarps * plan_.ranks) {
      Piece pieces[kBatch];
      uint4 values[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        pieces[i] = locate(task / kBatches * kWarp + lane_index(), task % kBatches * kBatch + i, out_.stride_c);
      }
      finish(pieces, values);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) store_elements(pieces[i], values[i]);
    }
  }

  __device__ __forceinline__ int64_t offset_of(Pixels at) const {
    return at.n * out_.stride_n + at.y * out_.stride_y + at.x * out_.stride_x;
  }

  __device__ __forceinline__ Piece locate(int index, int vector, int64_t channel_stride) const {
    const Pixels at = out_.part.pixel(index);
    const bool wanted = index < out_.part.count && at.n < room_.n && at.y < room_.y && at.x < room_.x;
    const int column = dot({at.n, at.y << out_.pool, at.x << out_.pool}, plan_.column_step);
    const int channel = vector * kPerVector<S>;
    return {data_ + offset_of(at) + channel * channel_stride, wanted ? column : 0, vector,
            wanted ? channels_ - channel : 0};
  }

  __device__ __forceinline__ void finish(const Piece (&pieces)[kBatch], uint4 (&values)[kBatch]) const {
    read(pieces, 0, values);
#pragma unroll 1
    for (int corner = 1; corner < (out_.pool ? 4 : 1); ++corner) {
      uint4 others[kBatch];
      read(pieces, corner / 2 * plan_.column_step.y + corner % 2 * plan_.column_step.x, others);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) values[i] = vector_max<S>(values[i], others[i]);
    }
    if (!out_.relu) return;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) values[i] = vector_max<S>(values[i], uint4{});
  }

  __device__ __forceinline__ void read(const Piece (&pieces)[kBatch], int shift, uint4 (&values)[kBatch]) const {
    uint32_t addresses[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      addresses[i] = buffer_ + stage_offset<S>(pieces[i].column + shift, pieces[i].vector);
    if (sizeof(S) == 4 && plan_.ranks > 1) return add_ranks(pieces, addresses, values);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) values[i] = load_shared(addresses[i]);
  }

  // Always in rank order, so the result repeats bit for bit.
  __device__ __forceinline__ void add_ranks(const Piece (&pieces)[kBatch], const uint32_t (&addresses)[kBatch],
                                            uint4 (&sums)[kBatch]) const {
    constexpr int kTogether = 4;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) sums[i] = {};
#pragma unroll 1
    for (int first = 0; first < plan_.ranks; first += kTogether) {
      uint4 parts[kTogether * kBatch] = {};
#pragma unroll
      for (int j = 0; j < kTogether * kBatch; ++j) {
        const int rank = first + j / kBatch, i = j % kBatch;
        if (rank < plan_.ranks && pieces[i].channels > 0) parts[j] = load_from_rank(addresses[i], rank);
      }
#pragma unroll
      for (int j = 0; j < kTogether * kBatch; ++j) {
        uint4& sum = sums[j % kBatch];
        sum = {add(sum.x, parts[j].x), add(sum.y, parts[j].y), add(sum.z, parts[j].z), add(sum.w, parts[j].w)};
      }
    }
  }

  static __device__ __forceinline__ uint32_t add(uint32_t a, uint32_t b) {
    return __float_as_uint(__uint_as_float(a) + __uint_as_float(b));
  }

  static __device__ __forceinline__ void store_vector(T* to, uint4 v) {
    if constexpr (sizeof(S) == sizeof(T)) {
      *reinterpret_cast<uint4*>(to) = v;
    } else {
      *reinterpret_cast<uint2*>(to) = {pack_pair<T>(__uint_as_float(v.x), __uint_as_float(v.y)),
                                       pack_pair<T>(__uint_as_float(v.z), __uint_as_float(v.w))};
    }
  }

  __device__ __forceinline__ void store_elements(const Piece& piece, uint4 v) const {
    S elements[kPerVector<S>];
    memcpy(elements, &v, sizeof v);
    T* to = piece.to;
#pragma unroll
    for (int c = 0; c < kPerVector<S>; ++c, to += out_.stride_c) {
      if (c < piece.channels) *to = static_cast<T>(elements[c]);
    }
  }

  const TiledPlan& plan_;
  const Destination& out_;
  int rank_;
  uint32_t buffer_;
  int channels_;
  Pixels room_;  // output pixels from the part's origin to the tensor's end
  T* data_;
};

}  // namespace vk::hopper
