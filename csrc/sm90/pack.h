// Converts operands that TMA cannot read as they are into dense rows in the workspace.
#pragma once

#include "sm90/plans.h"

namespace vk::sm90 {

// Writes each operand that the plan packs as [image][z][y][x][chunk][128 bytes].
void run_pack(const TiledPlan& plan, const Problem& problem, const Call& call);

// The filter that the main loop walks. A gathered one has become a single tap.
inline Dims packed_filter(const TiledPlan& plan, const Problem& problem) {
  const Dims size = problem.weight.size;
  return plan.loader == Loader::kGather ? Dims{size.n, size.c, 1, 1, 1} : size;
}

}  // namespace vk::sm90
