// The host's side of the tiled kernel: it turns a plan and a call into tensor maps and arguments.
#include "sm90/pack.h"
#include "sm90/store_tma.cuh"
#include "sm90/tensor_map.cuh"
#include "sm90/tiled_kernel.cuh"

namespace vk::sm90 {
namespace {

// The math whose type the results have, or for narrow results the stage. It selects the kernel.
Math results_math(const TiledPlan& plan, const Problem& p) {
  if (!plan.mixed) return plan.math;
  return p.output_dtype == Dtype::kFloat16    ? Math::kFloat16
         : p.output_dtype == Dtype::kBfloat16 ? Math::kBfloat16
                                              : Math::kTf32;
}

// Rows that run_pack wrote.
TmaTensor packed(void* data, Dims size, const TiledPlan& plan) {
  size.c = int64_t{plan.chunks} * kRowBytes / element_bytes(plan.math);
  const int64_t row = size.x * size.c, plane = size.y * row;
  return {data, {size, {size.z * plane, 1, plane, row, size.c}}, plan.math, false};
}

void describe_weights(TiledArguments& a, const Problem& p, const Call& call) {
  const TiledPlan& plan = a.plan;
  const int row = kRowBytes / element_bytes(plan.math);
  TmaTensor weight{call.weight, p.weight, plan.math};
  if (plan.pack_weight) weight = packed(call.workspace, packed_filter(Packing::of(plan), p), plan);
  weight.layout = in_one_row(weight.layout);
  const Dims box{plan.weights_across ? kGroupChannels : a.job_channels, row, 1, 1, 1};
  weight.encode_boxes(a.weight_map, box, plan.weights_across ? kByOutputs : kByRows);
}

void describe_input(TiledArguments& a, const Problem& p, const Call& call) {
  const TiledPlan& plan = a.plan;
  const int row = kRowBytes / element_bytes(plan.math), vector = kVectorBytes / element_bytes(plan.math);
  TmaTensor input{call.input, p.input, plan.math};
  if (a.gather.entries != nullptr) input.layout.size.n = a.gather.images;
  if (plan.pack_input)
    input = packed(static_cast<char*>(call.workspace) + plan.packed_input_offset, p.input.size, plan);
  const auto encode_boxes = [&](const TmaTensor& tensor, CUtensorMap& map) {
    tensor.encode_boxes(map, {plan.box.n, row, 1, plan.box.y, plan.box.x}, plan.transposed ? kByColumns : kByRows,
                        kRowBytes, {1, 1, 1, p.stride.y, p.stride.x});
  };
  if (plan.loader == Loader::kIm2col) {
    input.encode_runs(a.input_map, a.unfolding, plan.box.x);
  } else if (plan.loader == Loader::kTma) {
    encode_boxes(input, a.input_map);
    if (p.extras.has_second) encode_boxes({call.extras.second, p.extras.second, plan.math}, a.earlier_map);
    a.earlier_frames = p.extras.second.size.z;
  } else if (plan.loader == Loader::kTranspose) {
    input.encode_boxes(a.input_map, {1, vector, 1, plan.box.y, plan.raw_box_width}, kByPlanes, 0);
  }
  a.input = source_of(call.input, p.input);
  if (plan.input_mask.y > 0) {
    a.input_mask = {static_cast<uint32_t*>(call.extras.mask), int(plan.input_mask.y), int(plan.input_mask.x),
                    plan.input_mask.y > p.input.size.y};
  }
  a.box = Raster::of(plan.box);
}

// Between the stage and a tensor of the output's size.
void describe_copies(TiledArguments& a, Math math, CUtensorMap& map, void* data, const Layout& layout) {
  const TiledPlan& plan = a.plan;
  const Pixels part = plan.part, step = plan.column_step;
  const int bytes = element_bytes(math);
  const TmaTensor tensor{data, plan.loader == Loader::kIm2col ? all_in_one_row(layout) : layout, math, false};
  if (plan.store == Store::kTmaPlanes) {
    const int swizzle_bytes = plane_swizzle(part.x * bytes) ? part.x * bytes : 0;
    tensor.encode_boxes(map, {1, kGroupChannels, 1, part.y, part.x}, kByPlanes, swizzle_bytes);
    a.output.copies = Raster::of({1, 1, 1});
    return;
  }
  const bool whole_image = plan.transposed || step.y == part.x, whole = whole_image && step.n == part.y * part.x;
  const Dims box{whole ? part.n : 1, kRowBytes / bytes, 1, whole_image ? part.y : 1, part.x};
  tensor.encode_boxes(map, box, plan.transposed ? kByColumns : kByRows);
  a.output.copies = Raster::of({int(part.n / box.n), int(part.y / box.y), int(kGroupChannels / box.c)});
}

void describe_control(TiledArguments& a, const Problem& p, const Call& call) {
  const int64_t* lists = static_cast<const int64_t*>(call.extras.control);
  if (p.extras.guarded) a.guard = call.extras.control;
  if (p.extras.gathered_from) a.gather = {lists, int(p.extras.gathered_from)}, lists += p.output.size.n;
  if (p.extras.scattered_to) a.scatter = {lists, int(p.extras.scattered_to)};
}

void describe_jobs(TiledArguments& a, const Problem& p) {
  const TiledPlan& plan = a.plan;
  a.job_channels = (plan.schedule == Schedule::kCooperativeChannels ? kGroups : 1) * kGroupChannels;
  a.channel_blocks = Divisor(ceil_div<int64_t>(p.output.size.c, a.job_channels));
  a.tiles = Raster::of(plan.tiles);
  a.jobs = a.tiles.count * a.channel_blocks.value;
  a.weights_once = !plan.pack_weight && (plan.resident || a.jobs * plan.ranks == plan.blocks);
  a.row_elements = kRowBytes / element_bytes(plan.math);
  a.depth = Divisor(p.output.size.z);
  if (plan.interleaves) {  // n then counts the runs, so that the phases vary fastest
    a.tiles = Raster::of({plan.tiles.x, plan.tiles.y, 1});
    a.plan.tile.n = plan.tile.x, a.depth = Divisor(1);
  }
  a.ranks = Divisor(plan.ranks);
  a.clusters = Divisor(plan.blocks / plan.ranks);
  a.input_slots = Divisor(plan.inputs.slots);
  a.weight_slots = Divisor(plan.weights.slots);
}

// Taps whose places in the input differ by multiples of the stride can share a load, which takes every stride-th
// pixel. At stride 1, a transposed convolution is an ordinary one that takes the taps backwards.
void list_taps(TiledArguments& a, const Problem& p) {
  const Dims walked = packed_filter(Packing::of(a.plan), p);
  const Triple filter = {walked.z, walked.y, walked.x};
  const bool backwards = p.form == Form::kTransposed;
  const auto first = [&](int64_t Triple::* axis) {
    return int(backwards ? p.padding.*axis - (filter.*axis - 1) * p.dilation.*axis : -(p.padding.*axis));
  };
  const auto period = [&](int64_t Triple::* axis) {
    return int(p.stride.*axis / std::gcd(p.stride.*axis, p.dilation.*axis));
  };
  const int period_y = period(&Triple::y), period_x = a.plan.dense ? filter.x : period(&Triple::x);
  const int rows = lesser<int>(period_y, filter.y), columns = lesser<int>(period_x, filter.x);
  for (a.loads = 0; a.loads < filter.z * rows * columns; ++a.loads) {
    const int z = a.loads / columns / rows, top = a.loads / columns % rows, left = a.loads % columns;
    a.load[a.loads] = {int(first(&Triple::z) + z * p.dilation.z), int(first(&Triple::y) + top * p.dilation.y),
                       int(first(&Triple::x) + left * p.dilation.x)};
    for (int y = top; y < filter.y; y += period_y) {
      for (int x = left; x < filter.x; x += period_x) {
        const Pixels shift{0, int((y - top) * p.dilation.y / p.stride.y), int((x - left) * p.dilation.x / p.stride.x)};
        const int index = (z * filter.y + y) * filter.x + x, last = filter.z * filter.y * filter.x - 1;
        a.tap[a.taps++] = {dot(shift, a.plan.row_step) * kRowBytes, int16_t(backwards ? last - index : index)};
      }
    }
    a.tap[a.taps - 1].last = true;
  }
  a.first_input = {0, a.load[0].y, a.load[0].x};
  a.stride = {int(p.stride.z), int(p.stride.y), int(p.stride.x)};
}

Voxel pixels_of(Dims size) { return {int(size.n), int(size.z), int(size.y), int(size.x)}; }

GeneralTargets general_targets(const Problem& p, const Call& call) {
  const Extras& extras = p.extras;
  const auto target = [&](bool present, void* data, const Layout& layout) {
    return Target<uint32_t>::of(present ? data : nullptr, layout, element_bytes(p.output_dtype));
  };
  const bool keeps = extras.keep != Keep::kNothing;
  Dims size = keeps ? extras.kept.size : p.output.size;
  if (!keeps) size.y *= p.pool, size.x *= p.pool;
  const int64_t pixel = ceil_div<int64_t>(size.c, kQuad), row = size.x * pixel, plane = size.y * row;
  return {target(true, call.output, p.output),
          target(keeps, call.extras.kept, extras.kept),
          target(extras.has_residual, call.extras.residual, extras.residual),
          target(extras.mask != Mask::kNone, call.extras.mask, {size, {size.z * plane, 1, plane, row, pixel}}),
          pixels_of(size),
          extras.keep,
          extras.mask};
}

// The accumulators take the activation unless something must come before it. A floor waits for the store if it can,
// where the values are packed and pooled. planner/sm90/tiled/stores.py plans the stage by the same rule.
bool activates_early(const TiledPlan& plan, const Problem& p) {
  if (plan.ranks > 1 || p.extras.has_residual || p.extras.keep == Keep::kBefore) return false;
  return plan.copies() || !Floors::has(p.activation);
}

// Whether the store has each pixel's values as floats, which any activation but a floor needs.
bool stores_floats(const TiledPlan& plan, const Problem& p) {
  return plan.float_stage && (p.pool == 1 || plan.store == Store::kGeneral);
}

Destination destination_of(const TiledPlan& plan, Problem p, const Call& call) {
  if (plan.stages_residual) p.extras.has_residual = false;  // it is in the sums before any store sees them
  Destination out = {};
  out.output = Target<int64_t>::of(call.output, p.output, element_bytes(p.output_dtype));
  out.dtype = p.output_dtype;
  out.channels = p.output.size.c;
  out.size = pixels_of(p.output.size);
  out.part = Raster::of({plan.part.n, plan.part.y / p.pool, plan.part.x / p.pool});
  out.unfolded = plan.loader == Loader::kIm2col;
  out.pool = p.pool == 2;
  out.epilogue = Epilogue<float>::of(p, call);
  (activates_early(plan, p) ? out.early : out.late) = p.activation;
  if (!stores_floats(plan, p)) Floors::require(out.late);
  if (plan.has_extras()) out.general = general_targets(p, call);
  out.moments = static_cast<float*>(p.extras.moments ? call.extras.mask : nullptr);
  out.line_columns = Divisor(std::max(plan.column_step.y, plan.column_step.x));
  return out;
}

}  // namespace

void run_tiled(const TiledPlan& plan, const Problem& problem, const Call& call) {
  const DeviceScope scope(call.device);
  TiledArguments a = {};
  a.plan = plan;
  describe_jobs(a, problem);
  describe_control(a, problem, call);
  Problem stored = problem;
  if (a.scatter.entries != nullptr) stored.output.size.n = a.scatter.images;
  a.output = destination_of(plan, stored, call);
  if (plan.loader == Loader::kIm2col) {
    a.unfolding = Unfolding::of(problem), a.loads = a.taps = 1, a.tap[0].last = true;
  } else {
    list_taps(a, problem);
  }
  describe_weights(a, problem, call);
  describe_input(a, problem, call);
  const Math results = results_math(plan, problem);
  if (plan.copies()) describe_copies(a, results, a.output_map, call.output, stored.output);
  if (plan.stages_residual) describe_copies(a, results, a.residual_map, call.extras.residual, problem.extras.residual);
  if (plan.pack_input || plan.pack_weight) run_pack(Packing::of(plan), problem, call);
  with_math(results, [&](auto math) { launch_tiled<math.value>(a, call); });
}

}  // namespace vk::sm90
