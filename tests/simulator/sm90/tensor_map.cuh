// The twin of csrc/sm90/tensor_map.cuh, for boxes of 16-bit elements.
#pragma once

#include "sm90/ptx.cuh"

namespace vk::sm90 {

using Order = std::array<int64_t Dims::*, 4>;
constexpr Order kByRows{&Dims::c, &Dims::x, &Dims::y, &Dims::n};

struct TmaTensor {
  void* data;
  Layout layout;
  Math math;

  void encode_boxes(CUtensorMap& map, Dims box, const Order& order, int swizzle_bytes = kRowBytes) const {
    map.data = static_cast<uint16_t*>(data), map.swizzled = swizzle_bytes != 0;
    for (int i = 0; i < 5; ++i) {
      const auto axis = i < 4 ? order[i] : &Dims::z;
      map.sizes[i] = layout.size.*axis, map.strides[i] = i == 0 ? 1 : layout.stride.*axis, map.box[i] = box.*axis;
      if (i > 0 && map.strides[i] * sizeof(uint16_t) % kVectorBytes != 0) throw std::runtime_error("a bad stride");
    }
  }
};

}  // namespace vk::sm90
