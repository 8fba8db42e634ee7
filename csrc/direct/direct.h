// The kernels that take any geometry, layout and dtype, on any GPU and on the host.
#pragma once

#include "problem.h"

namespace vk::direct {

// The epilogue alone, over sums that lie in the problem's input.
struct FinishPlan {
  bool float_input;   // although the operands have 16 bits
  bool channel_sums;  // call.bias receives the sum of each channel of the output, which may then be null
};

void run_direct(const Problem& problem, const Call& call);
void run_finish(const FinishPlan& plan, const Problem& problem, const Call& call);

}  // namespace vk::direct
