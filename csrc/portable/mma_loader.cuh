// Fills the mma.sync kernel's shared memory: a ring of weights, then a ring of input patches.
//
// A step of the main loop is one tap of one chunk of channels. It needs new weights, but all taps of a chunk
// read the same patch.
#pragma once

#include "portable/block.cuh"
#include "portable/mma_plan.cuh"

namespace vk::portable {

// A step, and the slots that hold its operands.
template <typename Shape>
struct Cursor {
  static constexpr int kWeightSlotBytes = Shape::kChannels * kPitch;
  int chunk = 0, tap_y = 0, tap_x = 0, weight_slot = 0, patch_slot = 0;

  __device__ __forceinline__ char* weights() const { return shared_memory() + weight_slot * kWeightSlotBytes; }

  __device__ __forceinline__ char* patch(const MmaArguments& a) const {
    return shared_memory() + Shape::kStages * kWeightSlotBytes + patch_slot * a.patch.count * kPitch;
  }

  __device__ __forceinline__ void advance(const MmaArguments& a) {
    count(weight_slot, Shape::kStages, true);
    const bool next_chunk = count(tap_y, a.problem.weight.size.y, count(tap_x, a.problem.weight.size.x, true));
    count(patch_slot, a.plan.patch_slots, next_chunk);
    chunk += next_chunk;
  }

 private:
  // Adds the carry to a digit, and returns the carry out.
  __device__ __forceinline__ static bool count(int& digit, int base, bool carry) {
    const bool wraps = digit + carry == base;
    digit = wraps ? 0 : digit + carry;
    return wraps;
  }
};

template <typename T, typename Shape>
class Loader {
 public:
  // The caller synchronises the block before it fetches a patch.
  __device__ __forceinline__ Loader(const MmaArguments& a, const Job& job)
      : a_(a), inputs_(a.problem.input.size.c), output_(job.channel + threadIdx.x / kChunkVectors) {
    const Problem& p = a.problem;
#pragma unroll 1
    for (int row = threadIdx.x; row < a.patch.count; row += Shape::kThreads) {
      const Pixels at = a.patch.pixel(row);
      const int64_t n = job.corner.n + at.n;
      const int64_t y = job.corner.y * p.stride.y - p.padding.y + at.y * a.plan.sample.y;
      const int64_t x = job.corner.x * p.stride.x - p.padding.x + at.x * a.plan.sample.x;
      const bool inside = n < p.input.size.n && y >= 0 && y < p.input.size.y && x >= 0 && x < p.input.size.x;
      table()[row] = inside ? p.input.offset(n, 0, y, x) : kOutside;
    }
  }

  // Does nothing unless the step is the first of a chunk.
  __device__ __forceinline__ void fetch_patch(const Cursor<Shape>& step) const {
    if (step.tap_y != 0 || step.tap_x != 0 || step.chunk >= a_.chunks) return;
    if (a_.plan.gather) return gather_patch(step);
    const int channel = own_channel(step);
    const T* from = static_cast<const T*>(a_.input) + channel;
    char* to = step.patch(a_) + own_vector() * kVectorBytes;
#pragma unroll 1
    for (int first = threadIdx.x / kChunkVectors; first < a_.patch.count; first += kBatch * kRowsAtOnce) {
      int64_t offsets[kBatch];  // read together, as the compiler moves no read of shared memory past a copy
#pragma unroll
      for (int i = 0; i < kBatch; ++i) offsets[i] = table()[lesser(first + i * kRowsAtOnce, a_.patch.count - 1)];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int row = first + i * kRowsAtOnce;
        const bool real = offsets[i] != kOutside && channel < inputs_;
        if (row < a_.patch.count) copy_async<uint4>(to + row * kPitch, from + offsets[i], real);
      }
    }
  }

  // Has no branch, so that the compiler can spread it among the products. Past the last step it writes zeros.
  __device__ __forceinline__ void fetch_weights(const Cursor<Shape>& step) const {
    const Layout& weight = a_.problem.weight;
    const int channel = own_channel(step), outputs = weight.size.n;
    const T* from = static_cast<const T*>(a_.weight) + weight.offset(output_, 0, step.tap_y, step.tap_x) + channel;
    char* to = step.weights() + threadIdx.x / kChunkVectors * kPitch + own_vector() * kVectorBytes;
#pragma unroll
    for (int row = 0; row < Shape::kChannels; row += kRowsAtOnce) {
      copy_async<uint4>(to + row * kPitch, from + row * weight.stride.n, output_ + row < outputs && channel < inputs_);
    }
  }

 private:
  static constexpr int64_t kOutside = -kPerVector<T>;  // aligned, as even a copy that reads nothing must be
  static constexpr int kRowsAtOnce = Shape::kThreads / kChunkVectors;
  static constexpr int kBatch = 4;
  static constexpr int kChunkChannels = kChunkBytes / sizeof(T);

  // Where each row of the patch starts in the input.
  __device__ __forceinline__ int64_t* table() const {
    return reinterpret_cast<int64_t*>(shared_memory() + a_.plan.table_offset);
  }

  __device__ __forceinline__ static int own_vector() { return threadIdx.x % kChunkVectors; }

  __device__ __forceinline__ static int own_channel(const Cursor<Shape>& step) {
    return step.chunk * kChunkChannels + own_vector() * kPerVector<T>;
  }

  // Any strides. Neighbouring threads take neighbouring pixels, which in NCHW are neighbours in memory.
  __device__ __forceinline__ void gather_patch(const Cursor<Shape>& step) const {
    const int64_t stride = a_.problem.input.stride.c;
    const int first = step.chunk * kChunkChannels;
    for (int row = threadIdx.x; row < a_.patch.count; row += Shape::kThreads) {
      const int64_t offset = table()[row];
      const T* from = static_cast<const T*>(a_.input) + offset + first * stride;
      const int channels = offset == kOutside ? 0 : inputs_ - first;
#pragma unroll 1
      for (int c = 0; c < kChunkChannels; c += kPerVector<T>) {
        gather_vector(step.patch(a_) + row * kPitch + c * sizeof(T), from + c * stride, stride, channels - c);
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
  int inputs_, output_;
};

}  // namespace vk::portable
