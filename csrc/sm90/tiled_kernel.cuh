#pragma once

#include "sm90/scheduler.cuh"

namespace vk::sm90 {

template <Math kMath>
void launch_tiled(const TiledArguments& arguments, const Call& call);

}  // namespace vk::sm90
