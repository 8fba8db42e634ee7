// The single-tap kernel's epilogue. Each warp passes its sums through a stage of its own, as floats, so that its lanes
// end up with whole vectors of the output.
#pragma once

#include "common/epilogue.h"
#include "sm80/ptx.cuh"
#include "sm90/numbers.cuh"
#include "sm90/pipeline.cuh"

namespace vk::sm90 {

constexpr int kWarpPixels = 16;

// An element's offset is that of its pixel plus that of its column, and either is -1 where there is none. The caller
// gives each half of a warp the offsets of its pixels.
template <typename T, bool kPlanar, int kColumns>
class SingleTapStore {
 public:
  __device__ __forceinline__ SingleTapStore(const SingleTapPlan& plan, const Epilogue<float>& epilogue, char* memory,
                                            int warp)
      : plan_(plan), epilogue_(epilogue), memory_(memory), warp_(warp) {}

  // A barrier must follow.
  __device__ __forceinline__ void describe(int column, int channel, int output, int residual) const {
    const auto own = epilogue_.template as<T>().channel(channel);
    columns().terms[column] = {own.scale, own.bias};
    columns().outputs[column] = output, columns().residuals[column] = residual;
  }

  // Before the main loop, each lane asks for the vectors that it will add.
  __device__ __forceinline__ void fetch_residual(int pixels) const {
    VK_ROLLED
    for (int round = 0; plan_.output_vectors && round < Piece<kPerVector<T>>::kRounds; ++round) {
      const int offset = Piece<kPerVector<T>>(round).offset(pixels, columns().residuals);
      sm80::copy_async<uint4>(reinterpret_cast<char*>(&fetched(round)),
                              static_cast<const T*>(epilogue_.residuals) + max(offset, 0), offset >= 0);
    }
  }

  __device__ __forceinline__ void store(const float (&sums)[kColumns / 2], int pixels, int residual_pixels) const {
    stage_sums(sums);
    if (epilogue_.residuals != nullptr) sm80::commit_copies(), sm80::await_copies<0>();
    __syncwarp();
    plan_.output_vectors ? store_vectors(pixels) : store_elements(pixels, residual_pixels);
    __syncwarp();
  }

 private:
  // A stage has a line for each pixel, or in NCHW for each column. The pitch spreads the banks.
  static constexpr int kLines = kPlanar ? kColumns : kWarpPixels, kLength = kPlanar ? kWarpPixels : kColumns;
  static constexpr int kPitch = kLength + (kPlanar ? 4 : 8);

  struct Columns {
    float2 terms[kColumns];  // scale and bias
    int outputs[kColumns], residuals[kColumns];
  };

  // In each round a lane takes kWidth values along a line of the stage.
  template <int kWidth>
  struct Piece {
    static constexpr int kRounds = kLines * kLength / kWidth / kWarp;
    int line, along;

    __device__ __forceinline__ explicit Piece(int round) {
      const uint32_t index = round * kWarp + lane_index();
      line = index / (kLength / kWidth), along = index % (kLength / kWidth) * kWidth;
    }

    __device__ __forceinline__ int place() const { return line * kPitch + along; }

    // The whole warp must ask.
    __device__ __forceinline__ int offset(int pixels, const int* columns) const {
      const int pixel = __shfl_sync(~0u, pixels, kPlanar ? along : line), column = columns[kPlanar ? line : along];
      return (pixel | column) < 0 ? -1 : pixel + column;
    }
  };

  __device__ __forceinline__ Columns& columns() const {
    return *reinterpret_cast<Columns*>(memory_ + plan_.barrier_offset + kPipelineBarrierBytes);
  }
  __device__ __forceinline__ Vector<T>& fetched(int round) const {
    return reinterpret_cast<Vector<T>*>(&columns() +
                                        1)[(warp_ * Piece<kPerVector<T>>::kRounds + round) * kWarp + lane_index()];
  }
  __device__ __forceinline__ float* stage() const {
    return reinterpret_cast<float*>(memory_ + plan_.stage_offset) + warp_ * kLines * kPitch;
  }

