// What happens to one sum on its way out: scale, bias, residual and activation, as csrc/common/problem.h defines them.
#pragma once

#include <cmath>
#include <type_traits>

#include "common/problem.h"

#ifdef __CUDA_ARCH__
#define VK_UNROLL _Pragma("unroll")
#define VK_ROLLED _Pragma("unroll 1")
#else
#define VK_UNROLL
#define VK_ROLLED
#endif

namespace vk {

// The type in which operands of type T are summed and finished.
template <typename T>
using RealOf = std::conditional_t<std::is_same_v<T, double>, double, float>;

// A kernel fetches `channel(c)` once, and hands it to `finish` with each of that channel's sums.
template <typename T>
struct Epilogue {
  using Real = RealOf<T>;

  struct Channel {
    Real scale, bias, slope;  // the scale includes alpha
  };

  const void *scales, *biases, *slopes, *residuals;
  void* outputs;
  int64_t scale_stride, bias_stride, slope_stride;
  Real alpha, beta, slope;
  Activation activation;
  bool wide, float_channels;

  static Epilogue of(const Problem& problem, const Call& call) {
    const Extras& extras = problem.extras;
    const ExtraOperands& operands = call.extras;
    return {operands.scale,
            call.bias,
            problem.activation == Activation::kPrelu ? operands.slopes : nullptr,
            extras.has_residual ? operands.residual : nullptr,
            call.output,
            extras.scale_stride,
            problem.bias_stride,
            extras.slope_stride,
            static_cast<Real>(operands.alpha),
            static_cast<Real>(operands.beta),
            static_cast<Real>(operands.slope),
            problem.activation,
            extras.wide,
            extras.float_channels};
  }

  // Reads a tensor of T, or of floats that stand in for a 16-bit T.
  static VK_PORTABLE Real load(const void* tensor, int64_t offset, bool floats) {
    if (sizeof(T) == 2 && floats) return static_cast<const float*>(tensor)[offset];
    return static_cast<Real>(static_cast<const T*>(tensor)[offset]);
  }

  static VK_PORTABLE void store(void* tensor, int64_t offset, bool floats, Real value) {
    if (sizeof(T) == 2 && floats) {
      static_cast<float*>(tensor)[offset] = value;
    } else {
      static_cast<T*>(tensor)[offset] = static_cast<T>(value);
    }
  }

  VK_PORTABLE Channel channel(int64_t c) const {
    return {scales ? alpha * load(scales, c * scale_stride, float_channels) : alpha,
            biases ? load(biases, c * bias_stride, float_channels) : 0,
            slopes ? load(slopes, c * slope_stride, float_channels) : slope};
  }

  // beta * residual, or 0 where there is none.
  VK_PORTABLE Real residual(int64_t offset) const { return residuals ? beta * load(residuals, offset, wide) : 0; }

  VK_PORTABLE Real activate(Real value, Real negative_slope) const {
    if (activation == Activation::kNone) return value;
    if (activation == Activation::kRelu) return value < 0 ? 0 : value;  // keeps NaN
    if (activation == Activation::kSilu) return silu(value);
    return value > 0 ? value : value * negative_slope;
  }

  // `addend` is what `residual` returned.
  VK_PORTABLE Real finish(Real sum, const Channel& channel, Real addend = 0) const {
    return activate(channel.scale * sum + channel.bias + addend, channel.slope);
  }

  VK_PORTABLE Real as_stored(Real value) const { return wide ? value : static_cast<Real>(static_cast<T>(value)); }

  VK_PORTABLE void store(int64_t offset, Real value) const { store(outputs, offset, wide, value); }

  static VK_PORTABLE Real silu(Real value) {
#ifdef __CUDA_ARCH__
    if constexpr (sizeof(T) == 2) {  // far more precise than a 16-bit result
      constexpr float kLog2E = 1.44269504f;
      float sigmoid = -kLog2E * value;
      asm("ex2.approx.ftz.f32 %0, %0; add.f32 %0, %0, 1.0; rcp.approx.ftz.f32 %0, %0;" : "+f"(sigmoid));
      return value * sigmoid;
    } else if constexpr (sizeof(T) == 4) {
      return __fdividef(value, 1 + expf(-value));
    }
#endif
    return value / (1 + std::exp(-value));
  }
};

}  // namespace vk
