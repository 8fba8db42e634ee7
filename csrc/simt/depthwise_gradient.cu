// The weight gradient of depthwise and narrow-group layers, on CUDA cores.
//
// A part is one segment of one row of the filter. A thread sums one part of four channels over its share of the runs,
// and the threads of a block's other parts read the same pixels at the same time, from L1. Lanes are added up in
// shared memory, and blocks by a second kernel, both in a fixed order.
#include "simt/segments.h"

namespace vk::simt {
namespace {

template <typename T, bool kVectors, int kWidth, int kTaps>
struct DepthwiseGradient : Phases {
  static constexpr bool kAfter = true;
  static constexpr int kResidentBlocks = sizeof(T) == 2 && kVectors || kTaps * kWidth < kStrip ? 2 : 1;
  static constexpr int kInputs = kTilePixels + kTaps - 1, kValues = kQuad * kWidth * kTaps;
  using Totals = Floats[kWidth][kTaps];

  // `taps` is 0 where a column has nothing to do.
  struct Part {
    int c, input_channel, z, row, first_tap, taps;
  };

  ThreadMap thread_map;
  Geometry g;
  Divisor quads, quad_blocks;  // of one block, and the blocks that all channels need
  int parts;                   // of one block
  Divisor residues, chunks;    // a row of the filter has a segment for each pair of them
  const T *input, *gradient;
  void* weight;
  bool wide;
  float* partial_sums;  // null where one block has all runs

  VK_PORTABLE Part part_of(int column_block, int column) const {
    const int c = (quad_blocks.take(column_block) * quads.value + quads.take(column)) * kQuad;
    int index = column_block * parts + column;
    const int row = g.filters.across.take(index), residue = residues.take(index);
    const int first_tap = residue + chunks.take(index) * kTaps * g.hop, z = g.filters.depth.take(index);
    const bool exists = c < g.channels && index * kWidth < g.group_inputs && first_tap < g.along.taps;
    const int taps = exists ? lesser(g.segment_tap_step.ceiling(g.along.taps - first_tap), kTaps) : 0;
    return {c, index * kWidth, z, row, first_tap, taps};
  }

  // Stops at the run's end: a zero beyond it would turn an infinite input into NaN.
  static VK_PORTABLE void add_segment(Totals& totals, const Line<T, kVectors, kInputs>& line,
                                      const Line<T, kVectors, kTilePixels>& gradients, int length) {
    Floats inputs[kInputs];
    VK_EACH(i, kTaps - 1) inputs[i] = line.pixels[i].floats();
    VK_EACH(p, kTilePixels) {
      if (p >= length) break;
      inputs[p + kTaps - 1] = line.pixels[p + kTaps - 1].floats();
      const Floats factor = gradients.pixels[p].floats();
      VK_EACH(j, kWidth) VK_EACH(t, kTaps) VK_EACH(c, kQuad) {
        totals[j][t].at[c] += factor.at[c] * inputs[p + t].at[kWidth == 1 ? c : j];
      }
    }
  }

  VK_PORTABLE void add_runs(Totals& totals, const ThreadPlace& place, const Part& part) const {
    int inputs[kQuad], outputs[kQuad];
    VK_EACH(i, kQuad) {
      inputs[i] = (g.input_channel<kWidth>(part.c, i) + part.input_channel) * g.input_channel_stride;
      outputs[i] = lesser(part.c + i, g.channels - 1) * g.output_channel_stride;
    }
    VK_ROLLED
    for (int item = thread_map.first_item(place); item < thread_map.end_item(place); item += thread_map.lanes) {
      const Run run = g.locate(item);
      const int z = read_by(g.depth, run.z, part.z), row = read_by(g.across, run.across, part.row);
      if (!g.depth.has_input(z) || !g.across.has_input(row)) continue;
      const int first = read_by(g.along, run.along, part.first_tap), length = g.length(run);
      const int in = z * g.depth.input_stride + row * g.across.input_stride + first * g.along.input_stride;
      const int out =
          run.z * g.depth.output_stride + run.across * g.across.output_stride + run.along * g.along.output_stride;
      const Line<T, kVectors, kInputs> line(input + (run.n * g.input_image_stride + in), inputs,
                                            g.input_step.value * g.along.input_stride,
                                            g.real_inputs(first, length + part.taps - 1));
      const Line<T, kVectors, kTilePixels> gradients(gradient + (run.n * g.output_image_stride + out), outputs,
                                                     g.output_step.value * g.along.output_stride, bit_range(0, length));
      add_segment(totals, line, gradients, length);
    }
  }

