// The table of activations. Each is a functor with its derivative beside it, and every kernel reaches it through a list
// at the end of this file. At NaN, infinity and their kinks they do what PyTorch's do.
#pragma once

#include <cmath>
#include <stdexcept>

#include "common/problem.h"

namespace vk {

// As in vggkernels/planner/problem.py.
enum class Activation { kNone, kRelu, kLeaky, kPrelu, kSilu, kGelu, kGeluTanh, kHardswish, kRelu6, kSigmoid, kTanh };

// A GPU's special function units give 2^x and 1/x to about one unit in the last place, in one instruction each.
template <typename Real>
VK_PORTABLE Real power_of_two(Real x) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(Real) == sizeof(float)) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }
#endif
  return std::exp2(x);
}

template <typename Real>
VK_PORTABLE Real reciprocal(Real x) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(Real) == sizeof(float)) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }
#endif
  return 1 / x;
}

constexpr double kLog2E = 1.4426950408889634;

template <typename Real>
VK_PORTABLE Real sigmoid(Real x) {
  return reciprocal(1 + power_of_two(Real(-kLog2E) * x));
}

// The normal distribution function. For floats, the logarithm of its tail is a polynomial, with these coefficients from
// the highest down. That takes half the instructions of erff.
template <typename... Coefficients>
VK_PORTABLE float normal_share_by(float x, float log2_tail, Coefficients... coefficients) {
  ((log2_tail = log2_tail * fabsf(x) + coefficients), ...);
  const float tail = power_of_two(log2_tail);
  return x < 0 ? tail : 1 - tail;
}

VK_PORTABLE double normal_share(double x) { return erfc(x * -0.7071067811865476) / 2; }

VK_PORTABLE float normal_share(float x) {  // to within 5e-8
  return normal_share_by(x, -9.89129489e-07f, 1.75135974e-05f, -8.63587557e-05f, -3.61855113e-04f, 7.32853077e-03f,
                         -5.26550487e-02f, -4.59165365e-01f, -1.15110886f, -1.f);
}

// The values of `Activation` that a functor computes.
template <Activation... kNames>
struct Computes {
  static VK_PORTABLE constexpr bool computes(Activation name) { return ((name == kNames) || ...); }
};

// A functor must compile to no branch: in a row of a hundred values, one branch is enough to make ptxas spill.
// `value` takes the number before the activation, and `backward` takes that and the gradient after it.
struct Identity : Computes<Activation::kNone> {
  static VK_PORTABLE auto value(auto x, auto) { return x; }
  static VK_PORTABLE auto backward(auto gradient, auto, auto) { return gradient; }
};

struct Relu : Computes<Activation::kRelu> {
  static VK_PORTABLE auto value(auto x, auto) { return max_keeping_nan<decltype(x)>(x, 0); }
  static VK_PORTABLE auto backward(auto gradient, auto x, auto) { return x <= 0 ? 0 : gradient; }
};

// PReLU differs only in having a slope for each channel.
struct LeakyRelu : Computes<Activation::kLeaky, Activation::kPrelu> {
  static VK_PORTABLE auto value(auto x, auto slope) { return x > 0 ? x : x * slope; }
  static VK_PORTABLE auto backward(auto gradient, auto x, auto slope) { return x > 0 ? gradient : gradient * slope; }
};

struct Silu : Computes<Activation::kSilu> {
  static VK_PORTABLE auto value(auto x, auto) { return x * sigmoid(x); }
  static VK_PORTABLE auto backward(auto gradient, auto x, auto) {
    const auto share = sigmoid(x);
    return gradient * share * (1 + x * (1 - share));
  }
};

struct Gelu : Computes<Activation::kGelu> {
  static constexpr double kPeakDensity = 0.3989422804014327;

