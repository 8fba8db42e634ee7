// Casts many float32 weights to 16 bits, and moves their channels innermost, in one launch.
#pragma once

#include <span>

#include "common/problem.h"

namespace vk::simt {

// The source is a dense [filter][channel][tap], and the target a dense [filter][tap][channel]. Channels come in quads
// unless there is one tap, so any dense tensor can be cast as it lies. The target has room for a whole last quad.
struct Cast {
  const float* source;
  void* target;
  int elements, channels, taps;
};

void run_casts(std::span<const Cast> casts, Dtype dtype, const Call& call);

}  // namespace vk::simt
