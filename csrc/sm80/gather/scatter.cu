// Transposed convolution into up to four channels, as in the input gradient of a network's first layer.
//
// So few outputs would leave a tensor core nearly empty. Instead a block multiplies each coarse pixel's channels into
// one column for every tap and output, straight from global memory, and parks the columns in shared memory. Each fine
// pixel then adds up the columns that land on it. A block takes one phase of the rows, so it needs only that phase's
// rows of the filter, and taps along z simply lengthen the sum.
#include "sm80/gather/block.cuh"
#include "sm80/gather/patch.cuh"
#include "sm80/gather/plans.h"
#include "sm80/gather/target.cuh"

namespace vk::gather {
namespace {

constexpr int kChunkBytes = 2 * kSliceBytes;  // of one pixel's channels: a vector for each lane of a row
constexpr int kMostPhases = 32;               // along x

template <typename T>
struct Arguments {
  Axis z, y, x;
  const void *input, *weight;
  Steps input_steps, weight_steps;
  Target<T> target;
  Box tiles;  // z counts fine planes
  Divisor box_width, fine_width, outputs, taps_x;
  int tile_y, tile_x, box_pixels, first_x;  // the box of coarse pixels starts at first_x from its tile
  int inputs, chunks, fragments, count, blocks;
  bool vectors;
  int pitch;  // of a column of sums: eight past whole warps, so that a fragment's stores spread over the banks
};

template <Math kMath, int kColumns>
class Scatter {
 public:
  using T = Element<kMath>;
  static constexpr int kChunk = kChunkBytes / sizeof(T);

  __device__ __forceinline__ explicit Scatter(const Arguments<T>& a)
      : a_(a), rows_(a.y.phase(a.y.phases.remainder(blockIdx.x))) {}

  __device__ __forceinline__ void run() const {
    if (threadIdx.x < a_.x.phases.value) {
      const Phase phase = a_.x.phase(threadIdx.x);
      tables().taps[threadIdx.x] = {phase.count,
                                    int(phase.first_tap * a_.outputs.value * a_.pitch) + phase.origin - a_.first_x};
    }
    await_previous_kernel_alone();
    if (threadIdx.x < kFewChannels) a_.target.fetch(tables().channels, threadIdx.x, 0, threadIdx.x);
    fill_weights();
    __syncthreads();
#pragma unroll 1
    for (int tile = a_.y.phases.quotient(blockIdx.x); tile < a_.count; tile += a_.blocks) {
      const Point corner = corner_of(tile);
      if (thread_here() / kWarp * kWarp < a_.box_pixels) make_columns(corner);
      if (a_.vectors && tile + a_.blocks < a_.count) prefetch(corner_of(tile + a_.blocks));
      __syncthreads();
      for (int index = thread_here(); index < a_.tile_y * a_.fine_width.value; index += kThreads)
        add_columns(corner, index);
      __syncthreads();
    }
  }

 private:
  using Bits = BitsOf<T>;
  static constexpr int kFragments = kColumns / kSide, kEighths = kWarp / 8;
  static constexpr int kTogether = kMath == Math::kTf32 && kColumns == 32 ? 4 : 2;  // chunks that are in flight
  using WarpSums = Sums<kMath, kFragments, kWarp / kSide>;

  // Shared memory holds these, the weights in the order of mma's fragments, and the columns.
  struct Tables {
    Channels<kFewChannels> channels;
    struct alignas(8) Taps {
      int count, first;  // `first` is a place among the columns, from that of the pixel
    } taps[kMostPhases];
  };

  // This lane's coarse pixels in a plane. One outside the input has no channels.
  struct Pixels {
    uint32_t offset[kEighths];
    int channels[kEighths];
  };

  __device__ __forceinline__ static Tables& tables() { return *reinterpret_cast<Tables*>(sm80::shared_memory()); }

