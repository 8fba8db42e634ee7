// How the threads of the depthwise and pointwise kernels share channels and pixels, and add up their totals.
#pragma once

#include <algorithm>

#include "common/divisor.h"
#include "common/phases.h"
#include "simt/plans.h"

namespace vk::simt {

// A thread's place. Blocks side by side take the `column_blocks`, and blocks behind them the next share of items.
struct ThreadPlace {
  int column_block, share, column, lane;
};

struct ThreadMap {
  Divisor adjacent_lanes, columns, column_blocks;
  int lanes, rounds, items;

  ThreadMap(const ThreadGroup& thread_group, int64_t block_count, int64_t item_count)
      : adjacent_lanes(thread_group.adjacent_lanes),
        columns(thread_group.columns),
        column_blocks(block_count),
        lanes(thread_group.lanes),
        rounds(thread_group.rounds),
        items(item_count) {}

  VK_PORTABLE int threads() const { return columns.value * lanes; }
  VK_PORTABLE int shares() const { return ceil_div(items, lanes * rounds); }
  Grid grid() const { return {int64_t{column_blocks.value} * shares(), threads()}; }

  VK_PORTABLE ThreadPlace place_of(int block, int thread) const {
    const int column_block = column_blocks.take(block), near = adjacent_lanes.take(thread),
              column = columns.take(thread);
    return {column_block, block, column, thread * adjacent_lanes.value + near};
  }

  VK_PORTABLE int first_item(const ThreadPlace& place) const { return place.share * lanes * rounds + place.lane; }
  VK_PORTABLE int end_item(const ThreadPlace& place) const { return lesser((place.share + 1) * lanes * rounds, items); }

  // Each thread leaves its totals in shared memory, value by value, for `total` to add up. The pitch is odd.
  VK_PORTABLE int pitch() const { return threads() | 1; }
  VK_PORTABLE int slot(int value, int column, int lane) const { return value * pitch() + column * lanes + lane; }

  VK_PORTABLE float total(const float* totals, int value, int column) const {
    const float* terms = totals + slot(value, column, 0);
    float even = 0, odd = 0;
    for (int lane = 0; lane + 1 < lanes; lane += 2) even += terms[lane], odd += terms[lane + 1];
    return even + odd + (lanes % 2 ? terms[lanes - 1] : 0);
  }
};

}  // namespace vk::simt
