// Empties a stage of S into an output of T: it walks the real output pixels, pools or applies the late activation, and
// stores in the output's layout. store_general.cuh has the epilogues that need more.
#pragma once

#include "sm90/stage.cuh"

namespace vk::sm90 {

template <typename S, typename T, typename List>
class PlainStore {
 public:
  __device__ __forceinline__ PlainStore(const TileScheduler& s, const Job& part, uint32_t buffer)
      : staged_(s, part, buffer),
        out_(s.a.output),
        rank_(s.rank),
        ranks_(s.a.plan.ranks),
        channels_(out_.channels - part.channel),
        data_(static_cast<T*>(out_.output.data) + part.channel * out_.output.stride_c) {}

  // A thread reads a batch of pieces at once, and the corners of their pooling windows in turn. In a cluster each
  // turn would wait for other blocks' memory, so there a batch is the four corners of one piece.
  __device__ __forceinline__ void run() const {
    if (sizeof(S) == 4 && ranks_ > 1 && out_.pool) return out_.output.vectors ? run_vectors<1>() : run_planes<1>();
    out_.output.vectors ? run_vectors<kBatch>() : run_planes<kBatch>();
  }

 private:
  static constexpr int kVectors = kGroupChannels / kPerVector<S>, kBatch = kStoreBatch;

  static constexpr int kSharersShift = 2;  // four threads of a cluster share a pixel, and read 64 bytes together

  struct Piece {
    T* to;
    int column, vector;
    int channels;  // how many are left in the output from here on; none for a pixel outside it
  };

  // Neighbouring threads take neighbouring channels.
  template <int kPieces>
  __device__ __forceinline__ void run_vectors() const {
    constexpr int kPixels = kWarpgroup / kVectors;
    const int thread = group_thread(), step = kPixels * ranks_;
#pragma unroll 1
    for (int first = rank_ * kPixels + thread / kVectors; first < out_.part.count; first += kPieces * step) {
      Place places[kPieces];
      Piece pieces[kPieces];
      uint4 values[kPieces];
      staged_.locate(first, step, places);
#pragma unroll
      for (int i = 0; i < kPieces; ++i) pieces[i] = piece_of(places[i], thread % kVectors, 1);
      collect(pieces, values);
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
        if (pieces[i].channels > 0) store_vector(pieces[i].to, values[i]);
      }
    }
  }

  // Neighbouring threads take neighbouring pixels. Another block's memory is slow in pieces of one vector, so in a
  // cluster a few threads share each pixel.
  template <int kPieces>
  __device__ __forceinline__ void run_planes() const {
    const int shift = sizeof(S) == 4 && ranks_ > 1 ? kSharersShift : 0, pixels = kWarp >> shift;
    constexpr int kBatches = kVectors / kPieces;  // of a pixel
    const int tasks = ceil_div(out_.part.count << shift, kWarp) * (kBatches >> shift), warp = group_thread() / kWarp;
#pragma unroll 1
    for (int task = warp * ranks_ + rank_; task < tasks; task += kGroupWarps * ranks_) {
      Place place[1];
      Piece pieces[kPieces];
      uint4 values[kPieces];
      const int batch = task << shift;
      staged_.locate(batch / kBatches * pixels + (group_lane() >> shift), 0, place);
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
        const int vector = batch % kBatches * kPieces + (i << shift) + (group_lane() & ((1 << shift) - 1));
        pieces[i] = piece_of(place[0], vector, out_.output.stride_c);
      }
      collect(pieces, values);
#pragma unroll
      for (int i = 0; i < kPieces; ++i) store_elements(pieces[i], values[i]);
    }
  }

  __device__ __forceinline__ Piece piece_of(const Place& place, int vector, int64_t channel_stride) const {
    const int channel = vector * kPerVector<S>;
    const bool wanted = place.in_part && within(place.at, out_.size);
    return {data_ + out_.output.offset(place.at) + channel * channel_stride, place.column, vector,
            wanted ? channels_ - channel : 0};
  }

  __device__ __forceinline__ void collect(const Piece (&pieces)[kBatch], uint4 (&values)[kBatch]) const {
    read(pieces, 0, values);
#pragma unroll 1
    for (int corner = 1; corner < (out_.pool ? 4 : 1); ++corner) {
      uint4 others[kBatch];
      read(pieces, staged_.corner_shift(corner), others);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) values[i] = vector_max<S>(values[i], others[i]);
    }
    if constexpr (sizeof(S) == 4 && !std::is_same_v<List, Floors>) {
      if (needs_floats<List>(out_)) return activate(pieces, values);
    }
    VK_EACH(i, kBatch) values[i] = Floor<S>(out_.late)(values[i]);
  }

  __device__ __forceinline__ void activate(const Piece (&pieces)[kBatch], uint4 (&values)[kBatch]) const {
    float rows[kBatch][kPerVector<float>];
    VK_EACH(i, kBatch) unpack_vector<float>(values[i], rows[i]);
    activate_late<T, List>(out_, rows, [&](int i) { return out_.channels - pieces[i].channels; });
    VK_EACH(i, kBatch) values[i] = pack_vector<float>(rows[i]);
  }

  __device__ __forceinline__ void collect(const Piece (&piece)[1], uint4 (&value)[1]) const {
    int offsets[kBatch];
    uint4 corners[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      offsets[i] = staged_.offset<S>(piece[0].channels > 0, piece[0].column + staged_.corner_shift(i), piece[0].vector);
    }
    staged_.read<S>(offsets, corners);
    value[0] = vector_max<S>(vector_max<S>(corners[0], corners[1]), vector_max<S>(corners[2], corners[3]));
    value[0] = Floor<S>(out_.late)(value[0]);
  }

  __device__ __forceinline__ void read(const Piece (&pieces)[kBatch], int shift, uint4 (&values)[kBatch]) const {
    int offsets[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      offsets[i] = staged_.offset<S>(pieces[i].channels > 0, pieces[i].column + shift, pieces[i].vector);
    }
    staged_.read<S>(offsets, values);
  }

  static __device__ __forceinline__ void store_vector(T* to, uint4 v) {
    if constexpr (sizeof(S) == sizeof(T)) {
      *reinterpret_cast<uint4*>(to) = v;
    } else if constexpr (sizeof(T) == 1) {
      float values[kQuad];
      unpack_vector<float>(v, values);
      *reinterpret_cast<Vector<T, kQuad>*>(to) = vector_of<T>(values);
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
    for (int c = 0; c < kPerVector<S>; ++c, to += out_.output.stride_c) {
      if (c < piece.channels) *to = static_cast<T>(elements[c]);
    }
  }

  const Staged staged_;
  const Destination& out_;
  int rank_, ranks_, channels_;
  T* data_;
};

}  // namespace vk::sm90
