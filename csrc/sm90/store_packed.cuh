// The epilogues of training and of residual networks, where all tensors are channels-last with evenly spaced pixels:
// a pool, a second output, a residual and the masks. store_general.cuh is several times slower.
//
// Each lane finds one pixel or window, and the warp then visits those in turn. Values stay packed in their words,
// and a comparison's result is a mask of the element's bits.
#pragma once

#include "sm90/stage.cuh"

namespace vk::sm90 {

// Between a vector and its bytes of a mask, which are given and returned in their low halves.
template <typename T>
struct MaskBits {
  using Stored = std::conditional_t<sizeof(T) == 2, uint16_t, uint8_t>;

  // Of the elements whose bits are all set.
  static __device__ __forceinline__ uint32_t collect(uint4 flags) {
    if constexpr (sizeof(T) == 4) return flags.x & 1 | flags.y & 2 | flags.z & 4 | flags.w & 8;
    const uint32_t halves = flags.x & 0x20001 | flags.y & 0x80004 | flags.z & 0x2000100 | flags.w & 0x8000400;
    return halves | halves >> 16;
  }

  // Sets all bits of the elements that have their bit. `prmt` can fill a byte with the sign of another.
  static __device__ __forceinline__ uint4 spread(uint32_t bits) {
    const auto signs = [](uint32_t a, uint32_t b, uint32_t selector) {
      asm("prmt.b32 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(selector));
      return a;
    };
    const uint32_t a = bits << 7, b = bits << 6, c = bits << 5, d = bits << 4;
    if constexpr (sizeof(T) == 4)
      return {signs(a, b, 0x8888), signs(a, b, 0xcccc), signs(c, d, 0x8888), signs(c, d, 0xcccc)};
    return {signs(a, b, 0xcc88), signs(c, d, 0xcc88), signs(a, b, 0xdd99), signs(c, d, 0xdd99)};
  }
};

__device__ __forceinline__ uint4 operator&(uint4 a, uint4 b) { return {a.x & b.x, a.y & b.y, a.z & b.z, a.w & b.w}; }

template <typename T, typename List>
class PackedStore {
 public:
  __device__ __forceinline__ PackedStore(const TileScheduler& s, const Job& part, uint32_t buffer)
      : staged_(s, part, buffer),
        out_(s.a.output),
        to_(out_.general),
        first_channel_(part.channel),
        vector_(group_lane() % kVectors),
        channel_(part.channel + vector_ * kWidth) {}

  __device__ __forceinline__ void run() const {
    if (out_.pool) return walk<Step::kPool>();
    to_.masking == Mask::kUnpool ? walk<Step::kUnpool>() : walk<Step::kPixels>();
  }

 private:
  enum class Step { kPixels, kPool, kUnpool };  // what a thread's four pixels are: any four, or one window
  using Bits = MaskBits<T>;
  static constexpr int kWidth = kPerVector<T>, kVectors = kGroupChannels / kWidth, kAcross = kWarp / kVectors;
  static constexpr int kCorners = kStoreBatch, kBundle = 16;  // places that a warp finds at a time
  static constexpr uint32_t kAll = 0x0f0f;

  struct Batch {
    int pixel[kCorners];  // counted through the unpooled tensors; negative for none
    int column[kCorners];
  };

