// The study's four kernels. Operands are dense fp32, with channels innermost.
#pragma once

#include "common/problem.h"

namespace vk {

enum class StudyKernel { kConv1, kConv2, kClassifier1, kClassifier2 };

struct StudyLaunch {
  int tn, ti, tx, ty;  // tiles of output channels, input channels, columns and rows
  int block;           // threads in a block
  int64_t grid;        // blocks; 0 gives each thread one work item
};

void run_study(StudyKernel kernel, const StudyLaunch& launch, const Problem& problem, const Call& call);

}  // namespace vk
