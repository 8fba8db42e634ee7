// The element type of each dtype, with nvcc and without.
#pragma once

#include <type_traits>

#include "common/problem.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#else
#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>
#endif

namespace vk::simt {

#ifdef __CUDACC__
using Float16 = __half;
using Bfloat16 = __nv_bfloat16;
#else
using Float16 = c10::Half;
using Bfloat16 = c10::BFloat16;
#endif

// Calls `action.template operator()<T>()` with the element type of a dtype that is summed in floats.
template <typename Action>
void with_float_dtype(Dtype dtype, Action action) {
  if (dtype == Dtype::kFloat16) return action.template operator()<Float16>();
  if (dtype == Dtype::kBfloat16) return action.template operator()<Bfloat16>();
  action.template operator()<float>();
}

// The same for any dtype.
template <typename Action>
void with_dtype(Dtype dtype, Action action) {
  dtype == Dtype::kFloat64 ? action.template operator()<double>() : with_float_dtype(dtype, action);
}

}  // namespace vk::simt
