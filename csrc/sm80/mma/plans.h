// The mma.sync kernel, and what the planner (vggkernels/planner) decides for it.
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

void run_mma(const MmaPlan& plan, const Problem& problem, const Call& call);

}  // namespace vk::sm80
