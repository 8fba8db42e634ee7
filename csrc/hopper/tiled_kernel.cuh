#pragma once

#include "hopper/schedule.cuh"

namespace vk::hopper {

template <Math kMath>
void launch_tiled(const TiledArguments& arguments, const Call& call);

}  // namespace vk::hopper
