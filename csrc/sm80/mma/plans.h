// The portable kernels that work in blocks, and what the planner (vggkernels/planner) decides for each.
#pragma once

#include "common/problem.h"

namespace vk::sm80 {

struct MmaPlan {
  Math math;
  int shape;     // an index into the block shapes of shapes.cuh
  Pixels tile;   // output pixels of one block, before pooling
  Pixels tiles;  // how many tiles cover the output
  Pixels patch;  // the input pixels that a tile reads
  Pair sample;   // the step between those in the input: a strided 1x1 filter skips the rest
  int patch_slots;
  bool gather;       // the input does not come in aligned vectors of channels
  bool pack_weight;  // nor do the weights, which are copied into the workspace first
  bool vector_output;
  int table_offset, shared_bytes;
};

// The middle steps of the optimisation ladder. Each switch is one step.
struct ProductPlan {
  bool vectors;         // 16-byte loads
  bool shared_weights;  // weights are staged in shared memory
  bool taps_inside;     // taps are the inner loop; otherwise each tap gets a pass over all channels
  bool zero_line;       // a read outside the image goes to zeros; otherwise a branch skips it
};

void run_mma(const MmaPlan& plan, const Problem& problem, const Call& call);
void run_product(const ProductPlan& plan, const Problem& problem, const Call& call);

}  // namespace vk::sm80
