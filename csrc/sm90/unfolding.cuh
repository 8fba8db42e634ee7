// Any filter, stride and dilation as TMA's im2col mode walks it: the pixels of all images are numbered in one
// row, and one load fetches a run of them for one tap.
//
// A strided transposed convolution falls into phases, one for each remainder of an output pixel by the stride.
// Each phase is an ordinary convolution over the same grid with some of the taps, so no zero is multiplied.
// planner/sm90/tiled/unfolding.py keeps a problem within TMA's limits.
#pragma once

#include <algorithm>
#include <numeric>

#include "common/divisor.h"
#include "sm90/ptx.cuh"

namespace vk::sm90 {

constexpr int kMaxAxisPhases = 8;

struct Voxel {
  int n, z, y, x;
};

struct Axis {
  struct Phase {
    int16_t remainder, taps, first_tap, first_offset;
  };

  Divisor grid;
  int lower, stride;  // grid pixel p reads input pixel lower + p * stride + offset
  int spread;         // and writes output pixel p * spread + remainder
  int tap_step, offset_step;
  int filter;
  Phase phase[kMaxAxisPhases];  // those with most taps first, so that the last jobs are short

  static Axis forward(int outputs, int filter, int stride, int padding, int dilation) {
    return {Divisor(outputs), -padding, stride, 1, 1, dilation, filter, {{0, int16_t(filter), 0, 0}}};
  }

  static Axis transposed(int outputs, int filter, int stride, int padding, int dilation) {
    const int common = std::gcd(stride, dilation), reach = (filter - 1) * dilation - padding;
    const int lower = reach > 0 ? -(reach / stride) : ceil_div(-reach, stride);
    Axis axis{Divisor(ceil_div(outputs, stride)), lower, 1, stride, stride / common, -dilation / common, filter};
    for (int remainder = 0; remainder < stride; ++remainder) {
      Phase& phase = axis.phase[remainder] = {int16_t(remainder)};
      for (int tap = filter - 1; tap >= 0; --tap) {
        const int distance = remainder + padding - tap * dilation;
        if (distance % stride != 0) continue;
        ++phase.taps, phase.first_tap = tap, phase.first_offset = distance / stride - lower;
      }
    }
    std::stable_sort(axis.phase, axis.phase + stride, [](Phase a, Phase b) { return a.taps > b.taps; });
    return axis;
  }

  // Calls action(tap, offset) for each tap of a phase.
  template <typename Action>
  __device__ __forceinline__ void walk(int index, Action action) const {
    const Phase taken = phase[index];
#pragma unroll 1
    for (int i = 0; i < taken.taps; ++i) action(taken.first_tap + i * tap_step, taken.first_offset + i * offset_step);
  }
};

struct Unfolding {
  Axis z, y, x;
  Raster phases;
  int images;
  int dimensions;  // of the tensor map: the fewer, the larger the offsets that it takes

  static Unfolding of(const Problem& p) {
    Dims summed = p.output.size;
    if (p.extras.mask == Mask::kUnpool) summed.y /= 2, summed.x /= 2;
    const auto axis = [&](int64_t Triple::* side, int64_t Dims::* size) {
      const auto make = p.form == Form::kTransposed ? Axis::transposed : Axis::forward;
      return make(summed.*size, p.weight.size.*size, p.stride.*side, p.padding.*side, p.dilation.*side);
    };
    Unfolding u{axis(&Triple::z, &Dims::z), axis(&Triple::y, &Dims::y), axis(&Triple::x, &Dims::x)};
    u.phases = Raster::of({u.z.spread, u.y.spread, u.x.spread});
    u.images = p.input.size.n;
    const auto used = [](const Axis& a, int64_t inputs) {
      return inputs > 1 || a.grid.value > 1 || a.filter > 1 || a.spread > 1 || a.lower != 0;
    };
    u.dimensions = used(u.z, p.input.size.z) ? 5 : used(u.y, p.input.size.y) ? 4 : 3;
    return u;
  }

  VK_PORTABLE int pixels() const { return images * z.grid.value * y.grid.value * x.grid.value; }
  VK_PORTABLE int filter_taps() const { return z.filter * y.filter * x.filter; }

  __device__ __forceinline__ Voxel grid_pixel(int index) const {
    const int line = x.grid.quotient(index), plane = y.grid.quotient(line);
    return {z.grid.quotient(plane), z.grid.remainder(plane), y.grid.remainder(line), x.grid.remainder(index)};
  }

  __device__ __forceinline__ Voxel input_corner(int index) const {
    const Voxel at = grid_pixel(index);
    return {at.n, z.lower + at.z * z.stride, y.lower + at.y * y.stride, x.lower + at.x * x.stride};
  }

  // In these, a Pixels holds z, y and x.
  __device__ __forceinline__ Pixels remainders(int phase) const {
    const Pixels at = phases.pixel(phase);
    return {z.phase[at.n].remainder, y.phase[at.y].remainder, x.phase[at.x].remainder};
  }

  __device__ __forceinline__ Voxel output_pixel(int index, Pixels remainders) const {
    const Voxel at = grid_pixel(index);
    return {at.n, at.z * z.spread + remainders.n, at.y * y.spread + remainders.y, at.x * x.spread + remainders.x};
  }

  __device__ __forceinline__ int taps(int phase) const {
    const Pixels at = phases.pixel(phase);
    return z.phase[at.n].taps * y.phase[at.y].taps * x.phase[at.x].taps;
  }

  // Calls action(tap, offsets) for each tap of a phase. Taps are numbered across the whole filter.
  template <typename Action>
  __device__ __forceinline__ void walk(int phase, Action action) const {
    const Pixels at = phases.pixel(phase);
    z.walk(at.n, [&](int tap_z, int dz) {
      y.walk(at.y, [&](int tap_y, int dy) {
        x.walk(at.x,
               [&](int tap_x, int dx) { action((tap_z * y.filter + tap_y) * x.filter + tap_x, Pixels{dz, dy, dx}); });
      });
    });
  }

  // Fetches one row of channels for each pixel of a run. Padding, and images past the last, arrive as zeros.
  // `ranks` are the blocks of the cluster that get it, with 0 for this block alone.
  __device__ __forceinline__ void load(uint32_t to, const CUtensorMap& map, uint32_t barrier, int channel, Voxel at,
                                       Pixels offsets, uint16_t ranks = 0) const {
#define VK_LOAD_AS(rank, coordinates, shifts, multicast, mask)                                                      \
  asm volatile("cp.async.bulk.tensor." rank ".shared::cluster.global.im2col.mbarrier::complete_tx::bytes" multicast \
               " [%0], "                                                                                            \
               "[%1, {%3, " coordinates ", %7}], [%2], {" shifts "}" mask ";" ::"r"(to),                            \
               "l"(&map), "r"(barrier), "r"(channel), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.n),                   \
               "h"(uint16_t(offsets.x)), "h"(uint16_t(offsets.y)), "h"(uint16_t(offsets.n)), "h"(ranks)             \
               : "memory")
#define VK_LOAD(...)                               \
  if (ranks == 0) VK_LOAD_AS(__VA_ARGS__, "", ""); \
  if (ranks != 0) VK_LOAD_AS(__VA_ARGS__, ".multicast::cluster", ", %11")
    if (dimensions == 4) {
      VK_LOAD("4d", "%4, %5", "%8, %9");
    } else if (dimensions == 5) {
      VK_LOAD("5d", "%4, %5, %6", "%8, %9, %10");
    } else {
      VK_LOAD("3d", "%4", "%8");
    }
#undef VK_LOAD
#undef VK_LOAD_AS
  }
};

}  // namespace vk::sm90
