// One launch packs the weights and, where it is small enough to stay in L2, the input.
// A warp builds 32 rows in shared memory exactly as the loaders do, then copies them out in whole lines.
#include "common/divisor.h"
#include "common/launch.cuh"
#include "sm90/pack.h"
#include "sm90/preload.cuh"
#include "sm90/rows.cuh"
#include "sm90/tensor_map.cuh"

namespace vk::sm90 {
namespace {

constexpr int kPackWarps = 4, kPackBytes = kPackWarps * kWarp * kRowBytes + sizeof(uint64_t);  // with a barrier

struct Operand {
  Source source;
  char* packed;
  Raster pixels;
  unsigned tasks;  // one per 32 pixels and chunk
  Loader loader;
};

struct PackArguments {
  Operand operands[2];  // indexed by Role
  Divisor chunks;
  SharedPreload preload;
  const void* guard;  // may be null
};

template <Math kMath>
__device__ __forceinline__ void pack_rows(const Operand& operand, Role role, unsigned task, Divisor chunks,
                                          const void* guard, uint32_t rows) {
  const int chunk = chunks.remainder(task), first = chunks.quotient(task) * kWarp;
  const Pixels at = operand.pixels.pixel(first + lane_index());
  Row<kMath> row;
  await_previous_kernel();
  if (guard != nullptr && !is_raised(guard)) return;
  if (sizeof(Element<kMath>) > 1 && operand.loader == Loader::kGather) {
    row.template load<Loader::kGather>(operand.source, at, chunk);
  } else if (sizeof(Element<kMath>) == 4 && operand.loader == Loader::kQuads) {
    row.template load<Loader::kQuads>(operand.source, at, chunk);
  } else {
    row.template load<Loader::kPlanes>(operand.source, at, chunk);
  }
  row.store(rows + lane_index() * kRowBytes, role);
  __syncwarp();

  constexpr int kVectors = kRowBytes / kVectorBytes;
  const int vector = lane_index() % kVectors;
#pragma unroll
  for (int step = 0; step < kWarp; step += kWarp / kVectors) {
    const int r = step + lane_index() / kVectors;
    const uint4 value = load_shared(vector_address(rows + r * kRowBytes, vector));
    char* to = operand.packed + (int64_t{first + r} * chunks.value + chunk) * kRowBytes;
    if (first + r < operand.pixels.count) reinterpret_cast<uint4*>(to)[vector] = value;
  }
}

template <Math kMath>
__global__ void __launch_bounds__(kPackWarps* kWarp) pack(const __grid_constant__ PackArguments a) {
  extern __shared__ __align__(1024) char rows[][kWarp * kRowBytes];
  const int warp = warp_index();
  const uint32_t barrier = shared_address(rows[kPackWarps]);
  if (threadIdx.x == 0) mbarrier_init(barrier, 1);
  __syncthreads();
  if (warp < 2) a.preload.run(barrier, warp == 0);
  const unsigned task = blockIdx.x * kPackWarps + warp, input_tasks = a.operands[int(Role::kInput)].tasks;
  const Role role = task < input_tasks ? Role::kInput : Role::kWeight;
  const unsigned own_task = role == Role::kInput ? task : task - input_tasks;
  const Operand& operand = a.operands[int(role)];
  if (own_task < operand.tasks)
    pack_rows<kMath>(operand, role, own_task, a.chunks, a.guard, shared_address(rows[warp]));
}

// z is folded into y. The planner has checked that the strides allow it.
Operand operand_of(const void* data, Layout layout, Dims packed_size, char* packed, int chunks) {
  if (layout.size.y == 1) layout.stride.y = layout.stride.z;
  layout.size.y *= layout.size.z;
  const Raster pixels = Raster::of({int(packed_size.n), int(packed_size.z * packed_size.y), int(packed_size.x)});
  const auto [size, stride] = layout;
  const int64_t lengths = size.c | stride.n | stride.y | stride.x | reinterpret_cast<int64_t>(data) / sizeof(float);
  const Loader loader = stride.c == 1 && lengths % kQuad == 0 ? Loader::kQuads : Loader::kPlanes;
  return {source_of(data, layout), packed, pixels, unsigned(ceil_div(pixels.count, kWarp) * chunks), loader};
}

}  // namespace

void run_pack(const Packing& packing, const Problem& problem, const Call& call) {
  char* workspace = static_cast<char*>(call.workspace);
  PackArguments arguments = {};
  arguments.chunks = Divisor(packing.chunks);
  Operand &input = arguments.operands[int(Role::kInput)], &weight = arguments.operands[int(Role::kWeight)];
  if (packing.input) {
    input = operand_of(call.input, problem.input, problem.input.size, workspace + packing.input_offset, packing.chunks);
  }
  if (packing.weight) {
    weight = operand_of(call.weight, problem.weight, packed_filter(packing, problem), workspace, packing.chunks);
    if (packing.gathers) weight.loader = Loader::kGather;
  }
  const int64_t blocks = ceil_div<int64_t>(input.tasks + weight.tasks, kPackWarps);
  if (problem.extras.guarded) arguments.guard = call.extras.control;
  if (packing.weight && !arguments.guard)
    arguments.preload = SharedPreload::of(problem, call, element_bytes(packing.math), blocks);
  const LaunchShape shape{blocks, kPackWarps * kWarp, spreading_bytes(blocks, kPackBytes, call.device)};
  if (element_bytes(packing.math) == 1) return launch<pack<Math::kInt8>, Start::kOverlapped>(shape, call, arguments);
  with_math(packing.math, [&](auto math) { launch<pack<math.value>, Start::kOverlapped>(shape, call, arguments); });
}

}  // namespace vk::sm90
