// Fills the mma.sync kernel's shared memory: a pipeline of weights, then a pipeline of input patches.
//
// A step of the main loop is one tap of one chunk of channels. It needs new weights, but all taps of a chunk
// read the same patch.
#pragma once

#include "sm80/mma/shapes.cuh"
#include "sm80/ptx.cuh"

namespace vk::sm80 {

template <typename Shape>
constexpr int kWeightSlotBytes = Shape::kChannels * kPitch;

template <typename Shape>
constexpr int kWeightPipelineBytes = Shape::kStages * kWeightSlotBytes<Shape>;

// Adds `step`, and tells whether that reached `end`, where the value starts over. Every instruction of the main loop
// takes time from the tensor cores, so its positions are all advanced in this way, and none is computed afresh.
__device__ __forceinline__ bool cycle(int& value, int step, int end) {
  const bool wraps = value + step == end;
  value = wraps ? 0 : value + step;
  return wraps;
}

template <typename T, typename Shape>
class Loader {
 public:
  // The caller synchronises the block before it fetches a patch.
  __device__ __forceinline__ Loader(const MmaArguments& a, const Job& job)
      : a_(a),
        inputs_(a.problem.input.size.c),
        weight_channels_(inputs_ - own_vector() * kPerVector<T>),
        outputs_(a.problem.weight.size.n - job.channel - own_row()) {
    const Problem& p = a.problem;
#pragma unroll
    for (int i = 0; i < kWeightRows; ++i) {
      const int64_t output = job.channel + own_row() + i * kRowsAtOnce;
      const T* row = static_cast<const T*>(a.weight) + output * p.weight.stride.n;
      weights_[i] = reinterpret_cast<const char*>(row) + own_vector() * kVectorBytes;
    }
#pragma unroll 1
    for (int row = threadIdx.x; row < a.patch.count; row += Shape::kThreads) {
      const Pixels at = a.patch.pixel(row);
      const int64_t n = job.corner.n + at.n;
      const int64_t y = job.corner.y * p.stride.y - p.padding.y + at.y * a.plan.sample.y;
      const int64_t x = job.corner.x * p.stride.x - p.padding.x + at.x * a.plan.sample.x;
      const bool inside = n < p.input.size.n && y >= 0 && y < p.input.size.y && x >= 0 && x < p.input.size.x;
      table()[row] = inside ? p.input.offset(n, 0, y, x) * int64_t{sizeof(T)} : kOutside;
    }
  }

  // Fetches the next chunk's patch, if there is one.
  __device__ __forceinline__ void fetch_patch() {
    if (patch_channel_ >= inputs_) return;
    char* patch = shared_memory() + kWeightPipelineBytes<Shape> + patch_slot_;
    a_.plan.gather ? gather_patch(patch) : copy_patch(patch);
    cycle(patch_slot_, a_.patch_bytes, a_.patch_pipeline_bytes);
    patch_channel_ += kChunkChannels;
  }

  // Fetches the next step's weights, and past the last step zeros. It has no branch, so that the compiler can spread
  // it among the products.
  __device__ __forceinline__ void fetch_weights() {
    char* to = shared_memory() + weight_slot_ + own_row() * kPitch + own_vector() * kVectorBytes;
    const bool next_line = cycle(tap_x_, 1, a_.filter.x), next_chunk = cycle(tap_y_, next_line, a_.filter.y);
    const int64_t step = next_chunk ? a_.weight_steps.chunk : next_line ? a_.weight_steps.line : a_.weight_steps.tap;
#pragma unroll
    for (int i = 0; i < kWeightRows; ++i) {
      copy_async<uint4>(to + i * kRowsAtOnce * kPitch, weights_[i], weight_channels_ > 0 && i * kRowsAtOnce < outputs_);
      weights_[i] += step;
    }
    commit_copies();
    cycle(weight_slot_, kWeightSlotBytes<Shape>, kWeightPipelineBytes<Shape>);
    if (next_chunk) weight_channels_ -= kChunkChannels;
  }

 private:
  static constexpr int64_t kOutside = -kVectorBytes;  // aligned, as even a copy that reads nothing must be
  static constexpr int kRowsAtOnce = Shape::kThreads / kChunkVectors, kWeightRows = Shape::kChannels / kRowsAtOnce;
  static constexpr int kChunkChannels = kChunkBytes / sizeof(T);

  // Where each row of the patch starts in the input, in bytes.
  __device__ __forceinline__ int64_t* table() const {
    return reinterpret_cast<int64_t*>(shared_memory() + a_.plan.table_offset);
  }

  __device__ __forceinline__ static int own_row() { return threadIdx.x / kChunkVectors; }
  __device__ __forceinline__ static int own_vector() { return threadIdx.x % kChunkVectors; }

  __device__ __forceinline__ void copy_patch(char* patch) const {
    constexpr int kBatch = 4;  // the table has room for a batch to read past its end
    const int channel = patch_channel_ + own_vector() * kPerVector<T>;
    const char* from = static_cast<const char*>(a_.input) + channel * sizeof(T);
    char* to = patch + own_vector() * kVectorBytes;
#pragma unroll 1
    for (int first = own_row(); first < a_.patch.count; first += kBatch * kRowsAtOnce) {
      int64_t offsets[kBatch];  // read together, as the compiler moves no read of shared memory past a copy
#pragma unroll
      for (int i = 0; i < kBatch; ++i) offsets[i] = table()[first + i * kRowsAtOnce];
#pragma unroll
      for (int i = 0, row = first; i < kBatch; ++i, row += kRowsAtOnce) {
        if (row < a_.patch.count)
          copy_async<uint4>(to + row * kPitch, from + offsets[i], offsets[i] >= 0 && channel < inputs_);
      }
    }
  }

  // Any strides. Neighbouring threads take neighbouring pixels, which in NCHW are neighbours in memory.
  __device__ __forceinline__ void gather_patch(char* patch) const {
    const int64_t stride = a_.problem.input.stride.c;
    for (int row = threadIdx.x; row < a_.patch.count; row += Shape::kThreads) {
      const int64_t offset = table()[row];
      const T* from = reinterpret_cast<const T*>(static_cast<const char*>(a_.input) + offset) + patch_channel_ * stride;
      const int channels = offset == kOutside ? 0 : inputs_ - patch_channel_;
#pragma unroll 1
      for (int c = 0; c < kChunkChannels; c += kPerVector<T>) {
        gather_vector(patch + row * kPitch + c * sizeof(T), from + c * stride, stride, channels - c);
      }
    }
  }

  __device__ __forceinline__ static void gather_vector(char* to, const T* from, int64_t stride, int count) {
    if constexpr (sizeof(T) == sizeof(uint32_t)) {
#pragma unroll
      for (int c = 0; c < kPerVector<T>; ++c) copy_async<uint32_t>(to + c * sizeof(T), from + c * stride, c < count);
    } else {  // too narrow for an asynchronous copy
      Vector<T> vector;
#pragma unroll
      for (int c = 0; c < kPerVector<T>; ++c) vector.at[c] = c < count ? from[c * stride] : T{};
      *reinterpret_cast<Vector<T>*>(to) = vector;
    }
  }

  const MmaArguments& a_;
  int inputs_;
  int weight_channels_, outputs_;  // that are left, from this thread's vector and row on
  int patch_channel_ = 0, patch_slot_ = 0, weight_slot_ = 0, tap_y_ = 0, tap_x_ = 0;
  const char* weights_[kWeightRows];
};

}  // namespace vk::sm80
