// The settings of the gathering kernels. vggkernels/planner/sm80/gather/ chooses them.
#pragma once

#include "common/problem.h"

namespace vk::gather {

// How an operand reaches shared memory.
enum class LoadMode {
  kVectors,  // 16 bytes at a time, from where it lies
  kPacked,   // likewise, from a copy in the workspace that has its channels innermost and padded to whole vectors
  kAcross,   // element by element, with a warp's lanes side by side along a line of the tile
  kDown,     // element by element, with a warp's lanes side by side over its lines
};

struct Source {
  LoadMode load_mode;
  int64_t offset;  // of a packed copy in the workspace, in bytes
};

struct GemmPlan {
  Math math;
  int shape;      // an index into BlockShapes
  bool planar;    // activations' tiles have their pixels side by side. A vector is then four pixels of one channel
  int stages;     // slots in the pipeline of tiles
  int split_k;    // blocks that share one sum. Their parts lie at the start of the workspace
  bool parts;     // sums go through the workspace. Without a split, that spares the kernel scattered stores
  int channels;   // of one group of the input, with padding if an operand is packed
  Triple stride;  // the problem's, or one that gives the same result with less work
  Source input, other;  // the other operand is the weight, or for a weight gradient the output's gradient
  int shared_bytes;
};

struct StemPlan {
  Math math;
  int channels;  // of the output, for one block
  Triple tile;   // of output pixels
  int images;    // in a tile
  int blocks;    // for each set of channels
  int shared_bytes;
};

struct ScatterPlan {
  Math math;
  int columns;   // that a warp sums at once
  Pair tile;     // of fine pixels, divided by the stride
  int blocks;    // for each phase of the rows
  bool vectors;  // the input's channels come in whole vectors
  int shared_bytes;
};

struct BandPlan {
  Math math;
  Triple tile;  // of output pixels, divided by the stride if the layer is transposed
  int images;   // in a tile
  LoadMode input, other;
  int shared_bytes;
};

// For the weight gradients of stems and of bands.
struct PatchGradientPlan {
  Math math;
  int channels;  // of the output's gradient, for one block
  Triple tile;
  int images;
  int tap_sets;  // blocks among which the taps are dealt out
  int split_k;   // likewise for the tiles
  LoadMode input, other;
  int shared_bytes;
};

void run_band(const BandPlan& plan, const Problem& problem, const Call& call);
void run_band_gradient(const PatchGradientPlan& plan, const Problem& problem, const Call& call);
void run_stem_gradient(const PatchGradientPlan& plan, const Problem& problem, const Call& call);
void run_stem(const StemPlan& plan, const Problem& problem, const Call& call);
void run_scatter(const ScatterPlan& plan, const Problem& problem, const Call& call);
void run_convolution(const GemmPlan& plan, const Problem& problem, const Call& call);
void run_weight_gradient(const GemmPlan& plan, const Problem& problem, const Call& call);

}  // namespace vk::gather
