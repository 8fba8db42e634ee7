// The tiled kernel: a persistent implicit GEMM for convolutions, their input gradients and linear layers.
//
// Warps 0 to 7 are two warpgroups that multiply and store, warp 8 streams the weights, and the rest load
// the input. The build compiles this file once per kind of math that has a type of results, named by VK_MATH.

#include "common/launch.cuh"
#include "sm90/loaders.cuh"
#include "sm90/mainloop.cuh"
#include "sm90/moments.cuh"
#include "sm90/residual.cuh"
#include "sm90/store_general.cuh"
#include "sm90/store_packed.cuh"
#include "sm90/store_plain.cuh"
#include "sm90/store_tma.cuh"
#include "sm90/tiled_kernel.cuh"
#include "sm90/transpose.cuh"

namespace vk::sm90 {
namespace {

constexpr int kWeightWarp = kGroups * kGroupWarps, kFirstInputWarp = kWeightWarp + 1;

// A block has three input warps or seven. Its threads start with equal shares of the registers, and the producers
// then give up what the multiplying warpgroups take.
constexpr int kFewInputWarps = 3, kManyInputWarps = 7;

enum class Variant {
  // Each main loop runs straight on into an epilogue of its own, since a small layer would feel every jump to cold
  // code.
  kFloors,
  // It has every activation, in one epilogue that all widths share.
  kActivations,
  // The same, but the plan names the operands' math, and only TMA loads. It also has guards and lists of images.
  kMixed,
};

VK_PORTABLE constexpr int group_registers(int input_warps, Variant variant) {
  return variant == Variant::kMixed ? 224 : input_warps == kManyInputWarps ? 168 : 176;
}
VK_PORTABLE constexpr int producer_registers(int input_warps, Variant variant) {
  return variant == Variant::kMixed ? 56 : input_warps == kManyInputWarps ? 88 : 152;
}

constexpr int threads_for(int input_warps) { return (kFirstInputWarp + input_warps) * kWarp; }

// Named barriers; 0 is __syncthreads. All but the last come in pairs, one for each warpgroup.
enum NamedBarrier { kMultiplyTurn = 1, kWithinGroup = 3, kBothGroups = 5 };

// Where the barriers lie that follow those of the two pipelines.
constexpr int kStageFreeOffset = 2 * kPipelineBarrierBytes, kResidualOffset = kStageFreeOffset + kBarrierBytes;
constexpr int kRawBoxOffset = kResidualOffset + kGroups * ResidualStage::kBarriers * kBarrierBytes;

// The values of wgmma's N that a kernel has. The planner lists the same ones.
template <int... kColumns>
struct Widths {
  static constexpr int kWidest = std::max({kColumns...});

  // Calls `action` with the width as a compile-time constant.
  template <typename Action>
  static __device__ __forceinline__ void with(int columns, const Action& action) {
    if (!((columns == kColumns && (action(std::integral_constant<int, kColumns>{}), true)) || ...)) __trap();
  }
};

// Full fp32 has two sets of accumulators, and ptxas takes no wgmma wider than 200 in a kernel of 128 registers.
template <Math kMath, int kInputWarps>
using WidthsOf =
    std::conditional_t<kMath == Math::kSplit, Widths<32, 56, 64, 104, 112, 128>,
                       std::conditional_t<kInputWarps == kManyInputWarps, Widths<64, 104, 112, 128, 160, 192, 200>,
                                          Widths<32, 56, 64, 104, 112, 128, 160, 192, 200, 216, 224, 240, 256>>>;

using MixedWidths = Widths<64, 128, 160, 192, 224, 256>;

// TMA needs only one of the three input warps, and the others then bring the residual.
template <Math kMath, int kInputWarps, Variant kVariant>
constexpr bool kMayStageResidual =
    kVariant == Variant::kMixed ||
    (sizeof(Element<kMath>) == 2 && kInputWarps == kFewInputWarps && kVariant == Variant::kFloors);

// One of the two warpgroups that multiply and store.
template <Math kMath, int kInputWarps, Variant kVariant>
struct Group {
  static constexpr bool kMixed = kVariant == Variant::kMixed;
  using T = Element<kMath>;
  using List = std::conditional_t<kVariant == Variant::kFloors, Floors, Activations>;
  using Columns = std::conditional_t<kMixed, MixedWidths, WidthsOf<kMath, kInputWarps>>;
  const TileScheduler& s;
  const TiledPlan& plan;
  Pipeline inputs, weights;
  uint32_t buffer, stage_free;  // the stage, and the barrier that passes it on if both warpgroups use it
  int group;

