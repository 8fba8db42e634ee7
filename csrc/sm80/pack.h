// Copies a tensor of any strides to [n][z][y][x][group][c], with each group's channels padded to whole vectors.
#pragma once

#include "sm80/gather/geometry.cuh"

namespace vk::gather {

// `size.c` counts the channels of one group. Returns the copy's steps.
Steps repack(const void* from, const Steps& steps, const Dims& size, int groups, int element_bytes, void* to,
             const Call& call);

}  // namespace vk::gather