  static VK_PORTABLE auto value(auto x, auto) { return x * normal_share(x); }
  static VK_PORTABLE float value_for_16_bits(float x) {  // to within 7e-7
    return x * normal_share_by(x, -5.02870828e-04f, 7.30067982e-03f, -5.23880650e-02f, -4.59368184e-01f, -1.15107016f,
                               -1.f);
  }
  static VK_PORTABLE auto backward(auto gradient, auto x, auto) {
    using Real = decltype(x);
    return gradient * (normal_share(x) + x * Real(kPeakDensity) * power_of_two(Real(-kLog2E / 2) * x * x));
  }
};

// (1 + tanh u) / 2 is the sigmoid of 2u.
struct GeluTanh : Computes<Activation::kGeluTanh> {
  static constexpr double kLinear = 1.5957691216057308, kCubic = 0.044715 * kLinear;

  template <typename Real>
  static VK_PORTABLE Real share(Real x) {
    return sigmoid(x * (Real(kLinear) + Real(kCubic) * x * x));
  }
  static VK_PORTABLE auto value(auto x, auto) { return x * share(x); }
  static VK_PORTABLE auto backward(auto gradient, auto x, auto) {
    using Real = decltype(x);
    return gradient * share(x) * (1 + x * (1 - share(x)) * (Real(kLinear) + Real(3 * kCubic) * x * x));
  }
};

struct Hardswish : Computes<Activation::kHardswish> {
  static VK_PORTABLE auto value(auto x, auto) {
    using Real = decltype(x);
    return x * std::fmin(std::fmax((x + 3) * Real(1. / 6), Real(0)), Real(1));
  }
  static VK_PORTABLE auto backward(auto gradient, auto x, auto) {
    using Real = decltype(x);
    return x <= -3 ? 0 : x < 3 ? gradient * (x * Real(1. / 3) + Real(0.5)) : gradient;
  }
};

struct Relu6 : Computes<Activation::kRelu6> {
  static VK_PORTABLE auto value(auto x, auto) { return -max_keeping_nan<decltype(x)>(-Relu::value(x, 0), -6); }
  static VK_PORTABLE auto backward(auto gradient, auto x, auto) { return x <= 0 || x >= 6 ? 0 : gradient; }
};

struct Sigmoid : Computes<Activation::kSigmoid> {
  static VK_PORTABLE auto value(auto x, auto) { return sigmoid(x); }
  static VK_PORTABLE auto backward(auto gradient, auto x, auto) { return gradient * sigmoid(x) * (1 - sigmoid(x)); }
};

struct Tanh : Computes<Activation::kTanh> {
  static VK_PORTABLE auto value(auto x, auto) { return std::tanh(x); }
  static VK_PORTABLE auto backward(auto gradient, auto x, auto) { return gradient * (1 - std::tanh(x) * std::tanh(x)); }
};

// A functor may have a shorter formula for operands of 16 bits.
template <typename Operand>
VK_PORTABLE float value_for(auto function, float x, float slope) {
  if constexpr (sizeof(Operand) == 2 && requires { function.value_for_16_bits(x); }) {
    return function.value_for_16_bits(x);
  } else {
    return function.value(x, slope);
  }
}

template <typename... Functors>
struct ActivationList {
  static VK_PORTABLE constexpr bool has(Activation name) { return (Functors::computes(name) || ...); }

  // Calls `action` with the functor, so that a kernel asks once and then runs straight code over all its values.
  template <typename Action>
  static VK_PORTABLE void with(Activation name, const Action& action) {
    (void)((Functors::computes(name) && (action(Functors{}), true)) || ...);
  }

  static void require(Activation name) {
    if (!has(name)) throw std::invalid_argument("this kernel does not have the activation that was asked for");
  }
};

using Activations = ActivationList<Identity, Relu, LeakyRelu, Silu, Gelu, GeluTanh, Hardswish, Relu6, Sigmoid, Tanh>;

// These only raise values to a floor. So they commute with rounding and with max-pooling, and may come last.
using Floors = ActivationList<Identity, Relu>;

}  // namespace vk
