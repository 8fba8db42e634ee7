// How a layer gets FP8 or fp16 operands where a norm bounds its input, with no calibration.
//
// A normalised value is at most `reach`, so channel c is at most |scale[c]| * reach + |bias[c]|. A power of two takes
// that bound to the top of the narrow type's range, and the weights take its inverse. Each filter then gets a power of
// two of its own, which the layer's epilogue undoes.
#pragma once

#include "common/elements.h"

namespace vk::simt {

// The `control` of these launches is a Guard, and then each input channel's factor.
VK_PORTABLE float* factors_of(void* control) { return reinterpret_cast<float*>(static_cast<Guard*>(control) + 1); }

// All threads that do this write the same value.
VK_PORTABLE void raise_guard(void* control) { static_cast<Guard*>(control)->raised = 1; }

// Values are scaled up to `kTop`, and rounding may take them as far as `kMost`. Below `kLeast` they lose bits. FP8 has
// so few anyway that nothing guards against that.
template <typename Narrow>
struct Range {
  static constexpr float kTop = 0x1p15f, kMost = 65504, kLeast = 0x1p-14f;
};

template <>
struct Range<Float8> {
  static constexpr float kTop = Float8::kMost, kMost = 1.03f * kTop, kLeast = 0;
};

// Calls `action.template operator()<T, Narrow>()`. Only floats become fp16.
template <typename Action>
void with_narrowing(const Problem& problem, Action action) {
  if (problem.output_dtype == Dtype::kFloat16) return action.template operator()<float, Float16>();
  with_float_dtype(problem.dtype, [&]<typename T>() { action.template operator()<T, Float8>(); });
}

// Watches some pixels of some channels, before the activation and after it, for what the narrow type cannot hold.
//
// Lone values near zero are everywhere, and the others in their sums outweigh them. But where all of a channel's are
// tiny, or all after the activation, a whole sum may consist of such values.
template <typename Narrow, int kWidth>
class RangeWatch {
 public:
  VK_PORTABLE void see_before(int channel, float value) {
    before_[channel] = std::fmax(before_[channel], std::fabs(value));
  }
  VK_PORTABLE void see_scaled(float value) { scaled_ = std::fmax(scaled_, std::fabs(value)); }

  VK_PORTABLE bool objects(const float (&factors)[kWidth]) const {
    bool found = scaled_ > Range<Narrow>::kMost;
    if constexpr (Range<Narrow>::kLeast > 0) {
      found |= scaled_ > 0 && scaled_ < Range<Narrow>::kLeast;
      VK_EACH(c, kWidth) found |= before_[c] > 0 && before_[c] * factors[c] < Range<Narrow>::kLeast;
    }
    return found;
  }

 private:
  float before_[kWidth] = {}, scaled_ = 0;
};

}  // namespace vk::simt
