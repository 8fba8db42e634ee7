// The single-tap kernel's epilogue. The sums become results in their registers, and pass through a stage, from which
// TMA or the threads store them.
#pragma once

#include "common/epilogue.h"
#include "sm90/pipeline.cuh"
#include "sm90/single_tap_stage.cuh"

namespace vk::sm90 {

template <typename T, bool kPlanar, int kColumns>
class SingleTapStore {
 public:
  using Stage = std::conditional_t<kPlanar, PlaneStage<kColumns, 2>, RowStage<T, kColumns>>;
  using Sums = float[kColumns / 2];

  __device__ __forceinline__ SingleTapStore(const SingleTapPlan& plan, const Epilogue<float>& epilogue, char* memory,
                                            int warp)
      : plan_(plan), epilogue_(epilogue), memory_(memory), warp_(warp) {}

  // A barrier must follow.
  __device__ __forceinline__ void describe(int column, int channel, int output, int residual) const {
    const auto own = epilogue_.template as<T>().channel(channel);
    columns().terms[column] = {own.scale, own.bias};
    columns().outputs[column] = output, columns().residuals[column] = residual;
  }

  // Before the main loop, into a stage of its own.
  __device__ __forceinline__ void fetch_residual(int own) const {
    const T* const from = static_cast<const T*>(epilogue_.residuals);
    const Stage to = fetched();
    if (plan_.output_vectors) {
      VK_ROLLED
      for (int round = 0; round < Vectors::kRounds; ++round) {
        const Vectors piece(to, round);
        const int offset = piece.offset(own, columns().residuals);
        sm80::copy_async<uint4>(piece.place, from + max(offset, 0), offset >= 0);
      }
    } else {
#pragma unroll 4
      for (int round = 0; round < Elements::kRounds; ++round) {
        const Elements piece(to, round);
        *reinterpret_cast<T*>(piece.place) = from[max(piece.offset(own, columns().residuals), 0)];
      }
    }
  }

  __device__ __forceinline__ void stage_results(const Sums& sums) const {
    const bool adds = epilogue_.residuals != nullptr;
    if (adds) sm80::commit_copies(), sm80::await_copies<0>();
    await_stage();
    const Writer writer{stage(), fetched(), columns().terms, epilogue_.beta, Floor<T>(epilogue_.activation)};
    if (!Floors::has(epilogue_.activation)) {
      activate_and_write(sums, writer, adds);
    } else if (adds) {
      VK_EACH(step, kSteps) writer.run(step, sums + step * kStepValues, true, [](auto&) {});
    } else {
      VK_EACH(step, kSteps) writer.run(step, sums + step * kStepValues, false, [](auto&) {});
    }
    if (!kPlanar && plan_.tma_store) fence_async_proxy();
    Stage::sync(warp_);
  }

  __device__ __forceinline__ void store_by_threads(int own) const {
    if (kPlanar && plan_.output_pairs) return store_pairs(own);
    plan_.output_vectors ? store_pieces<uint4, Vectors>(own) : store_pieces<T, Elements>(own);
  }

  __device__ __forceinline__ void store_by_tma(const CUtensorMap& map, int first_column, int first_pixel) const {
    if (!is_elected()) return;
    VK_EACH(box, kColumns / Stage::kBox) {
      tma_store(map, shared_address(stage().place(0, box * Stage::kBox)), first_column + box * Stage::kBox,
                first_pixel + warp_ * kWarpPixels);
    }
    commit_stores();
  }

  // Until the last tile has left the stage.
  __device__ __forceinline__ void await_stage() const {
    if (!kPlanar) await_stores_read();
    Stage::sync(warp_);
  }

 private:
  using Vectors = Piece<Stage, kPerVector<T>>;
  using Elements = Piece<Stage, 1>;
  static constexpr bool kTight = sizeof(T) == 2 && kColumns % 128 == 0;  // for registers
  static constexpr int kStepPatches = kColumns % (2 * kPatchColumns) == 0 && !kTight ? 2 : 1;
  static constexpr int kStepValues = kStepPatches * kPatchValues, kSteps = kColumns / 2 / kStepValues;
  static constexpr int kStageBytes = Stage::kLines * Stage::kLength * sizeof(T);

  struct Columns {
    float2 terms[kColumns];  // scale and bias
    int outputs[kColumns], residuals[kColumns];
  };

