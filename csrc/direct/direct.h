// The direct kernel: any geometry, layout and dtype, on any GPU and on the host.
#pragma once

#include "problem.h"

namespace vk {

void run_direct(const Problem& problem, const Call& call);

}  // namespace vk