  static VK_PORTABLE int read_by(const Axis& axis, int output, int tap) {
    return output * axis.up - axis.padding + tap * axis.dilation;
  }

  VK_PORTABLE void work(float* shared, int block, int thread) const {
    const ThreadPlace place = thread_map.place_of(block, thread);
    const Part part = part_of(place.column_block, place.column);
    Totals totals = {};
    if (part.taps > 0) add_runs(totals, place, part);
    VK_EACH(c, kQuad) VK_EACH(j, kWidth) VK_EACH(t, kTaps) {
      shared[thread_map.slot((c * kWidth + j) * kTaps + t, place.column, place.lane)] = totals[j][t].at[c];
    }
  }

  // A thread takes one channel of a column.
  VK_PORTABLE void after(float* shared, int block, int thread) const {
    const int column_block = thread_map.column_blocks.take(block);
    VK_ROLLED
    for (int index = thread; index < thread_map.columns.value * kQuad * kWidth; index += thread_map.threads()) {
      const int column = index / (kQuad * kWidth), value = index % (kQuad * kWidth);
      const Part part = part_of(column_block, column);
      const int c = part.c + value / kWidth, input_channel = part.input_channel + value % kWidth;
      if (c >= g.channels) continue;
      float sums[kTaps] = {};
      for (int lane = 0; lane < thread_map.lanes; ++lane) {
        VK_EACH(t, kTaps) sums[t] += shared[thread_map.slot(value * kTaps + t, column, lane)];
      }
      const int first =
          ((input_channel * g.depth.taps + part.z) * g.across.taps + part.row) * g.along.taps + part.first_tap;
      if (partial_sums) {
        float* const row = partial_sums + (int64_t{block} * g.channels + c) * g.filters.terms.value + first;
        VK_EACH(t, kTaps) if (t < part.taps) row[t * g.hop] = sums[t];
      } else {
        const int row = g.filters.channel_offset(c) + g.filters.term_offset(first);
        VK_EACH(t, kTaps)
        if (t < part.taps) Epilogue<T>::store(weight, row + t * g.hop * g.filters.along_stride, wide, sums[t]);
      }
    }
  }
};

}  // namespace

void run_depthwise_gradient(const DepthwisePlan& plan, const Problem& problem, const Call& call) {
  const Geometry g(plan, problem);
  const int quads = plan.threads.columns / plan.parts, quad_blocks = ceil_div(g.channels, quads * kQuad);
  const int residues = lesser(g.hop, g.along.taps), chunks = ceil_div(g.along.taps, g.hop * plan.segment_taps);
  const int all_parts = g.group_inputs / plan.width * g.depth.taps * g.across.taps * residues * chunks;
  const ThreadMap thread_map(plan.threads, quad_blocks * ceil_div(all_parts, plan.parts), g.runs);
  float* const partial_sums = thread_map.shares() > 1 ? static_cast<float*>(call.workspace) : nullptr;
  with_instance(plan, problem.dtype, [&]<typename T, bool kVectors, int kWidth, int kTaps>() {
    const DepthwiseGradient<T, kVectors, kWidth, kTaps> body{.thread_map = thread_map,
                                                             .g = g,
                                                             .quads = quads,
                                                             .quad_blocks = quad_blocks,
                                                             .parts = plan.parts,
                                                             .residues = residues,
                                                             .chunks = chunks,
                                                             .input = static_cast<const T*>(call.input),
                                                             .gradient = static_cast<const T*>(call.output),
                                                             .weight = call.weight,
                                                             .wide = problem.extras.wide,
                                                             .partial_sums = partial_sums};
    run_phases(body, thread_map.grid(), body.kValues * thread_map.pitch(), call);
  });
  if (!partial_sums) return;
  const Dtype stored = problem.extras.wide ? Dtype::kFloat32 : problem.dtype;
  sum_partials(g.filters, call.weight, stored, g.channels * g.filters.terms.value, thread_map.shares(), call);
}

}  // namespace vk::simt