  __device__ __forceinline__ bool ping_pong() const { return plan.schedule == Schedule::kPingPong; }

  __device__ __forceinline__ bool stages_residual() const {
    return kMayStageResidual<kMath, kInputWarps, kVariant> && plan.stages_residual;
  }
  __device__ __forceinline__ ResidualStage residual() const {
    return {stage_free - kStageFreeOffset + kResidualOffset, group};
  }

  __device__ __forceinline__ void run() const {
    const int first = s.first_job(group);
    if (first >= s.jobs) return;
    Job part = s.part(first, group);
    uint32_t rounds = first > 0 ? s.rounds(0) : 0;  // of the block's earlier jobs
    await_previous_kernel();
    for (int job = first; job < s.jobs; job += s.job_step(), part = s.part(job, group)) {
      run_job(job, part, rounds);
      rounds += s.rounds(job) + (ping_pong() ? s.rounds(job + 1) : 0);
    }
    await_stores_read();
  }

  __device__ __forceinline__ Turn multiply_turn(int job) const {
    return {kMultiplyTurn, group, ping_pong() && job > 0, ping_pong() && job + 1 < s.jobs};
  }

  __device__ __forceinline__ bool floats() const { return sizeof(T) == 4 || plan.float_stage; }

  __device__ __forceinline__ void run_job(int job, const Job& part, uint32_t first_round) const {
    if (plan.has_extras() && s.rank == 0) GeneralStore<T, List>(s.anew(), part, buffer).prefetch();
    const ChannelTerms<T> channels(s, part.channel);
    if constexpr (kVariant == Variant::kFloors) {
      const TapWalk<kMath> walk(s, job, first_round, group, inputs, weights);
      Columns::with(plan.columns, [&](auto columns) {
        float sums[columns.value / 2] = {};
        accumulate_job(sums, walk, multiply_turn(job));
        fill_stage(sums, columns.value, channels, job, part);
      });
    } else {
      float widest[Columns::kWidest / 2];
      if (kMixed && plan.math != kMath) {
        if constexpr (kMixed) accumulate_mixed(widest, job, first_round);
      } else {
        accumulate<kMath>(widest, job, first_round);
      }
      fill_stage(widest, plan.columns, channels, job, part);
    }
    if (plan.copies() || stages_residual()) fence_async_proxy();
    plan.ranks > 1 ? cluster_sync() : named_sync(kWithinGroup + group, kWarpgroup);
    store(job, kMixed ? s.scattered(part) : part);
  }

  template <Math kOperands, int kCount>
  __device__ __forceinline__ void accumulate(float (&widest)[kCount], int job, uint32_t first_round) const {
    const TapWalk<kOperands> walk(s, job, first_round, group, inputs, weights);
    Columns::with(plan.columns, [&](auto columns) {
      float sums[columns.value / 2] = {};
      accumulate_job(sums, walk, multiply_turn(job));
      VK_EACH(i, kCount) widest[i] = i < columns.value / 2 ? sums[i] : 0;
    });
  }

  // Any results may come from narrow operands, and floats from fp16 too.
  template <int kCount>
  __device__ __forceinline__ void accumulate_mixed(float (&widest)[kCount], int job, uint32_t first_round) const {
    if constexpr (sizeof(T) == 4) {
      if (plan.math == Math::kFloat16) return accumulate<Math::kFloat16>(widest, job, first_round);
    }
    if (plan.math == Math::kFloat8) return accumulate<Math::kFloat8>(widest, job, first_round);
    accumulate<Math::kInt8>(widest, job, first_round);
  }

  template <int kCount>
  __device__ __forceinline__ void fill_stage(float (&sums)[kCount], int columns, const ChannelTerms<T>& channels,
                                             int job, const Job& part) const {
    if constexpr (kMayStageResidual<kMath, kInputWarps, kVariant>) {
      if (__builtin_expect(plan.stages_residual, false)) {
        residual().await_filled(ping_pong() ? job / kGroups : job);
        return channels.stage_over_residual(s.a.output, part.channel, sums, columns, buffer);
      }
    }
    channels.template apply<List>(s.a, part.channel, sums, columns);
    await_stage(job);
    if (plan.store == Store::kTmaPlanes) return stage_planes<T>(sums, plan.part.x, buffer);
    if (floats()) return stage<float>(sums, columns, plan.copies(), buffer);
    stage<T>(sums, columns, plan.copies(), buffer);
  }