  __device__ __forceinline__ Columns& columns() const {
    return *reinterpret_cast<Columns*>(memory_ + plan_.barrier_offset + kPipelineBarrierBytes);
  }
  __device__ __forceinline__ int own_stage() const { return warp_ / (Stage::kThreads / kWarp) * kStageBytes; }
  __device__ __forceinline__ Stage stage() const { return {memory_ + plan_.stage_offset + own_stage()}; }
  __device__ __forceinline__ Stage fetched() const { return {reinterpret_cast<char*>(&columns() + 1) + own_stage()}; }

  // Turns one step's sums into results, and stages them.
  struct Writer {
    Stage results, residuals;
    const float2* terms;
    float beta;
    Floor<T> floor;

    template <typename Activate>
    __device__ __forceinline__ void run(int step, const float* sums, bool adds, const Activate& activate) const {
      const int first = step * kStepPatches * kPatchColumns;
      float values[kStepValues];
      VK_EACH(octet, kStepValues / 4) {
        const float4 t = reinterpret_cast<const float4*>(terms + first + octet * 8)[results.thread % 4];
        VK_EACH(row, 2) {
          const int i = 4 * octet + 2 * row;
          values[i] = fmaf(sums[i], t.x, t.y), values[i + 1] = fmaf(sums[i + 1], t.z, t.w);
        }
      }
      if (adds) {
        VK_EACH(patch, kStepPatches) {
          float others[kPatchValues];
          residuals.read(first + patch * kPatchColumns, others);
          VK_EACH(i, kPatchValues) values[patch * kPatchValues + i] += beta * others[i];
        }
      }
      activate(values);
      VK_EACH(patch, kStepPatches) results.write(first + patch * kPatchColumns, values + patch * kPatchValues, floor);
    }
  };

  // The loop stays rolled, so that the code holds each activation for only a few values.
  __device__ __forceinline__ void activate_and_write(const Sums& sums, const Writer& writer, bool adds) const {
    VK_ROLLED
    for (int step = 0; step < kSteps; ++step) {
      float own[kStepValues];
      pick<0, kSteps>(sums, step, own);
      writer.run(step, own, adds, [&](auto& values) {
        Activations::with(epilogue_.activation, [&](auto function) {
          VK_EACH(i, kStepValues) values[i] = value_for<T>(function, values[i], epilogue_.slope);
        });
      });
    }
  }

  // Registers cannot be indexed, so this bisects the steps. The moves are volatile to keep each in its branch.
  template <int kFirst, int kEnd, int kCount>
  static __device__ __forceinline__ void pick(const Sums& sums, int step, float (&values)[kCount]) {
    if constexpr (constexpr int kMiddle = (kFirst + kEnd) / 2; kMiddle > kFirst) {
      step < kMiddle ? pick<kFirst, kMiddle>(sums, step, values) : pick<kMiddle, kEnd>(sums, step, values);
    } else {
      VK_EACH(i, kCount) asm volatile("mov.b32 %0, %1;" : "=f"(values[i]) : "f"(sums[kFirst * kCount + i]));
    }
  }

  template <typename Word, typename Pieces>
  __device__ __forceinline__ void store_pieces(int own) const {
    constexpr int kTogether = Pieces::kRounds % 4 == 0 ? 4 : Pieces::kRounds % 2 == 0 ? 2 : Pieces::kRounds;
    const Stage from = stage();
    VK_ROLLED
    for (int round = 0; round < Pieces::kRounds; round += kTogether) {
      Word words[kTogether];
      int offsets[kTogether];
      VK_EACH(i, kTogether) {
        const Pieces piece(from, round + i);
        words[i] = *reinterpret_cast<const Word*>(piece.place), offsets[i] = piece.offset(own, columns().outputs);
      }
      VK_EACH(i, kTogether) {
        if (offsets[i] >= 0) *reinterpret_cast<Word*>(static_cast<T*>(epilogue_.outputs) + offsets[i]) = words[i];
      }
    }
  }

  // Two taps of a transposed filter that lie in adjacent lines of the stage give adjacent pixels of the output.
  __device__ __forceinline__ void store_pairs(int own) const {
    const Stage from = stage();
#pragma unroll 4
    for (int round = 0; round < Elements::kRounds / 2; ++round) {
      const Elements piece(from, round);
      const auto value = [&](int tap) {
        return *reinterpret_cast<const float*>(from.place(2 * piece.line + tap, piece.along));
      };
      const float2 pair{value(0), value(1)};
      const int column = columns().outputs[2 * piece.line];
      if ((own | column) >= 0)
        *reinterpret_cast<float2*>(static_cast<float*>(epilogue_.outputs) + (own + column)) = pair;
    }
  }

  const SingleTapPlan& plan_;
  const Epilogue<float>& epilogue_;
  char* memory_;
  int warp_;
};

}  // namespace vk::sm90
