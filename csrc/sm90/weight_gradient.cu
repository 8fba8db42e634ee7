// Describes a weight gradient to its kernel. weight_gradient.cuh explains the method.
#include "sm90/reduce_splits.h"
#include "sm90/weight_gradient.cuh"

namespace vk::sm90 {
namespace {

void describe_loads(WeightGradientArguments& a, const Problem& p, const Call& call) {
  const Dims size = p.output.size;
  const Math math = a.plan.math;
  const int rows = a.plan.tile_rows, side = kRowBytes / element_bytes(math);
  const TmaTensor input{call.input, p.input, math};
  a.unfolding = Unfolding::of(p);
  a.pixels = rows ? rows * kTileWidth : side;
  a.input_offset = a.block_outputs / side * a.pixels * kRowBytes * (math == Math::kSplit ? 2 : 1);
  if (rows) {
    a.tiles = Raster::of({int(size.n * size.z), ceil_div(a.height, rows), ceil_div<int>(size.x, kTileWidth)});
    input.encode_boxes(a.input_map, {1, side, 1, rows + kHalo, kTileWidth + kHalo}, kByRows);
    TmaTensor{call.output, p.output, math}.encode_boxes(a.gradient_map, {1, side, 1, rows, kTileWidth}, kByRows);
  } else {
    a.tiles = Raster::of({1, 1, ceil_div(a.unfolding.pixels(), side)});
    input.encode_runs(a.input_map, a.unfolding, side / a.cluster.rows);
    TmaTensor{call.output, all_in_one_row(p.output), math}.encode_matrix(a.gradient_map, side, side / a.cluster.columns,
                                                                         kRowBytes);
  }
  a.split_loads = a.tiles.count / a.plan.splits, a.longer_splits = a.tiles.count % a.plan.splits;
}

void describe_jobs(WeightGradientArguments& a, const Problem& p, const Call& call) {
  const WeightGradientPlan& plan = a.plan;
  const Layout weight = in_one_row(p.weight);
  a.outputs = weight.size.n, a.inputs = weight.size.c, a.height = p.output.size.y;
  a.taps = Divisor(weight.size.x);
  a.block_outputs = plan.outputs * (plan.share_outputs ? 1 : plan.groups);
  a.block_units = plan.units * (plan.share_outputs ? plan.groups : 1);
  a.cluster = Multicast::of(plan.gradient_readers, plan.input_readers);
  a.unit_blocks = Divisor(ceil_div<int>(weight.size.x * ceil_div(a.inputs, kUnit), a.block_units) / a.cluster.columns);
  a.jobs = Divisor(a.unit_blocks.value * (ceil_div(a.outputs, a.block_outputs) / a.cluster.rows));
  a.result = plan.through_workspace ? call.workspace : call.weight;
  a.float_result = plan.through_workspace || p.extras.wide;
  a.stride_tap = plan.through_workspace ? a.inputs : weight.stride.x;
  a.stride_output = plan.through_workspace ? weight.size.x * a.inputs : weight.stride.n;
  a.stride_split = a.outputs * a.stride_output + (call.bias ? a.outputs : 0);
  a.bias_result = call.bias;
  if (call.bias && plan.through_workspace) a.bias_result = static_cast<float*>(a.result) + a.outputs * a.stride_output;
  a.float_bias = plan.through_workspace || p.extras.float_channels;
}

}  // namespace

void run_weight_gradient(const WeightGradientPlan& plan, const Problem& problem, const Call& call) {
  const DeviceScope scope(call.device);
  WeightGradientArguments a = {};
  a.plan = plan;
  describe_jobs(a, problem, call);
  describe_loads(a, problem, call);
  element_bytes(plan.math) == 2 ? launch_16_bits(a, call) : launch_32_bits(a, call);
  if (plan.through_workspace) run_reduce_splits(plan, problem, call);
}

}  // namespace vk::sm90
