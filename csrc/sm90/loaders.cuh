// The producers: they fill the pipelines of weights and inputs in the order in which the main loop reads them.
#pragma once

#include "sm90/scheduler.cuh"

namespace vk::sm90 {

// Calls action(chunk, tap, offsets) for each load of a job that Loader::kIm2col serves. The one load of a phase
// without taps names a tap past the filter's last.
template <typename Action>
__device__ __forceinline__ void walk_unfolded(const TileScheduler& s, int phase, Action action) {
  const Unfolding& u = s.a.unfolding;
  if (u.taps(phase) == 0) return action(0, u.filter_taps(), Pixels{});
  for (int chunk = s.first_chunk; chunk < s.first_chunk + s.chunks; ++chunk) {
    u.walk(phase, [&](int tap, Pixels offsets) { action(chunk, tap, offsets); });
  }
}

__device__ __forceinline__ void load_weights(const TiledArguments& a, uint32_t to, uint32_t barrier, Coordinates at) {
  a.weights_once ? tma_load(to, a.weight_map, barrier, at, l2_policy(false)) : tma_load(to, a.weight_map, barrier, at);
}

// A slot of weights is one tap and one chunk, for all the job's output channels.
__device__ __forceinline__ void copy_weight_slot(const TiledArguments& a, Pipeline& pipeline, int channel,
                                                 int input_channel, int tap) {
  pipeline.await_vacant();
  mbarrier_expect(pipeline.full(), a.plan.weights.slot_bytes);
  if (a.plan.weights_across) {
#pragma unroll 1
    for (int first = 0; first < a.job_channels; first += kGroupChannels) {
      const Coordinates at{channel + first, tap, 0, input_channel};
      load_weights(a, pipeline.data() + first * kRowBytes, pipeline.full(), at);
    }
  } else {
    load_weights(a, pipeline.data(), pipeline.full(), {input_channel, tap, 0, channel});
  }
  pipeline.advance();
}

// One thread streams the weights.
__device__ __forceinline__ void copy_weights(const TileScheduler& s, Pipeline pipeline, int row_elements) {
  const TiledArguments& a = s.a;
  Job job = s.job(0);
  await_previous_kernel();
  for (int index = 0; index < (a.plan.resident ? 1 : s.jobs); job = s.job(++index)) {
    const auto copy = [&](int chunk, int tap, Pixels = {}) {
      copy_weight_slot(a, pipeline, job.channel, chunk * row_elements, tap);
    };
    if (a.plan.loader == Loader::kIm2col) {
      walk_unfolded(s, job.origin.y, copy);
      continue;
    }
    for (int chunk = s.first_chunk; chunk < s.first_chunk + s.chunks; ++chunk) {
#pragma unroll 1
      for (int tap = 0; tap < a.taps; ++tap) copy(chunk, a.tap[tap].index);
    }
  }
}

// One thread streams a run of channels-last pixels for each tap.
__device__ __forceinline__ void copy_unfolded(const TileScheduler& s, Pipeline pipeline, int row_elements) {
  const TiledArguments& a = s.a;
  const Unfolding& u = a.unfolding;
  Job job = s.job(0);
  await_previous_kernel();
  for (int index = 0; index < s.jobs; job = s.job(++index)) {
    const Voxel corner = u.input_corner(u.taps(job.origin.y) > 0 ? job.origin.n + job.origin.x : u.pixels());
    walk_unfolded(s, job.origin.y, [&](int chunk, int, Pixels offsets) {
      pipeline.await_vacant();
      mbarrier_expect(pipeline.full(), a.box.count * kRowBytes);
      u.load(pipeline.data(), a.input_map, pipeline.full(), chunk * row_elements, corner, offsets);
      pipeline.advance();
    });
  }
}

// One thread streams channels-last inputs. TMA supplies the zero padding.
template <bool kGathers>
__device__ __forceinline__ void copy_inputs(const TileScheduler& s, Pipeline pipeline, int row_elements) {
  const TiledArguments& a = s.a;
  Voxel tile = s.voxel(s.job(0).origin);
  await_previous_kernel();
  for (int job = 0; job < s.jobs; tile = s.voxel(s.job(++job).origin)) {
    if (kGathers) tile.n = a.gather[tile.n];
    for (int chunk = s.first_chunk; chunk < s.first_chunk + s.chunks; ++chunk) {
#pragma unroll 1
      for (int load = 0; load < a.loads; ++load, pipeline.advance()) {
        const auto [z, y, x] = a.load[load] + Pixels{tile.z * a.stride.n, tile.y * a.stride.y, tile.x * a.stride.x};
        const int inner = a.plan.transposed ? y : x, outer = a.plan.transposed ? x : y;
        const int earlier = z < 0 ? a.earlier_frames : 0;
        pipeline.await_vacant();
        mbarrier_expect(pipeline.full(), a.box.count * kRowBytes);
        tma_load(pipeline.data(), earlier > 0 ? a.earlier_map : a.input_map, pipeline.full(),
                 {chunk * row_elements, inner, outer, tile.n, z + earlier});
      }
    }
  }
}

// How many warp-sized bundles of pixels make one slot.
__device__ __forceinline__ int bundles_per_slot(const TiledArguments& a) { return ceil_div(a.box.count, kWarp); }

// Warps take bundles in turn, across slots and jobs. A warp starts its loads before it waits for the slot,
// so its registers are one more stage of the pipeline.
template <Math kMath, Loader kLoader, bool kMasked = false>
__device__ __forceinline__ void convert_inputs(const TileScheduler& s, Pipeline pipeline, int warp) {
  const TiledArguments& a = s.a;
  const int bundles = bundles_per_slot(a);
  int bundle = warp;
  await_previous_kernel();
  for (int job = 0; job < s.jobs; ++job) {
    const Pixels corner = s.job(job).origin + a.first_input;
    for (int chunk = s.first_chunk; chunk < s.first_chunk + s.chunks; ++chunk, bundle -= bundles, pipeline.advance()) {
#pragma unroll 1
      for (; bundle < bundles; bundle += a.plan.input_warps) {
        const int index = min(bundle * kWarp + lane_index(), a.box.count - 1);
        const Pixels pixel = a.box.pixel(index);
        const uint32_t address = pipeline.data() + dot(pixel, a.plan.row_step) * kRowBytes;
        Row<kMath> row;
        if constexpr (kMasked) {
          row.template load_masked<kLoader>(a.input, a.input_mask, corner + pixel, chunk);
        } else {
          row.template load<kLoader>(a.input, corner + pixel, chunk);
        }
        pipeline.await_writable();
        if (bundle * kWarp + lane_index() < a.box.count) row.store(address, Role::kInput);
        fence_async_proxy();
        mbarrier_arrive(pipeline.full());
      }
    }
  }
}

}  // namespace vk::sm90
