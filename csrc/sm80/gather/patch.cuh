// A tile of coarse pixels, and the patch of fine pixels that its taps read.
#pragma once

#include "sm80/gather/block.cuh"
#include "sm80/gather/geometry.cuh"
#include "sm80/gather/loads.cuh"
#include "sm80/gather/products.cuh"

namespace vk::gather {

constexpr int kFewChannels = 4;

struct Tiling {
  Box tile, tiles, patch, filter;
  int images, batch, tile_pixels, patch_pixels;  // a tile has the same box in each of its images
  int count;                                     // of tiles
  int stride[kAxes], padding[kAxes], dilation[kAxes], fine[kAxes], coarse[kAxes];

  static Tiling of(const Problem& problem, const Triple& tile, int images = 1) {
    Tiling t = {.tile = Box::of(tile), .filter = Box::of(problem.weight.size)};
    int tiles[kAxes], patch[kAxes];
    for (int i = 0; i < kAxes; ++i) {
      t.stride[i] = along(problem.stride, i), t.padding[i] = along(problem.padding, i);
      t.dilation[i] = along(problem.dilation, i);
      t.fine[i] = along(problem.input.size, i), t.coarse[i] = along(problem.output.size, i);
      tiles[i] = ceil_div<int>(t.coarse[i], along(tile, i));
      patch[i] = (along(tile, i) - 1) * t.stride[i] + (along(problem.weight.size, i) - 1) * t.dilation[i] + 1;
    }
    t.tiles = Box::of(Triple{tiles[0], tiles[1], tiles[2]}), t.patch = Box::of(Triple{patch[0], patch[1], patch[2]});
    t.images = images, t.batch = problem.input.size.n;
    t.tile_pixels = images * t.tile.volume, t.patch_pixels = images * t.patch.volume;
    t.count = ceil_div(t.batch, images) * t.tiles.volume;
    return t;
  }

  // The first coarse pixel of a tile.
  __device__ __forceinline__ Point corner(int index) const {
    Point corner = tiles.point(index);
    corner.lead *= images;
#pragma unroll
    for (int i = 0; i < kAxes; ++i) corner.at[i] *= tile.sides[i].value;
    return corner;
  }

  // Finds a tile's coarse pixel, and says whether there is one.
  __device__ __forceinline__ bool find_coarse(const Point& corner, int index, Point& pixel) const {
    pixel = tile.point(index);
    bool real = pixel.lead < images && pixel.lead + corner.lead < batch;
#pragma unroll
    for (int i = 0; i < kAxes; ++i) real &= (pixel.at[i] += corner.at[i]) < coarse[i];
    pixel.lead += corner.lead;
    return real;
  }

  __device__ __forceinline__ bool find_fine(const Point& corner, int index, Point& pixel) const {
    pixel = patch.point(index);
    bool real = pixel.lead < images && pixel.lead + corner.lead < batch;
#pragma unroll
    for (int i = 0; i < kAxes; ++i) real &= uint32_t(pixel.at[i] += corner.at[i] * stride[i] - padding[i]) < fine[i];
    pixel.lead += corner.lead;
    return real;
  }

  // A pixel's tap reads the patch at the sum of these two.
  __device__ __forceinline__ int pixel_place(int index) const {
    const Point pixel = tile.point(lesser(index, tile_pixels - 1));
    return pixel.lead * patch.volume + place(pixel, stride);
  }
  __device__ __forceinline__ int tap_place(const Point& tap) const { return place(tap, dilation); }

 private:
  __device__ __forceinline__ int place(const Point& point, const int (&steps)[kAxes]) const {
    const int line = point.at[0] * steps[0] * patch.sides[1].value + point.at[1] * steps[1];
    return line * patch.sides[2].value + point.at[2] * steps[2];
  }
};

// A patch of an input with few channels, in units that a lane reads in one load. In 16 bits a unit is a pixel's
// channels, padded to four. In 32 bits it is one element, already rounded, and each channel has a plane of its own.
template <Math kMath>
struct ThinPatch {
  using Bits = BitsOf<Element<kMath>>;
  static constexpr bool kPlanar = sizeof(Bits) == 4;
  using Unit = std::conditional_t<kPlanar, uint32_t, uint2>;

  VK_PORTABLE static int planes(int channels) { return kPlanar ? channels : 1; }

  // A thread has kInFlight pixels on their way at once.
  template <int kInFlight>
  __device__ __forceinline__ static void fill(Unit* units, const Tiling& t, const Point& corner, const void* input,
                                              const Steps& steps, int channels) {
    const int thread = thread_here();
#pragma unroll 1
    for (int first = 0; first < t.patch_pixels; first += kInFlight * kThreads) {
      Strided<Bits, kFewChannels> loaded[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i * kThreads >= t.patch_pixels) break;
        Point pixel;
        const bool real = t.find_fine(corner, first + i * kThreads + thread, pixel);
        loaded[i].load(static_cast<const Bits*>(input), pixel.offset(steps.n, steps), steps.c, real ? channels : 0);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int index = first + i * kThreads + thread;
        if (index >= t.patch_pixels) break;
        store(units + index, loaded[i], t.patch_pixels, channels);
      }
    }
  }

 private:
  __device__ __forceinline__ static void store(Unit* to, const Strided<Bits, kFewChannels>& pixel, int plane,
                                               int channels) {
    if constexpr (kPlanar) {
#pragma unroll
      for (int c = 0; c < kFewChannels; ++c) {
        if (c < channels) to[c * plane] = rounded<kMath>(pixel.word(c));
      }
    } else {
      *to = {pixel.word(0), pixel.word(1)};
    }
  }
};

}  // namespace vk::gather
