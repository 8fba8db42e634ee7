// Converts operands that TMA cannot read as they are into dense rows in the workspace.
#pragma once

#include "hopper/plans.h"

namespace vk::hopper {

// Writes each operand that the plan packs as [image][y][x][chunk][128 bytes].
void run_pack(const TiledPlan& plan, const Problem& problem, const Call& call);

// The taps that the main loop walks. A gathered filter has become a single one.
inline Pair taps_of(const TiledPlan& plan, const Problem& problem) {
  return plan.loader == Loader::kGather ? Pair{1, 1} : Pair{problem.weight.size.y, problem.weight.size.x};
}

}  // namespace vk::hopper
