// Adds up a weight gradient's partial sums, which lie in the workspace as floats: [split][output][tap][input].
#pragma once

#include "sm90/plans.h"

namespace vk::sm90 {

void run_reduce_splits(const WeightGradientPlan& plan, const Problem& problem, const Call& call);

}  // namespace vk::sm90
