// Adds up the parts of a sum that several blocks have left in the workspace. The order is fixed, so results repeat.
//
// The workspace holds a row of `items` for each split, and an item is Sink::kWidth floats. A block takes a few items,
// and its lanes share their splits. The sink says where an item lies in a row, with `int place(item)`, and takes its
// sums, with `store(item, sums)`.
#pragma once

#include "common/divisor.h"
#include "common/elements.h"
#include "common/phases.h"

namespace vk {

template <typename Sink>
struct SplitSums : Phases {
  static constexpr bool kAfter = true;
  static constexpr int kResidentBlocks = 4, kInFlight = 8, kWidth = Sink::kWidth;
  using Sums = Vector<float, kWidth>;

  Sink sink;
  const Sums* rows;
  int items, splits, lanes;
  Divisor block_items;

  static VK_PORTABLE void add(Sums& total, const Sums& term) { VK_EACH(i, kWidth) total.at[i] += term.at[i]; }

  // Short runs are summed first, which keeps their loads in flight and the rounding error small.
  template <typename Term>
  static VK_PORTABLE Sums sum(int first, int step, int end, const Term& term) {
    Sums total{};
    VK_ROLLED
    for (; first < end; first += kInFlight * step) {
      Sums terms[kInFlight], run{};
      VK_EACH(i, kInFlight) terms[i] = first + i * step < end ? term(first + i * step) : Sums{};
      VK_EACH(i, kInFlight) add(run, terms[i]);
      add(total, run);
    }
    return total;
  }

  VK_PORTABLE void work(float* shared, int block, int thread) const {
    const int item = block * block_items.value + block_items.remainder(thread);
    if (item >= items) return;
    const Sums* column = rows + sink.place(item);
    reinterpret_cast<Sums*>(shared)[thread] =
        sum(block_items.quotient(thread), lanes, splits, [&](int64_t split) { return column[split * items]; });
  }

  VK_PORTABLE void after(float* shared, int block, int thread) const {
    const int item = block * block_items.value + thread;
    if (thread >= block_items.value || item >= items) return;
    const Sums* column = reinterpret_cast<const Sums*>(shared) + thread;
    sink.store(item, sum(0, 1, lanes, [&](int lane) { return column[lane * block_items.value]; }));
  }
};

template <typename Sink>
void add_splits(const Sink& sink, int64_t items, int splits, const Call& call) {
  using Body = SplitSums<Sink>;
  constexpr int kMostSplitLanes = 64;
  constexpr int kEnoughThreads = 128 << 10;  // to keep a large card's memory busy
  int lanes = 1;
  while (lanes < kMostSplitLanes && lanes * Body::kInFlight < splits && lanes * items < kEnoughThreads) lanes *= 2;
  const Body body{
      {}, sink, static_cast<const Body::Sums*>(call.workspace), int(items), splits, lanes, kGroupThreads / lanes};
  run_phases(body, {ceil_div<int64_t>(items, body.block_items.value), kGroupThreads}, kGroupThreads * Body::kWidth,
             call);
}

}  // namespace vk