  // `chunk` counts through the taps along z too.
  __device__ __forceinline__ uint4* weights(int chunk, int fragment) const {
    return reinterpret_cast<uint4*>(&tables() + 1) + (chunk * a_.fragments + fragment) * 2 * kWarp;
  }
  __device__ __forceinline__ float* columns() const {
    return reinterpret_cast<float*>(weights(a_.z.taps * a_.chunks, 0));
  }
  __device__ __forceinline__ int column_count() const { return rows_.count * a_.x.taps * a_.outputs.value; }

  __device__ __forceinline__ void fill_weights() const {
    const int lane = threadIdx.x % kWarp;
#pragma unroll 1
    for (int item = threadIdx.x / kWarp; item < a_.z.taps * a_.chunks * a_.fragments; item += kThreads / kWarp) {
      const int chunk = item / a_.fragments, fragment = item % a_.fragments;
      const int tap_z = chunk / a_.chunks, channel = chunk % a_.chunks * kChunk + lane % 4 * kPerVector<T>;
      const uint4 upper = load_weights(tap_z, fragment * kSide + lane / 4, channel);
      const uint4 lower = load_weights(tap_z, fragment * kSide + lane / 4 + 8, channel);
      weights(chunk, fragment)[lane] = rounded<kMath>(uint4{upper.x, lower.x, upper.y, lower.y});
      weights(chunk, fragment)[lane + kWarp] = rounded<kMath>(uint4{upper.z, lower.z, upper.w, lower.w});
    }
  }

  __device__ __forceinline__ uint4 load_weights(int tap_z, int column, int channel) const {
    const Steps& steps = a_.weight_steps;
    const int output = a_.outputs.take(column), tap_x = a_.taps_x.take(column);
    const Point tap = {output, {tap_z, rows_.first_tap + column * a_.y.tap_skip, tap_x}};
    return load_strided(static_cast<const Bits*>(a_.weight), tap.offset(steps.n, steps) + channel * steps.c, steps.c,
                        column < rows_.count ? a_.inputs - channel : 0);
  }

  __device__ __forceinline__ Point corner_of(int tile) const {
    Point corner = a_.tiles.point(tile);
    corner.at[1] *= a_.tile_y, corner.at[2] *= a_.tile_x;
    return corner;
  }

  // Where a pixel of the box lies in the input's first plane, and whether it is inside.
  __device__ __forceinline__ Site site_of(const Point& corner, int index) const {
    const int y = corner.at[1] + rows_.origin + a_.box_width.quotient(index);
    const int x = corner.at[2] + a_.first_x + a_.box_width.remainder(index);
    const bool real = index < a_.box_pixels && uint32_t(y) < a_.y.input_size && uint32_t(x) < a_.x.input_size;
    return plain_site(Point{corner.lead, {0, y, x}}.offset(a_.input_steps.n, a_.input_steps), real);
  }

  __device__ __forceinline__ Pixels pixels_of(const Point& corner) const {
    const int thread = thread_here(), channel = thread % 4 * kPerVector<T>;
    Pixels pixels;
#pragma unroll
    for (int j = 0; j < kEighths; ++j) {
      const Site site = site_of(corner, thread / kWarp * kWarp + j * 8 + thread % kWarp / 4);
      pixels.offset[j] = site.offset + channel * a_.input_steps.c;
      pixels.channels[j] = site.bounds != 0 ? a_.inputs - channel : 0;
    }
    return pixels;
  }

  // Keeps memory busy while the columns are added up.
  __device__ __forceinline__ void prefetch(const Point& corner) const {
    const Site site = site_of(corner, thread_here());
    if (site.bounds == 0 || a_.z.input_size != 1) return;
#pragma unroll 1
    for (int channel = 0; channel < a_.inputs; channel += kChunk) {
      prefetch_to_l2(static_cast<const T*>(a_.input) + int(site.offset + channel));
    }
  }

