// What wgmma takes a row for, in each kind of arithmetic.
#pragma once

#include <tuple>

#include "sm90/plans.h"
#include "wgmma.cuh"

namespace vk::sm90 {

// The first half of a split row is TF32.
template <Math kMath>
using OperandsOf =
    std::tuple_element_t<int(kMath), std::tuple<AsFloat16, AsBfloat16, AsTf32, AsTf32, AsFloat8, AsInt8>>;

}  // namespace vk::sm90
