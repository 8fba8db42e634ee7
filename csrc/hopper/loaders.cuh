// The producers: they fill the rings of weights and inputs in the order in which the main loop reads them.
#pragma once

#include "hopper/schedule.cuh"

namespace vk::hopper {

template <Math kMath>
constexpr int kRowElements = kRowBytes / sizeof(Element<kMath>);

// One thread streams the weights: a slot is one tap and one chunk, for all the job's output channels.
template <Math kMath>
__device__ __forceinline__ void copy_weights(const Schedule& s, Ring ring) {
  const TiledArguments& a = s.a;
  prefetch_tensor_map(a.weight_map);
  int channel = s.job(0).channel;
  await_previous_kernel();
  for (int job = 0; job < (a.plan.resident ? 1 : s.jobs); channel = s.job(++job).channel) {
    for (int chunk = s.first_chunk; chunk < s.first_chunk + s.chunks; ++chunk) {
      for (int shift = 0; shift < a.plan.shifts; ++shift) {
#pragma unroll 1
        for (int tap = 0; tap < a.taps; ++tap, ring.advance()) {
          ring.await_vacant();
          mbarrier_expect(ring.full(), a.plan.weights.slot_bytes);
          const int4 at{chunk * kRowElements<kMath>, a.tap[tap].x + shift, a.tap[tap].y, channel};
          tma_load(ring.data(), a.weight_map, ring.full(), at);
        }
      }
    }
  }
}

// One thread streams channels-last inputs. TMA supplies the zero padding.
template <Math kMath>
__device__ __forceinline__ void copy_inputs(const Schedule& s, Ring ring) {
  const TiledArguments& a = s.a;
  prefetch_tensor_map(a.input_map);
  Pixels corner = s.job(0).origin + a.first_input;
  await_previous_kernel();
  for (int job = 0; job < s.jobs; corner = s.job(++job).origin + a.first_input) {
    for (int chunk = s.first_chunk; chunk < s.first_chunk + s.chunks; ++chunk) {
#pragma unroll 1
      for (int x = corner.x; x < corner.x + a.plan.shifts; ++x, ring.advance()) {
        ring.await_vacant();
        mbarrier_expect(ring.full(), a.box.count * kRowBytes);
        const int inner = a.plan.transposed ? corner.y : x, outer = a.plan.transposed ? x : corner.y;
        tma_load(ring.data(), a.input_map, ring.full(), {chunk * kRowElements<kMath>, inner, outer, corner.n});
      }
    }
  }
}

// How many warp-sized bundles of pixels make one slot.
__device__ __forceinline__ int bundles_per_slot(const TiledArguments& a) { return ceil_div(a.box.count, kWarp); }

// Warps take bundles in turn, across slots and jobs. A warp starts its loads before it waits for the slot,
// so its registers are one more stage of the pipeline.
template <Math kMath, Loader kLoader>
__device__ __forceinline__ void convert_inputs(const Schedule& s, Ring ring, int warp) {
  const TiledArguments& a = s.a;
  const int bundles = bundles_per_slot(a);
  int bundle = warp;
  await_previous_kernel();
  for (int job = 0; job < s.jobs; ++job) {
    const Pixels corner = s.job(job).origin + a.first_input;
    for (int chunk = s.first_chunk; chunk < s.first_chunk + s.chunks; ++chunk, bundle -= bundles, ring.advance()) {
#pragma unroll 1
      for (; bundle < bundles; bundle += a.plan.input_warps) {
        const int index = min(bundle * kWarp + lane_index(), a.box.count - 1);
        const Pixels pixel = a.box.pixel(index);
        const uint32_t address = ring.data() + dot(pixel, a.plan.row_step) * kRowBytes;
        Row<kMath> row;
        row.template load<kLoader>(a.input, corner + pixel, chunk);
        ring.await_vacant();
        if (bundle * kWarp + lane_index() < a.box.count) row.store(address, Role::kInput);
        fence_async_proxy();
        __syncwarp();
        if (lane_index() == 0) mbarrier_arrive(ring.full());
      }
    }
  }
}

}  // namespace vk::hopper