  __device__ __forceinline__ void store(int job, const Job& part) const {
    if (plan.copies()) {
      if (threadIdx.x % kWarpgroup < kWarp && !stages_residual()) copy_stage<T>(s, part, buffer);
      if (plan.stages.slots == 1) await_stores_read();
    } else if (plan.store == Store::kGeneral) {
      GeneralStore<T, List>(s.anew(), part, buffer).run();
    } else if (plan.store == Store::kPacked) {
      PackedStore<T, List>(s.anew(), part, buffer).run();
    } else if (kMixed && sizeof(T) == 4 && s.a.output.dtype != Dtype::kFloat32) {
      if constexpr (kMixed && sizeof(T) == 4) store_narrow(part);
    } else if (floats()) {
      PlainStore<float, T, List>(s, part, buffer).run();
    } else {
      PlainStore<T, T, List>(s, part, buffer).run();
    }
    __syncwarp();
    if (kVariant != Variant::kActivations && s.a.output.moments != nullptr) {
      Moments<T>(s.anew(), part, buffer).run(s.anew().part_number(job, group));
    }
    if (plan.ranks > 1) cluster_meet();  // no block may exit while another reads its stage
    if (plan.stages.slots == 1) mbarrier_arrive(stage_free);
    if (stages_residual()) residual().release();
  }

  __device__ __forceinline__ void store_narrow(const Job& part) const {
    if (s.a.output.dtype == Dtype::kFloat8) return PlainStore<float, Float8, Floors>(s, part, buffer).run();
    PlainStore<float, Int8, Floors>(s, part, buffer).run();
  }

