// Brings a residual into a warpgroup's stage while its job multiplies, so that no store has to wait for it.
//
// A spare warp serves each warpgroup. It also hands the finished stage to TMA, since the next residual must wait for
// that.
#pragma once

#include "sm90/store_tma.cuh"

namespace vk::sm90 {

class ResidualStage {
 public:
  static constexpr int kBarriers = 2;  // of each warpgroup

  __device__ __forceinline__ ResidualStage(uint32_t barriers, int group)
      : filled_(barriers + group * kBarriers * kBarrierBytes) {}

  __device__ __forceinline__ void initialize() const {
    mbarrier_init(filled_, 1);
    mbarrier_init(released(), kWarpgroup);
  }

  // The warpgroup's side. `use` counts its jobs.
  __device__ __forceinline__ void await_filled(int use) const { mbarrier_wait(filled_, use % 2); }
  __device__ __forceinline__ void release() const { mbarrier_arrive(released()); }

  // The spare warp's side.
  template <typename T, bool kScatters>
  __device__ __forceinline__ void serve(const TileScheduler& s, int group, uint32_t buffer) const {
    await_previous_kernel();
    for (int job = s.first_job(group), use = 0; job < s.jobs; job += s.job_step(), ++use) {
      const Job part = s.part(job, group);
      if (lane_index() == 0) mbarrier_expect(filled_, s.a.output.part.count * kGroupChannels * sizeof(T));
      __syncwarp();
      each_box<T>(s, part, buffer,
                  [&](uint32_t to, Coordinates from) { tma_load(to, s.a.residual_map, filled_, from); });
      mbarrier_wait(released(), use % 2);
      if (s.a.plan.copies()) copy_stage<T>(s, kScatters ? s.scattered(part) : part, buffer), await_stores_read();
      __syncwarp();
    }
  }

 private:
  __device__ __forceinline__ uint32_t released() const { return filled_ + kBarrierBytes; }

  uint32_t filled_;
};

}  // namespace vk::sm90