  __device__ __forceinline__ void make_columns(const Point& corner) const {
    const Pixels pixels = pixels_of(corner);
    const Phase planes = a_.z.phase(a_.z.phases.remainder(corner.at[0]));
#pragma unroll 1
    for (int first = 0; first * kSide < column_count(); first += kFragments) {
      const int used = ceil_div(column_count(), kSide) - first;
      WarpSums sums;
#pragma unroll 1
      for (int tap = 0; tap < planes.count; ++tap) {
        const int z = a_.z.phases.quotient(corner.at[0]) + planes.origin + tap * a_.z.tap_step.value;
        if (uint32_t(z) >= a_.z.input_size) continue;
        const uint4* own = weights((planes.first_tap + tap * a_.z.tap_skip) * a_.chunks, first) + thread_here() % kWarp;
        if (a_.vectors) {
          add_plane<true, kTogether>(sums, pixels, z, own, used);
        } else {
          add_plane<false, sizeof(T) == 2 ? kTogether / 2 : kTogether>(sums, pixels, z, own, used);
        }
      }
      park(sums, first);
    }
  }

  template <bool kVectors, int kChunks>
  __device__ __forceinline__ void add_plane(WarpSums& total, const Pixels& pixels, int z, const uint4* own,
                                            int used) const {
    const Bits* input = static_cast<const Bits*>(a_.input);
#pragma unroll 1
    for (int first = 0; first < a_.chunks; first += kChunks) {
      uint4 loaded[kChunks][kEighths];
#pragma unroll
      for (int i = 0; i < kChunks * kEighths; ++i) {
        const int j = i / kChunks, channel = (first + i % kChunks) * kChunk, count = pixels.channels[j] - channel;
        const uint32_t step = kVectors ? 1 : a_.input_steps.c;
        const uint32_t offset = pixels.offset[j] + z * a_.input_steps.axis[0] + channel * step;
        if constexpr (kVectors) {
          loaded[i % kChunks][j] = count > 0 ? *reinterpret_cast<const uint4*>(input + int(offset)) : uint4{};
        } else {
          loaded[i % kChunks][j] = load_strided(input, offset, step, count);
        }
      }
      total.add_run([&](WarpSums& sums) {
#pragma unroll
        for (int i = 0; i < kChunks; ++i) {
          if (first + i < a_.chunks) add_chunk(sums, loaded[i], own + (first + i) * a_.fragments * 2 * kWarp, used);
        }
      });
    }
  }

  __device__ __forceinline__ static void add_chunk(WarpSums& sums, const uint4 (&loaded)[kEighths], const uint4* own,
                                                   int used) {
#pragma unroll
    for (int slice = 0; slice < 2; ++slice) {
      const auto pixels = [&](int j) {
        const uint4 a = loaded[2 * j], b = loaded[2 * j + 1];
        return rounded<kMath>(slice == 0 ? uint4{a.x, a.y, b.x, b.y} : uint4{a.z, a.w, b.z, b.w});
      };
      sums.add_slice([&](int i) { return own[(2 * i + slice) * kWarp]; }, pixels, used);
    }
  }

  __device__ __forceinline__ void park(const WarpSums& sums, int first) const {
    const int thread = thread_here(), column = first * kSide + thread % kWarp / 4;
    float* own = columns() + column * a_.pitch + thread / kWarp * kWarp + thread % 4 * 2;
    WarpSums::for_each([&](int i, int j, int k) {
      const int down = i * kSide + k / 2 * 8;
      if (k % 2 != 0 || column + down >= column_count()) return;
      *reinterpret_cast<float2*>(own + down * a_.pitch + j * 8) = {sums.at[i][j][k], sums.at[i][j][(k + 1) % 4]};
    });
  }

