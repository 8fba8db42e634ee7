// The single-tap kernel's copying warps. One thread asks TMA for the weights, and in channels_last for the pixels. In
// NCHW, two warps copy the pixels of each warpgroup.
//
// A small layer waits for these loops, so they are kept to a few instructions for each chunk.
#pragma once

#include "sm90/single_tap_block.cuh"

namespace vk::sm90 {

constexpr int kPlaneCopiers = 2 * kWarp;  // for each warpgroup

template <typename T, bool kPlanar, int kColumns>
class SingleTapLoad {
 public:
  __device__ __forceinline__ SingleTapLoad(const SingleTapArguments& a, char* memory, const Pipeline& pipeline)
      : a_(a), memory_(memory), pipeline_(pipeline) {}

  __device__ __forceinline__ void by_tma() {
    const uint16_t same_pixels = a_.cluster.own_row();
    const uint16_t same_weights = a_.cluster.own_column();
    const int own_row = a_.cluster.column() * a_.input_rows, own_bytes = own_row * a_.plan.row_bytes;
    if (!a_.plan.packed_bytes) prefetch_weights();
    await_previous_kernel_alone();
    VK_ROLLED
    for (int pixel = a_.first_pixel(); pixel < a_.end_pixel(); pixel += a_.pixel_step()) {
      const bool weights = !a_.plan.resident || pixel < a_.pixel_step();
      const int bytes = weights * a_.weight_bytes + !kPlanar * a_.input_bytes;
      WeightWalk walk(a_, shared_address(memory_));
      VK_ROLLED
      for (int channel = 0; channel < a_.channels; channel += kChunk, pipeline_.advance()) {
        const uint32_t full = pipeline_.full(), slot = pipeline_.data(), to = walk.next(slot);
        pipeline_.await_vacant();
        mbarrier_expect(full, bytes);
        if (!kPlanar) tma_load(slot + own_bytes, a_.input_map, full, channel, pixel + own_row, same_pixels);
        if (weights) {
          each_weight_box(channel, [&](int offset, int column, int row) {
            tma_load(to + offset, a_.weight_map, full, column, row, same_weights);
          });
        }
      }
    }
    if (a_.cluster.ranks > 1) pipeline_.await_last();
  }

  // `warp` counts from the first that copies planes.
  template <typename Word>
  __device__ __forceinline__ void by_threads(int warp) {
    using Planes = PlaneStage<kChunk, 1, kPlaneCopiers>;
    using Pieces = Piece<Planes, sizeof(Word) / sizeof(T)>;
    constexpr int kTogether = kChunk / Pieces::kRounds;
    const Planes first{memory_ + warp / (kPlaneCopiers / kWarp) * kGroupPixels * kRowBytes};
    const int own = Planes::own_pixel(warp, sizeof(Word) > sizeof(T)), line = Pieces(first, 0).line;
    await_previous_kernel_alone();
    VK_ROLLED
    for (int pixel = a_.first_pixel(); pixel < a_.end_pixel(); pixel += a_.pixel_step()) {
      const int offset = a_.locate(a_.input, pixel + own);
      const T* from = static_cast<const T*>(a_.input_data) + (offset + line * a_.input.channel);
      VK_ROLLED
      for (int channel = 0; channel < a_.channels; channel += kChunk, pipeline_.advance()) {
        const int left = offset < 0 ? 0 : a_.channels - channel - line,
                  slot = pipeline_.data() - shared_address(memory_);
        pipeline_.await_vacant();
        VK_EACH(round, Pieces::kRounds) {
          sm80::copy_async<Word>(Pieces(first, round).place + slot, from, round * kTogether < left);
          from += kTogether * a_.input.channel;
        }
        mbarrier_arrive_after_copies(pipeline_.full());
      }
    }
    sm80::commit_copies(), sm80::await_copies<0>();
  }

 private:
  static constexpr int kChunk = kRowBytes / sizeof(T), kPreloadedChunks = 4;
  static constexpr int kAcrossBoxes = sizeof(T) == 2 ? ceil_div(kColumns, kAcrossOutputs) : 0;

  // Each of the blocks that share a load asks for some of its rows.
  template <typename Action>
  __device__ __forceinline__ void each_weight_box(int channel, const Action& action) const {
    const int row = a_.cluster.row() * a_.weight_rows, column = blockIdx.x * kColumns;
    if (!a_.plan.weights_across) return action(row * kRowBytes, channel, column + row);
    VK_EACH(box, kAcrossBoxes)
    action(box * kAcrossBytes + row * kRowBytes, column + box * kAcrossOutputs, channel + row);
  }

  // The clusters that read the same weights share them out, and ask L2 for them while the previous kernel runs.
  __device__ __forceinline__ void prefetch_weights() const {
    const int shift = __ffs(a_.plan.weight_readers) - 1, clusters = a_.plan.walkers >> shift;
    VK_ROLLED
    for (int chunk = blockIdx.y >> shift; chunk < min(a_.chunks, kPreloadedChunks * clusters); chunk += clusters) {
      each_weight_box(chunk * kChunk, [&](int, int column, int row) { tma_prefetch(a_.weight_map, column, row); });
    }
  }

  const SingleTapArguments& a_;
  char* memory_;
  Pipeline pipeline_;
};

}  // namespace vk::sm90
