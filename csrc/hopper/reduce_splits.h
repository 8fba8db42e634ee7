// Adds up a weight gradient's partial sums, which lie in the workspace as floats: [split][output][tap][input].
#pragma once

#include "hopper/plans.h"

namespace vk::hopper {

void run_reduce_splits(const WeightGradientPlan& plan, const Problem& problem, const Call& call);

}  // namespace vk::hopper