  // For one fine pixel of the tile.
  __device__ __forceinline__ void add_columns(const Point& corner, int index) const {
    const int x = a_.fine_width.take(index), outputs = a_.outputs.value;
    const Point pixel = {corner.lead,
                         {corner.at[0], int((corner.at[1] + index) * a_.y.phases.value) + rows_.first_pixel,
                          int(corner.at[2] * a_.x.phases.value) + x}};
    if (pixel.at[1] >= a_.y.output_size || pixel.at[2] >= a_.x.output_size) return;
    const auto [count, first] = tables().taps[a_.x.phases.remainder(x)];
    const int step_y = a_.x.taps * outputs * a_.pitch + a_.y.tap_step.value * a_.box_width.value;
    const int step_x = a_.x.tap_skip * outputs * a_.pitch + a_.x.tap_step.value;
    const float* line = columns() + first + index * a_.box_width.value + a_.x.phases.quotient(x);
    float sums[kFewChannels] = {};
#pragma unroll 1
    for (int tap_y = 0; tap_y < rows_.count; ++tap_y, line += step_y) {
      const float* own = line;
#pragma unroll 1
      for (int left = count; left > 0; --left, own += step_x) {
#pragma unroll
        for (int c = 0; c < kFewChannels; ++c)
          sums[c] += own[lesser(c, outputs - 1) * a_.pitch];  // spares repeat the last
      }
    }
    a_.target.store_row(sums, a_.target.spot(pixel, 0, true), tables().channels);
  }

  const Arguments<T>& a_;
  const Phase rows_;
};

template <Math kMath, int kColumns>
__global__ void __launch_bounds__(kThreads, kMath == Math::kSplit ? 1 : 2)
    scatter_columns(const __grid_constant__ Arguments<Element<kMath>> a) {
  if (!kHasMma<kMath>) return __trap();
  Scatter<kMath, kColumns>(a).run();
}

template <Math kMath, int kColumns>
void run_with(const ScatterPlan& plan, const Problem& problem, const Call& call) {
  using T = Element<kMath>;
  const int inputs = problem.input.size.c, outputs = problem.output.size.c;
  const Geometry geometry = Geometry::of(problem, problem.stride, inputs);
  const auto& [z, y, x] = geometry.axes;
  const int stride = x.phases.value, first_x = -floor_div((x.taps - 1) * x.dilation - x.padding, stride);
  const int width = plan.tile.x + floor_div(stride - 1 + x.padding, stride) - first_x;
  const int height = plan.tile.y + (y.most_taps.value - 1) * y.tap_step.value;
  const Box tiles = Box::of(
      Triple{z.output_size, ceil_div<int>(y.pixels.value, plan.tile.y), ceil_div<int>(x.pixels.value, plan.tile.x)});
  const Arguments<T> a = {z,
                          y,
                          x,
                          call.input,
                          call.weight,
                          Steps::of(problem.input.stride, 0),
                          Steps::of(problem.weight.stride, 0),
                          Target<T>::of(Epilogue<T>::of(problem, call), Matrix::of_output(problem)),
                          tiles,
                          Divisor(width),
                          Divisor(plan.tile.x * stride),
                          Divisor(outputs),
                          Divisor(x.taps),
                          int(plan.tile.y),
                          int(plan.tile.x),
                          width * height,
                          first_x,
                          inputs,
                          ceil_div(inputs, Scatter<kMath, kColumns>::kChunk),
                          ceil_div<int>(y.most_taps.value * x.taps * outputs, kSide),
                          int(problem.input.size.n * tiles.volume),
                          plan.blocks,
                          plan.vectors,
                          ceil_div(width * height, kWarp) * kWarp + 8};
  launch<scatter_columns<kMath, kColumns>, Start::kOverlapped>(
      {plan.blocks * y.phases.value, kThreads, plan.shared_bytes}, call, a);
}

}  // namespace

void run_scatter(const ScatterPlan& plan, const Problem& given_problem, const Call& given_call) {
  Problem problem = given_problem;
  Call call = given_call;
  turn_into(Form::kTransposed, problem, call);
  with_math(plan.math, [&](auto math) {
    constexpr int kWidest = math.value == Math::kSplit ? 32 : 64;
    (plan.columns == 32 ? run_with<math.value, 32> : run_with<math.value, kWidest>)(plan, problem, call);
  });
}

}  // namespace vk::gather