  template <Step kStep>
  __device__ __forceinline__ void walk() const {
    constexpr int kSide = kStep == Step::kPixels ? 1 : 2, kBatches = kBundle / kAcross / (kSide == 1 ? kCorners : 1);
    const Voxel size = to_.computed;
    Place found[1];
#pragma unroll 1
    for (int first = group_thread() / kWarp * kBundle; first < out_.part.count; first += kGroupWarps * kBundle) {
      staged_.locate(first + group_lane() % kBundle, 0, found);
      const Voxel at = found[0].at;
      const int row = (at.n * size.z + at.z) * (size.y / kSide) + at.y, window = row * (size.x / kSide) + at.x;
      const bool real = found[0].in_part && within({at.n, at.z, at.y * kSide, at.x * kSide}, size);
      const int pixel = real ? (row * size.x + at.x) * kSide : -1;
      if (kStep == Step::kUnpool && real) prefetch_residual(pixel + group_lane() / kBundle * size.x);
#pragma unroll 1
      for (int i = 0, source = group_lane() / kVectors; i < kBatches; ++i, source += kBundle / kBatches) {
        const Batch batch = fetch<kStep>(pixel, found[0].column, source);
        store_batch<kStep>(batch, kStep == Step::kPool ? __shfl_sync(~0u, window, source) : 0);
      }
    }
  }

  // Of two adjacent pixels.
  __device__ __forceinline__ void prefetch_residual(int pixel) const {
    if (to_.residual.data == nullptr) return;
#pragma unroll
    for (int i = 0; i < int(sizeof(T)); ++i) {
      const int channel = first_channel_ + i / 2 * kGroupChannels / 2;
      const T* line = static_cast<T*>(to_.residual.data) + (uint32_t(pixel + i % 2) * to_.residual.pitch + channel);
      if (channel < out_.channels) prefetch_line(line);
    }
  }

  template <Step kStep>
  __device__ __forceinline__ Batch fetch(int pixel, int column, int source) const {
    Batch batch;
#pragma unroll
    for (int i = 0; i < kCorners; ++i) {
      if (kStep == Step::kPixels || i == 0) {
        batch.pixel[i] = __shfl_sync(~0u, pixel, source + i * kAcross) | -(channel_ >= out_.channels);
        batch.column[i] = __shfl_sync(~0u, column, source + i * kAcross);
      } else {
        batch.pixel[i] = batch.pixel[0] < 0 ? -1 : batch.pixel[0] + i / 2 * to_.computed.x + i % 2;
        batch.column[i] = batch.column[0] + (kStep == Step::kPool ? staged_.corner_shift(i) : 0);
      }
    }
    return batch;
  }

  template <Step kStep>
  __device__ __forceinline__ void store_batch(const Batch& batch, int window) const {
    uint4 values[kCorners];
    const bool masked = kStep == Step::kUnpool || (kStep == Step::kPixels && to_.masking == Mask::kApply);
    uint32_t masks[kCorners];
#pragma unroll
    for (int i = 0; i < kCorners; ++i) masks[i] = masked && batch.pixel[i] >= 0 ? *mask_of(batch.pixel[i]) : 0;
    if (kStep != Step::kPool && (to_.residual.data != nullptr || needs_floats<List>(out_))) {
      compute_in_floats<kStep>(batch, masks, values);
    } else {
#pragma unroll
      for (int i = 0; i < kCorners; ++i) {
        values[i] = kStep == Step::kUnpool && i > 0 ? values[0] : read<T>(batch, i, vector_);
        if (kStep == Step::kUnpool) masks[i] &= masks[i] >> kQuad;
      }
    }
    if (!masked) store_forward<kStep>(batch, window, values);
#pragma unroll
    for (int i = 0; i < kCorners; ++i) {
      if (masked) store(to_.output, batch.pixel[i], values[i] & Bits::spread(masks[i]));
    }
  }

