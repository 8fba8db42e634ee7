// Converts operands that TMA cannot read as they are into dense rows in the workspace.
#pragma once

#include "sm90/plans.h"

namespace vk::sm90 {

struct Packing {
  Math math;
  int chunks;
  bool weight, input, gathers;  // which operands to pack, and whether all taps go into one row
  int64_t input_offset;         // in the workspace

  static Packing of(const TiledPlan& plan) {
    return {plan.math,
            plan.chunks,
            plan.pack_weight,
            plan.pack_input,
            plan.loader == Loader::kGather,
            plan.packed_input_offset};
  }
};

// Writes each of those operands as [image][z][y][x][chunk][128 bytes].
void run_pack(const Packing& packing, const Problem& problem, const Call& call);

// The filter that the main loop walks. A gathered one has become a single tap.
inline Dims packed_filter(const Packing& packing, const Problem& problem) {
  const Dims size = problem.weight.size;
  return packing.gathers ? Dims{size.n, size.c, 1, 1, 1} : size;
}

}  // namespace vk::sm90
