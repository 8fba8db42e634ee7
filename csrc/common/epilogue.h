// The epilogue that all kernels share: scale, bias, residual and activation, as problem.h defines them.
#pragma once

#include <type_traits>

#include "common/activations.h"

namespace vk {

// The type in which operands of type T are summed.
template <typename T>
using RealOf = std::conditional_t<std::is_same_v<T, double>, double, float>;

// A kernel fetches `channel(c)` once, and hands it to `apply` with each of that channel's sums.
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

  // All types that are summed in floats have the same fields, so arguments can hold an Epilogue<float> for any of them.
  template <typename Other>
  VK_PORTABLE Epilogue<Other> as() const {
    static_assert(std::is_same_v<Real, RealOf<Other>>);
    return same_bits<Epilogue<Other>>(*this);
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
    return with_bias(c, biases ? load(biases, c * bias_stride, float_channels) : 0);
  }

  // A kernel can ask for a bias before its main loop. Left as bits, it makes nothing wait until `channel` takes it.
  VK_PORTABLE uint32_t fetch_bias(int64_t c) const {
    if (!biases) return 0;
    if (sizeof(T) == 4 || float_channels) return static_cast<const uint32_t*>(biases)[c * bias_stride];
    return static_cast<const uint16_t*>(biases)[c * bias_stride];
  }

  VK_PORTABLE Channel channel(int64_t c, uint32_t fetched) const {
    return with_bias(c, sizeof(T) == 4 || float_channels ? same_bits<float>(fetched) : Real(same_bits<T>(fetched)));
  }

  VK_PORTABLE Channel with_bias(int64_t c, Real bias) const {
    return {scales ? alpha * load(scales, c * scale_stride, float_channels) : alpha, bias, slope_of(c)};
  }

  VK_PORTABLE Real slope_of(int64_t c) const { return slopes ? load(slopes, c * slope_stride, float_channels) : slope; }

  // beta * residual, or 0 where there is none.
  VK_PORTABLE Real residual(int64_t offset) const { return residuals ? beta * load(residuals, offset, wide) : 0; }

  // One value. Code that has many asks `List::with` once for all of them.
  template <typename List = Activations>
  VK_PORTABLE Real activate(Real value, Real negative_slope) const {
    List::with(activation, [&](auto function) { value = function.value(value, negative_slope); });
    return value;
  }

  // `addend` is what `residual` returned.
  template <typename List = Activations>
  VK_PORTABLE Real apply(Real sum, const Channel& channel, Real addend = 0) const {
    return activate<List>(channel.scale * sum + channel.bias + addend, channel.slope);
  }

  VK_PORTABLE Real as_stored(Real value) const { return wide ? value : static_cast<Real>(static_cast<T>(value)); }

  VK_PORTABLE void store(int64_t offset, Real value) const { store(outputs, offset, wide, value); }
};

}  // namespace vk
