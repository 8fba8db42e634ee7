// The host's side of the tiled kernel: it turns a plan and a call into tensor maps and arguments.
#include "device.cuh"
#include "hopper/pack.h"
#include "hopper/tiled_kernel.cuh"

namespace vk::hopper {
namespace {

int element_bytes(Math math) { return math == Math::kFloat16 || math == Math::kBfloat16 ? 2 : 4; }

// A channels-last tensor, as TMA sees it.
struct TmaTensor {
  void* data;
  Layout layout;
  CUtensorMapDataType type;
};

// The caller's own memory. TMA rounds fp32 to TF32 on the way in.
TmaTensor in_place(void* data, const Layout& layout, Math math) {
  return {data, layout, math == Math::kTf32 ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 : CU_TENSOR_MAP_DATA_TYPE_UINT16};
}

// Rows that run_pack wrote.
TmaTensor packed(void* data, int64_t images, Pair image, const TiledPlan& plan) {
  const int bytes = element_bytes(plan.math);
  const int64_t pixel = int64_t{plan.chunks} * kRowBytes / bytes;
  const Layout layout{{images, pixel, image.y, image.x}, {image.y * image.x * pixel, 1, image.x * pixel, pixel}};
  return {data, layout, bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT32};
}

void encode(CUtensorMap& map, const TmaTensor& tensor, Pixels box, bool transposed, Math math) {
  static const auto encode_tiled = driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  auto [size, stride] = tensor.layout;
  if (transposed) {
    std::swap(size.y, size.x);
    std::swap(stride.y, stride.x);
    std::swap(box.y, box.x);
  }
  const uint32_t bytes = element_bytes(math);
  const cuuint64_t sizes[] = {uint64_t(size.c), uint64_t(size.x), uint64_t(size.y), uint64_t(size.n)};
  const cuuint64_t strides[] = {uint64_t(stride.x) * bytes, uint64_t(stride.y) * bytes, uint64_t(stride.n) * bytes};
  const cuuint32_t extents[] = {kRowBytes / bytes, uint32_t(box.x), uint32_t(box.y), uint32_t(box.n)};
  const cuuint32_t steps[] = {1, 1, 1, 1};
  check(encode_tiled(&map, tensor.type, 4, tensor.data, sizes, strides, extents, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                     CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "encoding a tensor map");
}

void describe_operands(TiledArguments& a, const Problem& p, const Call& call) {
  const TiledPlan& plan = a.plan;
  const TmaTensor weight = plan.pack_weight ? packed(call.workspace, p.weight.size.n, taps_of(plan, p), plan)
                                            : in_place(call.weight, p.weight, plan.math);
  encode(a.weight_map, weight, {a.job_channels, 1, 1}, false, plan.math);
  if (plan.loader == Loader::kTma) {
    const TmaTensor input = plan.pack_input ? packed(static_cast<char*>(call.workspace) + plan.packed_input_offset,
                                                     p.input.size.n, {p.input.size.y, p.input.size.x}, plan)
                                            : in_place(call.input, p.input, plan.math);
    encode(a.input_map, input, plan.box, plan.transposed, plan.math);
  }
  a.input = source_of(call.input, p.input);
  a.box = Raster::of(plan.box);
  a.first_input = {0, -int(p.padding.y), -int(p.padding.x)};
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
  out.relu = p.relu;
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
  a.job_channels = (plan.teaming == Teaming::kChannels ? kGroups : 1) * kGroupChannels;
  a.channel_blocks = ceil_div<int64_t>(problem.output.size.c, a.job_channels);
  a.jobs = plan.tiles.n * plan.tiles.y * plan.tiles.x * a.channel_blocks;
  a.output = destination_of(plan, problem, call);
  list_taps(a, taps_of(plan, problem));
  describe_operands(a, problem, call);
  if (plan.pack_input || plan.pack_weight) run_pack(plan, problem, call);
  with_math(plan.math, [&](auto math) { launch_tiled<math.value>(a, call); });
}

}  // namespace vk::hopper
