// Tells TMA of a tensor, on the host.
#pragma once

#include <array>

#include "common/device.cuh"
#include "sm90/unfolding.cuh"

namespace vk::sm90 {

// The order in which a box's dimensions lie in shared memory, innermost first. A box is one plane deep.
using Order = std::array<int64_t Dims::*, 4>;
constexpr Order kByRows{&Dims::c, &Dims::x, &Dims::y, &Dims::n}, kByColumns{&Dims::c, &Dims::y, &Dims::x, &Dims::n},
    kByPlanes{&Dims::x, &Dims::y, &Dims::c, &Dims::n}, kByOutputs{&Dims::n, &Dims::x, &Dims::y, &Dims::c};

// The same tensor with z and y folded into x. The planner has checked that the strides allow it.
inline Layout in_one_row(Layout layout) {
  auto& [size, stride] = layout;
  stride.x = size.x > 1 ? stride.x : size.y > 1 ? stride.y : stride.z;
  size.x *= size.y * size.z;
  size.y = size.z = 1, stride.y = stride.z = 0;
  return layout;
}

// The same with the images folded in too.
inline Layout all_in_one_row(const Layout& layout) {
  Layout row = in_one_row(layout);
  if (row.size.x == 1) row.stride.x = row.stride.n;
  row.size.x *= row.size.n, row.size.n = 1;
  return row;
}

struct TmaTensor {
  void* data;
  Layout layout;
  Math math;
  bool rounds = math == Math::kTf32;  // fp32 to TF32, on the way in

  void encode_boxes(CUtensorMap& map, Dims box, const Order& order, int swizzle_bytes = kRowBytes,
                    Dims step = {1, 1, 1, 1, 1}, int dimensions = 5) const {
    static const auto encode = driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
    cuuint64_t sizes[5], strides[5];
    cuuint32_t extents[5], steps[5];
    for (int i = 0; i < 5; ++i) {
      const auto axis = i < 4 ? order[i] : &Dims::z;
      sizes[i] = layout.size.*axis;
      strides[i] = layout.stride.*axis * element_bytes(math);
      steps[i] = step.*axis;
      extents[i] = box.*axis * steps[i];
    }
    const auto swizzle = CUtensorMapSwizzle(std::bit_width(unsigned(swizzle_bytes) / 32));  // none, 32, 64, 128
    check(encode(&map, type(), dimensions, data, sizes, strides + 1, extents, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                 swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
          "encoding a tensor map");
  }

  // As a matrix with a row for each x.
  void encode_matrix(CUtensorMap& map, int box_columns, int box_rows, int swizzle_bytes) const {
    encode_boxes(map, {1, box_columns, 1, 1, box_rows}, kByRows, swizzle_bytes, {1, 1, 1, 1, 1}, 2);
  }

  // For runs of `pixels` rows. Every array lists x first.
  void encode_runs(CUtensorMap& map, const Unfolding& u, int pixels) const {
    static const auto encode = driver_function<decltype(cuTensorMapEncodeIm2col)>("cuTensorMapEncodeIm2col");
    const Axis* axes[] = {&u.x, &u.y, &u.z};
    const int sides = u.dimensions - 2;
    int64_t Dims::* order[] = {&Dims::c, &Dims::x, &Dims::y, &Dims::z, &Dims::n};
    order[sides + 1] = &Dims::n;
    cuuint64_t sizes[5], strides[5];
    cuuint32_t steps[5] = {1, 1, 1, 1, 1};
    int lower[3], upper[3];
    for (int i = 0; i < u.dimensions; ++i) {
      sizes[i] = layout.size.*order[i];
      strides[i] = layout.stride.*order[i] * element_bytes(math);
    }
    for (int i = 0; i < sides; ++i) {
      lower[i] = axes[i]->lower, steps[i + 1] = axes[i]->stride;
      upper[i] = lower[i] + int(axes[i]->grid.value - 1) * axes[i]->stride + 1 - int(sizes[i + 1]);
    }
    check(encode(&map, type(), u.dimensions, data, sizes, strides + 1, lower, upper, kRowBytes / element_bytes(math),
                 pixels, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                 CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
          "encoding an im2col tensor map");
  }

  CUtensorMapDataType type() const {
    if (rounds) return CU_TENSOR_MAP_DATA_TYPE_TFLOAT32;
    if (element_bytes(math) == 1) return CU_TENSOR_MAP_DATA_TYPE_UINT8;
    return element_bytes(math) == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT32;
  }
};

}  // namespace vk::sm90
