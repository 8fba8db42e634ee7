// Sums that several blocks share. Each writes its part to the workspace, and a second kernel adds them in a fixed
// order.
#pragma once

#include "sm80/gather/target.cuh"

namespace vk::gather {

// Memory takes scattered stores much more slowly than scattered loads. So a part can have the dimension innermost along
// which a block's sums are neighbours, whatever the result has.
enum class Innermost { kLead, kColumns, kAsResult };

// One part: a dense float tensor, whose other dimensions are in the order that the result's have in memory.
Matrix part_of(const Matrix& result, Innermost innermost = Innermost::kAsResult);

template <typename T>
Target<T> target_of_parts(const Matrix& part, void* workspace) {
  Target<T> target = Target<T>::of({.outputs = workspace, .alpha = 1, .wide = true}, part);
  target.split_stride = part.elements();
  return target;
}

template <typename T>
void add_parts(const Matrix& result, const Matrix& part, const Epilogue<T>& epilogue, int splits, const Call& call);

}  // namespace vk::gather
