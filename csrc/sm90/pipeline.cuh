// A pipeline of shared-memory slots between producers and consumers.
//
// Items are numbered in the order in which they are used. Item i lies in slot i % slots and has barriers
// i % 32. With more barriers than slots, a warp that skips items cannot mistake an old phase for its own.
#pragma once

#include "common/divisor.h"
#include "sm90/plans.h"
#include "sm90/ptx.cuh"

namespace vk::sm90 {

constexpr int kPipelineBarriers = 32, kBarrierBytes = 8;
constexpr int kPipelineBarrierBytes = 2 * kPipelineBarriers * kBarrierBytes;  // "full", then "empty"

class Pipeline {
 public:
  __device__ __forceinline__ Pipeline(const PipelinePlan& plan, uint32_t shared, uint32_t barriers)
      : plan_(plan),
        first_(shared + plan.offset),
        end_(first_ + plan.slots * plan.slot_bytes),
        barriers_(barriers),
        data_(first_) {}

  // Called by one whole warp.
  __device__ __forceinline__ void initialize(int producers, int consumers) const {
    mbarrier_init(full_barrier(lane_index()), producers);
    mbarrier_init(empty_barrier(lane_index()), consumers);
  }

  __device__ __forceinline__ void seek(uint32_t item, const Divisor& slots) {
    item_ = item;
    data_ = first_ + slots.remainder(item) * plan_.slot_bytes;
  }

  __device__ __forceinline__ void advance() {
    ++item_;
    data_ = after(data_);
  }

  __device__ __forceinline__ uint32_t after(uint32_t slot) const {
    slot += plan_.slot_bytes;
    return slot == end_ ? first_ : slot;
  }

  __device__ __forceinline__ uint32_t data() const { return data_; }
  __device__ __forceinline__ uint32_t full() const { return full_barrier(item_); }
  __device__ __forceinline__ uint32_t empty() const { return empty_barrier(item_); }

  __device__ __forceinline__ void await_filled() const { mbarrier_wait(full(), parity(item_)); }

  // Waits until the slot's previous item has been consumed.
  __device__ __forceinline__ void await_vacant() const {
    if (item_ >= plan_.slots) mbarrier_wait(empty_barrier(item_ - plan_.slots), parity(item_ - plan_.slots));
  }

  // The same, for threads that store. That the previous item was filled follows from its being consumed, but
  // compute-sanitizer sees the order of two threads' stores only through a barrier that both used.
  // Such a pipeline has at most half as many slots as barriers. With more, other warps could fill that barrier's next
  // item before a slow one looks at it, and the slow one would wait for ever.
  __device__ __forceinline__ void await_writable() const {
    if (item_ >= plan_.slots) mbarrier_wait(full_barrier(item_ - plan_.slots), parity(item_ - plan_.slots));
    await_vacant();
  }

  // A block must stay until the others of its cluster have made their last arrivals at its barriers. Warps release in
  // order, so this waits only for the last of that many items.
  __device__ __forceinline__ void await_last(uint32_t items) const {
    mbarrier_wait(empty_barrier(items - 1), parity(items - 1));
  }
  __device__ __forceinline__ void await_last() const { await_last(item_); }

 private:
  static __device__ __forceinline__ uint32_t parity(uint32_t item) { return item / kPipelineBarriers % 2; }
  __device__ __forceinline__ uint32_t full_barrier(uint32_t item) const {
    return barriers_ + item % kPipelineBarriers * kBarrierBytes;
  }
  __device__ __forceinline__ uint32_t empty_barrier(uint32_t item) const {
    return full_barrier(item) + kPipelineBarriers * kBarrierBytes;
  }

  const PipelinePlan& plan_;
  uint32_t first_, end_, barriers_;
  uint32_t data_, item_ = 0;
};

}  // namespace vk::sm90
