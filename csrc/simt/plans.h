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

// A column is a pair of channels, and each lane takes one tile.
struct StencilPlan {
  ThreadGroup threads;
  bool planar;
};

// A block has `columns` × `lanes` threads, and a column is a vector of channels, or one channel. An image has
// `slabs` × `chunks` blocks: the slabs divide its channels, and the chunks its pixels.
struct RowGrid {
  bool vectors;
  int columns, lanes, slabs, chunks;
};

// The three launches of GroupNorm: its statistics, its pass and its gradient. The last two also run without statistics.
// norm.h says where their operands lie. BatchNorm is one image with a group for each channel.
struct NormPlan {
  RowGrid grid;
  bool float_shift;
  bool over_channels;                             // the gradient is that of a norm over channels
  bool image_sums;                                // the gradient also sums each image on its own
  int64_t scale_image_stride, bias_image_stride;  // 0 where all images share them
  double epsilon, momentum;
  int given_moments;  // rows for each image, from the layer that wrote the input; or 0
};

// Divides each pixel by max(sqrt(share * sum of squares + epsilon), floor), after centring it or not.
struct ChannelNormPlan {
  bool vectors, centres;
  double share, epsilon, floor;
  int lanes, blocks;  // this many lanes of a warp take a pixel
};

struct FactorsPlan {
  double reach;  // see narrowing.h
};

enum class Resampling {
  kConstant,  // these four pad
  kReflect,
  kReplicate,
  kCircular,
  kNearest,  // these four interpolate
  kNearestExact,
  kLinear,
  kLinearAligned,
  kMax,  // these five pool
  kMean,
  kMeanInside,  // the padding does not count
  kAdaptiveMax,
  kAdaptiveMean,
  kShuffle,  // these two move pixels out of the channels, and into them
  kUnshuffle,
};

// The problem's filter, stride, padding and dilation are those of a pool. A shuffle's factor is the stride.
struct ResamplePlan {
  Resampling method;
  RowGrid grid;  // of a mean over whole images; otherwise it has no chunks, and only says whether there are vectors
  double value;  // of constant padding
};

void run_direct(const Problem& problem, const Call& call);
void run_direct_pointwise(const DirectPointwisePlan& plan, const Problem& problem, const Call& call);
void run_pointwise(const PointwisePlan& plan, const Problem& problem, const Call& call);
void run_statistics(const NormPlan& plan, const Problem& problem, const Call& call);
void run_norm_gradient(const NormPlan& plan, const Problem& problem, const Call& call);
void run_norm(const NormPlan& plan, const Problem& problem, const Call& call);
void run_factors(const FactorsPlan& plan, const Problem& problem, const Call& call);
void run_narrow_weights(const Problem& problem, const Call& call);
void run_channel_norm(const ChannelNormPlan& plan, const Problem& problem, const Call& call);
void run_channel_norm_terms(const ChannelNormPlan& plan, const Problem& problem, const Call& call);
void run_resample(const ResamplePlan& plan, const Problem& problem, const Call& call);
void run_resample_gradient(const ResamplePlan& plan, const Problem& problem, const Call& call);
void run_stencil(const StencilPlan& plan, const Problem& problem, const Call& call);
void run_depthwise(const DepthwisePlan& plan, const Problem& problem, const Call& call);
void run_depthwise_gradient(const DepthwisePlan& plan, const Problem& problem, const Call& call);

}  // namespace vk::simt
