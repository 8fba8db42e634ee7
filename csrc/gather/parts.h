// Sums that several blocks share. Each writes its part to the workspace, and a second kernel adds them in a fixed
// order.
#pragma once

#include "gather/target.cuh"

namespace vk::gather {

// One part: a dense float tensor whose dimensions are in the order that the result's have in memory.
Matrix part_of(const Matrix& result);

template <typename T>
Target<T> target_of_parts(const Matrix& result, void* workspace) {
  Target<T> target = Target<T>::of({.outputs = workspace, .alpha = 1, .wide = true}, part_of(result));
  target.split_stride = result.elements();
  return target;
}

template <typename T>
void add_parts(const Matrix& result, const Epilogue<T>& epilogue, int splits, const Call& call);

}  // namespace vk::gather