  __device__ __forceinline__ void stage_sums(const float (&d)[kColumns / 2]) const {
    const int row = lane_index() / 4, column = lane_index() % 4 * 2;
    float* const first = stage() + (kPlanar ? column * kPitch + 2 * row : row * kPitch + column);
    const float4* const terms = reinterpret_cast<const float4*>(columns().terms + column);
    float4 next = terms[0];
    VK_EACH(octet, kColumns / 8) {
      const float4 t = next;
      if (octet + 1 < kColumns / 8) next = terms[4 * (octet + 1)];
      const float* const sums = d + 4 * octet;
      const float2 upper{fmaf(sums[0], t.x, t.y), fmaf(sums[1], t.z, t.w)};
      const float2 lower{fmaf(sums[2], t.x, t.y), fmaf(sums[3], t.z, t.w)};
      float2* const to = reinterpret_cast<float2*>(first + octet * 8 * (kPlanar ? kPitch : 1));
      to[0] = kPlanar ? float2{upper.x, lower.x} : upper;
      to[(kPlanar ? 1 : 8) * kPitch / 2] = kPlanar ? float2{upper.y, lower.y} : lower;
    }
  }

  template <int kCount>
  __device__ __forceinline__ void activate(float (&values)[kCount]) const {
    Activations::with(epilogue_.activation, [&](auto function) {
      VK_EACH(i, kCount) values[i] = value_for<T>(function, values[i], epilogue_.slope);
    });
  }

  __device__ __forceinline__ void store_vectors(int pixels) const {
    constexpr int kWidth = kPerVector<T>, kRounds = Piece<kWidth>::kRounds;
    constexpr int kTogether = kRounds % 4 == 0 ? 4 : kRounds % 3 == 0 ? 3 : 2;
    VK_ROLLED
    for (int round = 0; round < kRounds; round += kTogether) {
      float values[kTogether * kWidth];
      int offsets[kTogether];
      VK_EACH(i, kTogether) {
        const Piece<kWidth> piece(round + i);
        const float4* const staged = reinterpret_cast<const float4*>(stage() + piece.place());
        VK_EACH(j, kWidth / 4) unpack_vector<float>(same_bits<uint4>(float4(staged[j])), values + i * kWidth + 4 * j);
        offsets[i] = piece.offset(pixels, columns().outputs);
      }
      if (epilogue_.residuals != nullptr) {
        VK_EACH(i, kTogether) {
          const Vector<T> others = fetched(round + i);
          VK_EACH(c, kWidth) values[i * kWidth + c] += epilogue_.beta * float(others.at[c]);
        }
      }
      activate(values);
      VK_EACH(i, kTogether) {
        const uint4 vector = pack_vector<T>(values + i * kWidth);
        if (offsets[i] >= 0) *reinterpret_cast<uint4*>(static_cast<T*>(epilogue_.outputs) + offsets[i]) = vector;
      }
    }
  }

  __device__ __forceinline__ void store_elements(int pixels, int residual_pixels) const {
    constexpr int kTogether = 8;
    VK_ROLLED
    for (int round = 0; round < Piece<1>::kRounds; round += kTogether) {
      float values[kTogether];
      VK_EACH(i, kTogether) values[i] = stage()[Piece<1>(round + i).place()];
      if (epilogue_.residuals != nullptr) {
        VK_EACH(i, kTogether) {
          const int offset = Piece<1>(round + i).offset(residual_pixels, columns().residuals);
          values[i] += epilogue_.beta * float(static_cast<const T*>(epilogue_.residuals)[max(offset, 0)]);
        }
      }
      activate(values);
      VK_EACH(i, kTogether) {
        const int offset = Piece<1>(round + i).offset(pixels, columns().outputs);
        if (offset >= 0) static_cast<T*>(epilogue_.outputs)[offset] = T(values[i]);
      }
    }
  }

  const SingleTapPlan& plan_;
  const Epilogue<float>& epilogue_;
  char* memory_;
  int warp_;
};

}  // namespace vk::sm90
