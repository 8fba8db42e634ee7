// The host's side of the tiled kernel: it turns a plan and a call into tensor maps and arguments.
#include <array>

#include "device.cuh"
#include "hopper/pack.h"
#include "hopper/tiled_kernel.cuh"

namespace vk::hopper {
namespace {

int element_bytes(Math math) { return math == Math::kFloat16 || math == Math::kBfloat16 ? 2 : 4; }

// A tensor as TMA sees it.
struct TmaTensor {
  void* data;
  Layout layout;
  CUtensorMapDataType type;
};

CUtensorMapDataType plain_bits(Math math) {
  return element_bytes(math) == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT32;
}

// The caller's own memory. TMA rounds fp32 to TF32 on the way in.
TmaTensor in_place(void* data, const Layout& layout, Math math) {
  return {data, layout, math == Math::kTf32 ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 : plain_bits(math)};
}

// Rows that run_pack wrote.
TmaTensor packed(void* data, int64_t images, Pair image, const TiledPlan& plan) {
  const int64_t pixel = int64_t{plan.chunks} * kRowBytes / element_bytes(plan.math);
  const Layout layout{{images, pixel, 1, image.y, image.x}, {image.y * image.x * pixel, 1, 0, image.x * pixel, pixel}};
  return {data, layout, plain_bits(plan.math)};
}

// The order in which a box's dimensions lie in shared memory, innermost first.
using Order = std::array<int64_t Dims::*, 4>;
constexpr Order kByRows{&Dims::c, &Dims::x, &Dims::y, &Dims::n}, kByColumns{&Dims::c, &Dims::y, &Dims::x, &Dims::n},
    kByPlanes{&Dims::x, &Dims::y, &Dims::c, &Dims::n};

void encode(CUtensorMap& map, const TmaTensor& tensor, Dims box, const Order& order, Math math) {
  static const auto encode_tiled = driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  cuuint64_t sizes[4], strides[4];
  cuuint32_t extents[4], steps[4];
  for (int i = 0; i < 4; ++i) {
    sizes[i] = tensor.layout.size.*order[i];
    strides[i] = tensor.layout.stride.*order[i] * element_bytes(math);
    extents[i] = box.*order[i];
    steps[i] = 1;
  }
  const auto swizzle = order == kByPlanes ? CU_TENSOR_MAP_SWIZZLE_NONE : CU_TENSOR_MAP_SWIZZLE_128B;
  check(
      encode_tiled(&map, tensor.type, 4, tensor.data, sizes, strides + 1, extents, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                   swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
      "encoding a tensor map");
}

void describe_operands(TiledArguments& a, const Problem& p, const Call& call) {
  const TiledPlan& plan = a.plan;
  const int row = kRowBytes / element_bytes(plan.math), vector = kVectorBytes / element_bytes(plan.math);
  const TmaTensor weight = plan.pack_weight ? packed(call.workspace, p.weight.size.n, taps_of(plan, p), plan)
                                            : in_place(call.weight, p.weight, plan.math);
  const TmaTensor input = plan.pack_input ? packed(static_cast<char*>(call.workspace) + plan.packed_input_offset,
                                                   p.input.size.n, {p.input.size.y, p.input.size.x}, plan)
                                          : in_place(call.input, p.input, plan.math);
  encode(a.weight_map, weight, {a.job_channels, row, 1, 1, 1}, kByRows, plan.math);
  if (plan.loader == Loader::kTma) {
    const Dims box{plan.box.n, row, 1, plan.box.y, plan.box.x};
    encode(a.input_map, input, box, plan.transposed ? kByColumns : kByRows, plan.math);
  } else if (plan.loader == Loader::kTranspose) {
    encode(a.input_map, input, {1, vector, 1, plan.box.y, plan.slab_width}, kByPlanes, plan.math);
  }
  a.input = source_of(call.input, p.input);
  a.box = Raster::of(plan.box);
  a.first_input = {0, -int(p.padding.y), -int(p.padding.x)};
}

void describe_jobs(TiledArguments& a, const Problem& p) {
  const TiledPlan& plan = a.plan;
  a.job_channels = (plan.teaming == Teaming::kChannels ? kGroups : 1) * kGroupChannels;
  a.channel_blocks = Divisor::of(ceil_div<int64_t>(p.output.size.c, a.job_channels));
  a.tiles = Raster::of(plan.tiles);
  a.jobs = a.tiles.count * a.channel_blocks.value;
  a.ranks = Divisor::of(plan.ranks);
  a.clusters = Divisor::of(plan.blocks / plan.ranks);
  a.input_slots = Divisor::of(plan.inputs.slots);
  a.weight_slots = Divisor::of(plan.weights.slots);
}

void list_taps(TiledArguments& a, Pair filter) {
  for (int y = 0; y < filter.y; ++y) {
    for (int x = 0; x < filter.x / a.plan.shifts; ++x) {
      a.tap[a.taps++] = {y, x, dot({0, y, x}, a.plan.row_step) * kRowBytes};
    }
  }
}

Destination destination_of(const TiledPlan& plan, const Problem& p, const Call& call) {
  const auto [size, stride] = p.output;
  Destination out;
  out.data = call.output;
  out.stride_n = stride.n, out.stride_c = stride.c, out.stride_y = stride.y, out.stride_x = stride.x;
  out.channels = size.c;
  out.size = {int(size.n), int(size.y), int(size.x)};
  out.part = Raster::of({plan.part.n, plan.part.y / p.pool, plan.part.x / p.pool});
  out.vectors = stride.c == 1 && size.c * element_bytes(plan.math) % kVectorBytes == 0;
  out.relu = p.relu();
  out.pool = p.pool == 2;
  out.bias = call.bias;
  out.bias_stride = p.bias_stride;
  return out;
}

}  // namespace

void run_tiled(const TiledPlan& plan, const Problem& problem, const Call& call) {
  const DeviceScope scope(call.device);
  TiledArguments a = {};
  a.plan = plan;
  describe_jobs(a, problem);
  a.output = destination_of(plan, problem, call);
  list_taps(a, taps_of(plan, problem));
  describe_operands(a, problem, call);
  if (plan.pack_input || plan.pack_weight) run_pack(plan, problem, call);
  with_math(plan.math, [&](auto math) { launch_tiled<math.value>(a, call); });
}

}  // namespace vk::hopper
