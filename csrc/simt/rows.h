// Channels-last tensors whose pixels lie at equal steps within an image, and a block's walk over them.
#pragma once

#include "common/elements.h"
#include "common/epilogue.h"
#include "common/phases.h"
#include "simt/plans.h"

namespace vk::simt {

// Calls `action.template operator()<T, kWidth>()`. A thread takes kWidth adjacent channels at a time.
template <typename Action>
void with_width(Dtype dtype, bool vectors, Action action) {
  with_dtype(dtype, [&]<typename T>() {
    vectors ? action.template operator()<T, kPerVector<T>>() : action.template operator()<T, 1>();
  });
}

template <typename T, int kWidth>
struct Rows {
  T* data;  // may be null
  int64_t image_stride, pitch;

  Rows(void* tensor, const Layout& layout)
      : data(static_cast<T*>(tensor)), image_stride(layout.stride.n), pitch(layout.pitch()) {}

  VK_PORTABLE Vector<T, kWidth>& at(int64_t image, int64_t pixel, int64_t channel) const {
    return *reinterpret_cast<Vector<T, kWidth>*>(data + image * image_stride + pixel * pitch + channel);
  }
};

template <typename T, int kWidth>
VK_PORTABLE void activate(const Epilogue<T>& epilogue, RealOf<T> (&values)[kWidth]) {
  Activations::with(epilogue.activation, [&](auto function) {
    VK_EACH(c, kWidth) values[c] = function.value(values[c], epilogue.slope);
  });
}

// The epilogue's activation, and the one rounding.
template <typename T, int kWidth>
VK_PORTABLE Vector<T, kWidth> activated(const Epilogue<T>& epilogue, RealOf<T> (&values)[kWidth]) {
  activate(epilogue, values);
  return vector_of<T>(values);
}

// A thread keeps its channels, and the blocks of an image take turns at the pixels.
template <typename T, int kWidth>
struct RowWalk : Phases {
  using Real = RealOf<T>;
  using Values = Vector<T, kWidth>;
  static constexpr int kResidentBlocks = 3;
  static constexpr int kInFlight = 4;  // the pixels that a thread loads at once

  struct Place {
    int64_t image, chunk, channel, pixel;
  };

  RowGrid grid;
  int64_t images, channels, pixels;

  RowWalk(const RowGrid& row_grid, const Dims& size)
      : grid(row_grid), images(size.n), channels(size.c), pixels(size.z * size.y * size.x) {}

  VK_PORTABLE int threads() const { return grid.columns * grid.lanes; }
  Grid blocks() const { return {images * grid.chunks * grid.slabs, threads()}; }

  VK_PORTABLE Place place(int block, int thread) const {
    const int slab = block % grid.slabs, chunk = block / grid.slabs % grid.chunks;
    return {block / grid.slabs / grid.chunks, chunk, int64_t{slab * grid.columns + thread % grid.columns} * kWidth,
            int64_t{chunk} * grid.lanes * kInFlight + thread / grid.columns};
  }
  VK_PORTABLE int64_t step() const { return int64_t{grid.chunks} * grid.lanes * kInFlight; }

  // The first pixel of the thread's last round, or -1 if it has none.
  VK_PORTABLE int64_t last_round(const Place& at) const {
    return at.pixel < pixels ? pixels - 1 - (pixels - 1 - at.pixel) % step() : -1;
  }

  // Returns how many of the pixels lie in the image. The others repeat the first.
  template <int kCount>
  VK_PORTABLE int load(Values (&values)[kCount], const Rows<T, kWidth>& rows, const Place& at, int64_t pixel) const {
    int count = 0;
    VK_EACH(i, kCount) {
      const bool inside = pixel + i * grid.lanes < pixels;
      values[i] = rows.at(at.image, pixel + inside * i * grid.lanes, at.channel);
      count += inside;
    }
    return count;
  }

  // The block's threads share out its channels. `action` takes the place of one, and its index within the block.
  template <typename Action>
  VK_PORTABLE void each_channel(int block, int thread, const Action& action) const {
    const Place first = place(block, 0);
    VK_ROLLED
    for (int own = thread; own < grid.columns * kWidth && first.channel + own < channels; own += threads()) {
      action(Place{first.image, first.chunk, first.channel + own}, own);
    }
  }
};

}  // namespace vk::simt
