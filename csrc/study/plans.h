// The steps of the optimisation ladder. vggkernels/planner/study has the same plans.
#pragma once

#include "common/problem.h"

namespace vk::study {

// The steps in fp32. Each switch is one step.
struct ProductPlan {
  bool vectors;         // 16-byte loads
  bool shared_weights;  // weights are staged in shared memory
  bool taps_inside;     // taps are the inner loop; otherwise each tap gets a pass over all channels
  bool zero_line;       // a read outside the image goes to zeros; otherwise a branch skips it
  bool register_tiles;  // a thread sums for 4 pixels by 8 channels; otherwise for one output
};

// Winograd's F(2x2, 3x3), built as the products are with all their switches on.
struct WinogradPlan {};

// The steps on Hopper. Each keeps all that come before it.
enum class HopperStep { kPlain, kWgmma, kTma, kPipeline, kPatch, kOverlappedEpilogue, kOverlappedLaunch };

struct HopperPlan {
  HopperStep step;
  int blocks;
};

void run_product(const ProductPlan& plan, const Problem& problem, const Call& call);
void run_winograd(const WinogradPlan& plan, const Problem& problem, const Call& call);
void run_hopper(const HopperPlan& plan, const Problem& problem, const Call& call);

}  // namespace vk::study
