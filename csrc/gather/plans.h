// The settings of the gathering kernels. vggkernels/planning/gather/ chooses them.
#pragma once

#include "problem.h"

namespace vk::gather {

// How an operand reaches shared memory.
enum class Feed {
  kVectors,  // 16 bytes at a time, from where it lies
  kPacked,   // likewise, from a copy in the workspace that has its channels innermost and padded to whole vectors
  kAcross,   // element by element, with a warp's lanes side by side over taps and channels
  kDown,     // element by element, with a warp's lanes side by side over pixels
};

struct Source {
  Feed feed;
  int64_t offset;  // of a packed copy in the workspace, in bytes
};

struct GemmPlan {
  Math math;
  int shape;            // an index into BlockShapes
  int stages;           // slots in the ring of tiles
  int splits;           // blocks that share one sum. Their parts lie at the start of the workspace
  int channels;         // of one group of the input, with padding if an operand is packed
  Triple stride;        // the problem's, or one that gives the same result with less work
  Source input, other;  // the other operand is the weight, or for a weight gradient the output's gradient
  int shared_bytes;
};

void run_convolution(const GemmPlan& plan, const Problem& problem, const Call& call);
void run_weight_gradient(const GemmPlan& plan, const Problem& problem, const Call& call);

}  // namespace vk::gather
