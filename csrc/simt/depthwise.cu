// Depthwise and narrow-group layers, forward and transposed, on CUDA cores.
//
// A block keeps the filters of its channels in shared memory, as floats. Inputs go straight to registers, one segment
// at a time, and L1 serves the rows that neighbouring threads share.
#include "simt/segments.h"

namespace vk::simt {
namespace {

template <typename T, bool kVectors, int kWidth, int kTaps>
struct Depthwise : Phases {
  static constexpr bool kBefore = true;
  static constexpr int kResidentBlocks = kVectors || kTaps * kWidth < kStrip ? 2 : 1;
  static constexpr int kInputs = kTilePixels + kTaps - 1;
  static constexpr Access kAccess = kVectors ? Access::kChannels : Access::kElements;

  ThreadMap thread_map;
  Geometry g;
  TileEpilogue<T> epilogue;
  int64_t residual_image_stride;
  int residual_channel_stride;
  const T *input, *weight;

  VK_PORTABLE int quads() const { return thread_map.columns.value; }
  VK_PORTABLE int pitch() const { return g.filters.terms.value | 1; }  // odd, so that quads lie in different banks
  VK_PORTABLE int factors_offset() const { return quads() * pitch() * kQuad; }
  VK_PORTABLE int filter_taps() const { return g.depth.taps * g.across.taps * g.along.taps; }

  VK_PORTABLE void before(float* shared, int block, int thread) const {
    constexpr int kInFlight = kTaps / 2 + kWidth / 2;
    const int first = thread_map.column_blocks.take(block) * quads() * kQuad, count = quads() * g.filters.terms.value;
    const int threads = thread_map.threads();
    VK_ROLLED
    for (int slot = thread; slot < count; slot += kInFlight * threads) {
      T loaded[kInFlight][kQuad];
      int places[kInFlight];
      VK_EACH(i, kInFlight) {
        int quad = slot + i * threads < count ? slot + i * threads : slot;
        const int term = g.filters.terms.take(quad);
        const T* const taps = weight + g.filters.term_offset(term);
        VK_EACH(c, kQuad)
        loaded[i][c] = taps[g.filters.channel_offset(lesser(first + quad * kQuad + c, g.channels - 1))];
        places[i] = quad * pitch() + term;
      }
      VK_EACH(i, kInFlight) {
        Floats values;
        VK_EACH(c, kQuad) values.at[c] = static_cast<float>(loaded[i][c]);
        reinterpret_cast<Floats*>(shared)[places[i]] = values;
      }
    }
    epilogue.stage(reinterpret_cast<Factors*>(shared + factors_offset()), first, quads() * kQuad, g.channels, thread,
                   threads);
  }

  VK_PORTABLE void add_segment(Tile<>& sums, const Line<T, kVectors, kInputs>& line, const Floats* weights,
                               int taps) const {
    Floats inputs[kInputs];
    VK_EACH(i, kTilePixels - 1) inputs[i] = line.pixels[i].floats();
    VK_EACH(t, kTaps) {
      if (t > 0 && t >= taps) break;
      inputs[kTilePixels - 1 + t] = line.pixels[kTilePixels - 1 + t].floats();
      VK_EACH(j, kWidth) {
        const Floats factor = weights[t * g.segment_tap_step.value + j * filter_taps()];
        VK_EACH(p, kTilePixels) VK_EACH(c, kQuad) {
          sums.pixel[p].at[c] += factor.at[c] * inputs[p + t].at[kWidth == 1 ? c : j];
        }
      }
    }
  }

  // The segments that start at `start` in every row of one slice of the filter.
  VK_PORTABLE void add_rows(Tile<>& sums, const T* slice, const int (&channels)[kQuad], const Floats* weights,
                            Reach rows, Reach start) const {
    const int taps = lesser(g.segment_tap_step.ceiling(g.along.taps - start.tap), kTaps);
    const uint32_t valid = g.real_inputs(start.pixel, kTilePixels + taps - 1);
    VK_ROLLED
    for (Reach row = rows; row.tap < g.across.taps;
         row.tap += g.across.tap_step.value, row.pixel += g.across.pixel_step) {
      if (!g.across.has_input(row.pixel)) continue;
      const T* const first = stepped(slice, 1, row.pixel * g.across.input_stride + start.pixel * g.along.input_stride);
      const Line<T, kVectors, kInputs> line(first, channels, g.input_step.value * g.along.input_stride, valid);
      const Floats* const first_tap = weights + row.tap * g.along.taps + start.tap;
      // A whole segment has no branch between its taps, so that their weights are fetched ahead.
      if (kWidth == 1 && taps == kTaps) {
        add_segment(sums, line, first_tap, kTaps);
      } else {
        add_segment(sums, line, first_tap, kWidth == 1 ? lesser(taps, kTaps - 1) : taps);
      }
    }
  }

