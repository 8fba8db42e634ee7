// Microbenchmarks that each keep one resource of the GPU busy. The performance model's constants come from them.
#pragma once

#include "common/problem.h"

namespace vk {

enum class Microbench { kChase, kRead, kScatter, kFma, kMma };

struct MicrobenchPlan {
  Microbench kind;
  int blocks, threads, rounds;
  int64_t vectors;  // 16-byte vectors in the input
};

void run_microbench(const MicrobenchPlan& plan, const Call& call);

}  // namespace vk
