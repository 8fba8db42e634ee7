// The plans of the kernels that use no tensor cores. vggkernels/planner/simt makes them.
#pragma once

#include "common/problem.h"

namespace vk::simt {

// How threads share the work. A column is four channels, or in a weight gradient some taps of four channels.
// A block has `columns` × `lanes` threads. Each keeps its column, and the lanes take turns at the items.
struct ThreadGroup {
  int columns, lanes;
  int adjacent_lanes;  // how many lanes of one column are neighbours in a warp
  int rounds;          // items for each thread
};

// How a thread reaches its tile of a tensor.
enum class Access {
  kElements,  // one at a time
  kChannels,  // four adjacent channels at a time
  kPixels,    // four adjacent pixels at a time
};

// The epilogue alone, over sums that lie in the problem's input.
struct DirectPointwisePlan {
  bool float_input;   // although the operands have 16 bits
  bool channel_sums;  // call.bias receives the sum of each channel of the output, which may be null if it equals the
                      // input
};

// A tensor's pixels as the pointwise pass walks them: axes that all tensors store without gaps are merged into x.
struct View {
  Dims stride;
  Access access;
};

struct PointwisePlan : DirectPointwisePlan {
  ThreadGroup threads;
  Dims size;  // of the pixels before pooling or after un-pooling, merged
  View input, output, residual, kept;
  Dims mask_stride;
};

struct DepthwisePlan {
  ThreadGroup threads;
  bool vectors;      // every tensor of pixels has Access::kChannels
  int width;         // 4 where groups are whole quads of input and output channels; otherwise 1
  int segment_taps;  // 3, 5 or 7
  bool along_y;      // a thread's pixels lie in a column, not in a row
  int spread;        // they are this many times further apart than they need to be
  int parts;         // of the filter in one block of a weight gradient; threads.columns is a multiple of it
};

// A block has `columns` × `lanes` threads, and a column is a vector of channels. An image has `slabs` × `chunks`
// blocks: the slabs divide its channels, and the chunks its pixels.
struct NormPlan {
  double epsilon;
  int columns, lanes, slabs, chunks;
};

void run_direct(const Problem& problem, const Call& call);
void run_direct_pointwise(const DirectPointwisePlan& plan, const Problem& problem, const Call& call);
void run_pointwise(const PointwisePlan& plan, const Problem& problem, const Call& call);
void run_norm(const NormPlan& plan, const Problem& problem, const Call& call);
void run_depthwise(const DepthwisePlan& plan, const Problem& problem, const Call& call);
void run_depthwise_gradient(const DepthwisePlan& plan, const Problem& problem, const Call& call);

}  // namespace vk::simt