  // Adds the residual, and applies an activation that is no floor. The stage holds floats then.
  template <Step kStep>
  __device__ __forceinline__ void compute_in_floats(const Batch& batch, const uint32_t (&masks)[kCorners],
                                                    uint4 (&values)[kCorners]) const {
    constexpr int kParts = kWidth / kPerVector<float>;
    const bool adds = to_.residual.data != nullptr;
    VK_EACH(i, kCorners) values[i] = adds && batch.pixel[i] >= 0 ? *vector_of(to_.residual, batch.pixel[i]) : uint4{};
    uint4 staged[kParts];
    float rows[kCorners][kWidth];
    VK_EACH(i, kCorners) {
      VK_EACH(part, kParts) {
        if (kStep == Step::kPixels || i == 0) staged[part] = read<float>(batch, i, vector_ * kParts + part);
        const uint4 winners = MaskBits<float>::spread(masks[i] >> (8 * part + kQuad));
        unpack_vector<float>(kStep == Step::kUnpool ? staged[part] & winners : staged[part],
                             rows[i] + part * kPerVector<float>);
      }
      float others[kWidth];
      unpack_vector<T>(values[i], others);
      VK_EACH(c, kWidth) rows[i][c] = fmaf(adds ? out_.epilogue.beta : 0, others[c], rows[i][c]);
    }
    if (kStep == Step::kPixels && needs_floats<List>(out_)) {
      if (to_.keep == Keep::kBefore) VK_EACH(i, kCorners) store(to_.kept, batch.pixel[i], pack_vector<T>(rows[i]));
      activate_late<T, List>(out_, rows, [&](int) { return channel_; });
    }
    VK_EACH(i, kCorners) values[i] = pack_vector<T>(rows[i]);
  }

  template <Step kStep>
  __device__ __forceinline__ void store_forward(const Batch& batch, int window, uint4 (&values)[kCorners]) const {
    const Floor<T> floor(out_.late);
#pragma unroll
    for (int i = 0; i < kCorners; ++i) {
      if (kStep == Step::kPool && to_.keep == Keep::kBefore) store(to_.kept, batch.pixel[i], values[i]);
      values[i] = floor(values[i]);
      if (kStep == Step::kPool && to_.keep == Keep::kAfter) store(to_.kept, batch.pixel[i], values[i]);
      if (kStep == Step::kPixels) store(to_.output, batch.pixel[i], values[i]);
    }
    uint4 best[kCorners] = {values[0]};  // so far
    if constexpr (kStep == Step::kPool) {
#pragma unroll
      for (int i = 1; i < kCorners; ++i) best[i] = vector_max<T>(best[i - 1], values[i]);
      store(to_.output, batch.pixel[0] < 0 ? -1 : window, best[kCorners - 1]);
    }
    if (to_.masking != Mask::kWrite) return;
    uint32_t open = kStep == Step::kPool ? kAll : 0;  // the channels that no later corner has won
#pragma unroll
    for (int i = kCorners - 1; i >= 0; --i) {
      const uint32_t wins =
          kStep == Step::kPool && i > 0 ? open & Bits::collect(beats<T>(values[i], best[i - 1])) : open;
      const uint32_t passes = Bits::collect(beats<T>(values[i], uint4{}));
      if (batch.pixel[i] >= 0) *mask_of(batch.pixel[i]) = passes | wins << kQuad;
      open &= ~wins;
    }
  }

  template <typename S>
  __device__ __forceinline__ uint4 read(const Batch& batch, int i, int vector) const {
    return staged_.read_own(staged_.offset<S>(batch.pixel[i] >= 0, batch.column[i], vector));
  }

  __device__ __forceinline__ uint4* vector_of(const Target<uint32_t>& tensor, int pixel) const {
    return reinterpret_cast<uint4*>(static_cast<T*>(tensor.data) + (uint32_t(pixel) * tensor.pitch + channel_));
  }

  __device__ __forceinline__ auto* mask_of(int pixel) const {
    return static_cast<typename Bits::Stored*>(to_.mask.data) + (uint32_t(pixel) * out_.channels + channel_) / kWidth;
  }

  __device__ __forceinline__ void store(const Target<uint32_t>& tensor, int pixel, uint4 value) const {
    if (pixel >= 0) *vector_of(tensor, pixel) = value;
  }

  const Staged staged_;
  const Destination& out_;
  const GeneralTargets& to_;
  int first_channel_, vector_, channel_;
};

}  // namespace vk::sm90