  // Waits until nobody reads the stage. A block of a cluster has one job, and its stages lie over the pipelines.
  __device__ __forceinline__ void await_stage(int job) const {
    if (plan.ranks > 1 && !ping_pong()) return named_sync(kBothGroups, kGroups * kWarpgroup);
    await_stores_read();
    named_sync(kWithinGroup + group, kWarpgroup);
    const int earlier_uses = ping_pong() ? job : kGroups * job + group;
    if (plan.stages.slots == 1 && earlier_uses > 0) mbarrier_wait(stage_free, (earlier_uses - 1) % 2);
  }
};

// A block of a full grid starts only as the previous kernel's ends, so it asks for these before anything else.
__device__ __forceinline__ void prefetch_tensor_maps(const TiledArguments& a) {
  const Loader loader = a.plan.loader;
  prefetch_tensor_map(a.weight_map);
  if (loader == Loader::kTma || loader == Loader::kIm2col || loader == Loader::kTranspose)
    prefetch_tensor_map(a.input_map);
  if (a.plan.stages_residual) prefetch_tensor_map(a.residual_map);
  if (a.plan.copies()) prefetch_tensor_map(a.output_map);
}

template <Math kMath>
__device__ __forceinline__ int producers_per_slot(const TiledArguments& a) {
  if (a.plan.loader == Loader::kTma || a.plan.loader == Loader::kIm2col) return 1;
  return kWarp * (a.plan.loader == Loader::kTranspose ? kRawBoxesPerChunk<kMath> : bundles_per_slot(a));
}

template <Math kMath>
__device__ __forceinline__ void convert_with_loader(const TileScheduler& s, Pipeline inputs, int warp) {
  if (s.a.plan.loader == Loader::kGather) return convert_inputs<kMath, Loader::kGather>(s, inputs, warp);
  if (s.a.input_mask.mask != nullptr) {
    if (s.a.plan.loader == Loader::kQuads) return convert_inputs<kMath, Loader::kQuads, true>(s, inputs, warp);
    return convert_inputs<kMath, Loader::kPlanes, true>(s, inputs, warp);
  }
  if constexpr (kMath == Math::kSplit) {
    if (s.a.plan.loader == Loader::kQuads) return convert_inputs<kMath, Loader::kQuads>(s, inputs, warp);
  }
  convert_inputs<kMath, Loader::kPlanes>(s, inputs, warp);
}

template <Math kMath, int kInputWarps, Variant kVariant>
__global__ void __launch_bounds__(threads_for(kInputWarps), 1) tiled(const __grid_constant__ TiledArguments a) {
  extern __shared__ __align__(1024) char memory[];
  const TiledPlan& plan = a.plan;
  const uint32_t shared = shared_address(memory), barriers = shared + plan.barrier_offset;
  const Pipeline inputs(plan.inputs, shared, barriers), weights(plan.weights, shared, barriers + kPipelineBarrierBytes);
  const int warp = warp_index(), readers = (plan.schedule == Schedule::kPingPong ? 1 : kGroups) * kGroupWarps;
  if (threadIdx.x == kWeightWarp * kWarp) prefetch_tensor_maps(a);
  if (warp == 0) inputs.initialize(producers_per_slot<kMath>(a), readers);
  if (warp == 1) weights.initialize(1, readers);
  const uint32_t stage_free = barriers + kStageFreeOffset, raw_box_barriers = barriers + kRawBoxOffset;
  if (warp == 2 && lane_index() < plan.raw_boxes.slots)
    mbarrier_init(raw_box_barriers + lane_index() * kBarrierBytes, 1);
  if (warp == 3 && lane_index() == 0) mbarrier_init(stage_free, kWarpgroup);
  if (warp == 4 && lane_index() < kGroups) ResidualStage(barriers + kResidualOffset, lane_index()).initialize();
  const TileScheduler s(a);
  fence_async_proxy();
  __syncthreads();
  constexpr bool kMixed = kVariant == Variant::kMixed;
  if (kMixed && a.guard != nullptr) {
    await_previous_kernel();
    if (!is_raised(a.guard)) return;
  }

  const auto stage_of = [&](int group) {
    return shared + plan.stages.offset + (plan.stages.slots > 1 ? group : 0) * plan.stages.slot_bytes;
  };
  constexpr bool kMovesRegisters = kInputWarps == kManyInputWarps || kVariant != Variant::kFloors;
  if (warp < kWeightWarp) {
    if constexpr (kMovesRegisters) grow_registers<group_registers(kInputWarps, kVariant)>();
    const int group = warp / kGroupWarps;
    Group<kMath, kInputWarps, kVariant>{s, plan, inputs, weights, stage_of(group), stage_free, group}.run();
  } else {
    if constexpr (kMovesRegisters) shrink_registers<producer_registers(kInputWarps, kVariant)>();
    // The first read of each line of the arguments misses the constant cache, and the first loads would wait for it.
    const int row_elements = kMixed ? a.row_elements : kRowBytes / sizeof(Element<kMath>);
    if (warp == kWeightWarp) {
      if (lane_index() == 0) copy_weights(s, weights, row_elements);
    } else if (kMayStageResidual<kMath, kInputWarps, kVariant> && plan.stages_residual && warp > kFirstInputWarp) {
      const int group = warp - kFirstInputWarp - 1;
      ResidualStage(barriers + kResidualOffset, group).serve<Element<kMath>, kMixed>(s, group, stage_of(group));
    } else if (plan.loader == Loader::kTma) {
      if (threadIdx.x == kFirstInputWarp * kWarp) copy_inputs<kMixed>(s, inputs, row_elements);
    } else if (kInputWarps == kFewInputWarps && plan.loader == Loader::kIm2col) {
      if (threadIdx.x == kFirstInputWarp * kWarp) copy_unfolded(s, inputs, row_elements);
    } else if constexpr (!kMixed) {
      if (kInputWarps == kTransposeWarps && plan.loader == Loader::kTranspose) {
        Transposer<kMath>(s, shared, raw_box_barriers, warp - kFirstInputWarp).run(inputs);
      } else {
        convert_with_loader<kMath>(s, inputs, warp - kFirstInputWarp);
      }
    }
  }
}

template <Math kMath, int kInputWarps>
void launch_with(const TiledArguments& arguments, const Call& call) {
  const TiledPlan& plan = arguments.plan;
  const LaunchShape shape{plan.blocks, threads_for(kInputWarps), plan.shared_bytes, plan.ranks};
  if constexpr (kInputWarps == kFewInputWarps && kMath != Math::kSplit) {
    if (plan.mixed)
      return launch<tiled<kMath, kInputWarps, Variant::kMixed>, Start::kOverlapped>(shape, call, arguments);
  }
  if (Floors::has(arguments.output.epilogue.activation)) {
    return launch<tiled<kMath, kInputWarps, Variant::kFloors>, Start::kOverlapped>(shape, call, arguments);
  }
  launch<tiled<kMath, kInputWarps, Variant::kActivations>, Start::kOverlapped>(shape, call, arguments);
}

}  // namespace

template <Math kMath>
void launch_tiled(const TiledArguments& arguments, const Call& call) {
  if (arguments.plan.input_warps == kManyInputWarps) return launch_with<kMath, kManyInputWarps>(arguments, call);
  launch_with<kMath, kFewInputWarps>(arguments, call);
}

template void launch_tiled<Math::VK_MATH>(const TiledArguments&, const Call&);

}  // namespace vk::sm90