  VK_PORTABLE void add_slice(Tile<>& sums, const T* slice, const int (&channels)[kQuad], const Floats* weights,
                             Reach rows, Reach columns) const {
    VK_ROLLED
    for (int residue = 0; residue < g.hop && columns.tap < g.along.taps; ++residue) {
      VK_ROLLED
      for (Reach start = columns; start.tap < g.along.taps;) {
        add_rows(sums, slice, channels, weights, rows, start);
        start.tap += kTaps * g.segment_tap_step.value, start.pixel += kTaps * g.input_step.value;
      }
      columns.tap += g.along.tap_step.value, columns.pixel += g.along.pixel_step;
    }
  }

  VK_PORTABLE Tile<> convolve(const Run& run, const int (&channels)[kQuad], const Floats* weights) const {
    const Reach slices = g.depth.reach(run.z), rows = g.across.reach(run.across), columns = g.along.reach(run.along);
    const T* const image = input + run.n * g.input_image_stride;
    Tile<> sums{};
    VK_ROLLED
    for (int j = 0; j < (kVectors && kWidth == 1 ? 1 : g.group_inputs); j += kWidth) {
      VK_ROLLED
      for (Reach z = slices; z.tap < g.depth.taps; z.tap += g.depth.tap_step.value, z.pixel += g.depth.pixel_step) {
        if (!g.depth.has_input(z.pixel)) continue;
        add_slice(sums, image + (j * g.input_channel_stride + z.pixel * g.depth.input_stride), channels,
                  weights + (j * g.depth.taps + z.tap) * g.across.taps * g.along.taps, rows, columns);
      }
    }
    return sums;
  }

  VK_PORTABLE Spots spots(const Run& run, int c, int64_t image_stride, int channel_stride, int Axis::* stride) const {
    const int within = run.z * g.depth.*stride + run.across * g.across.*stride + run.along * g.along.*stride;
    const int step = g.output_step.value * g.along.*stride;
    return {run.n * image_stride + (c * channel_stride + within),
            step,
            kStrip * step,
            channel_stride,
            bit_range(0, g.length(run)),
            g.channels - c};
  }

  VK_PORTABLE void work(float* shared, int block, int thread) const {
    const ThreadPlace place = thread_map.place_of(block, thread);
    const int c = (place.column_block * quads() + place.column) * kQuad;
    if (c >= g.channels) return;
    const Factors& factors = reinterpret_cast<const Factors*>(shared + factors_offset())[place.column];
    int channels[kQuad];
    VK_EACH(i, kQuad) channels[i] = g.input_channel<kWidth>(c, i) * g.input_channel_stride;
    VK_ROLLED
    for (int item = thread_map.first_item(place); item < thread_map.end_item(place); item += thread_map.lanes) {
      const Run run = g.locate(item);
      if (run.along >= g.along.outputs) continue;
      Tile<> tile = convolve(run, channels, reinterpret_cast<const Floats*>(shared) + place.column * pitch());
      epilogue.scale(tile, factors);
      if (epilogue.residuals) {
        const Spots residual = spots(run, c, residual_image_stride, residual_channel_stride, &Axis::residual_stride);
        epilogue.add_residual(tile, residual, kAccess);
      }
      epilogue.activate(tile, factors);
      const Spots output = spots(run, c, g.output_image_stride, g.output_channel_stride, &Axis::output_stride);
      epilogue.store(epilogue.outputs, output, kAccess, tile);
    }
  }
};

}  // namespace

void run_depthwise(const DepthwisePlan& plan, const Problem& problem, const Call& call) {
  const Geometry geometry(plan, problem);
  const ThreadMap thread_map(plan.threads, ceil_div(geometry.channels, plan.threads.columns * kQuad), geometry.runs);
  with_instance(plan, problem.dtype, [&]<typename T, bool kVectors, int kWidth, int kTaps>() {
    const Depthwise<T, kVectors, kWidth, kTaps> body{{},
                                                     thread_map,
                                                     geometry,
                                                     {Epilogue<T>::of(problem, call)},
                                                     problem.extras.residual.stride.n,
                                                     static_cast<int>(problem.extras.residual.stride.c),
                                                     static_cast<const T*>(call.input),
                                                     static_cast<const T*>(call.weight)};
    const int shared_floats = body.factors_offset() + body.quads() * kFactorFloats;
    run_phases(body, thread_map.grid(), shared_floats, call);
  });
}

}  // namespace vk::simt
