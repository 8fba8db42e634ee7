// Where a block's sums go: through the epilogue into the result, or as parts of a split sum into the workspace.
#pragma once

#include "common/elements.h"
#include "common/epilogue.h"
#include "sm80/gather/geometry.cuh"

namespace vk::gather {

// A tensor of results as a matrix. Its rows step by `n` and the axes, and its columns by `group` and `c`.
// So a weight gradient has its input channels in n, and its output channels in c.
struct Matrix {
  Dims size;  // c counts the columns of one group
  int64_t groups;
  Steps steps, residual;

  static Matrix of_output(const Problem& problem) {
    Dims size = problem.output.size;
    size.c /= problem.groups;
    return {size, problem.groups, Steps::of_activations(problem.output, problem.groups),
            Steps::of_activations(problem.extras.residual, problem.groups)};
  }

  static Matrix of_weight(const Problem& problem) {
    auto [size, stride] = problem.weight;
    size.n = size.c, size.c = problem.output.size.c / problem.groups;
    std::swap(stride.n, stride.c);
    return {size, problem.groups, Steps::of(stride, problem.group_stride), {}};
  }

  int64_t elements() const { return size.n * size.c * size.z * size.y * size.x * groups; }
};

// A row's offsets in the result and in the residual.
struct alignas(8) Spot {
  static constexpr int kNone = INT32_MIN;
  int output, residual;
};

// The epilogue's constants for a block's columns.
template <int kColumns>
struct alignas(kVectorBytes) Channels {
  float scale[kColumns], bias[kColumns], slope[kColumns];
};

template <typename T>
struct Target {
  Epilogue<T> epilogue;
  Steps steps, residual;
  int columns;           // of one group
  int64_t split_stride;  // between the parts of a split sum
  bool quads;            // four adjacent columns are one aligned word
  bool down;             // rows are nearer to each other than columns
  bool simple;           // quads of T, with no residual and no split

  static Target of(const Epilogue<T>& epilogue, const Matrix& matrix) {
    const Steps& s = matrix.steps;
    const bool whole = (s.n | s.group | s.axis[0] | s.axis[1] | s.axis[2] | matrix.size.c) % kQuad == 0;
    const bool aligned = reinterpret_cast<uintptr_t>(epilogue.outputs) % kVectorBytes == 0;
    const bool quads = s.c == 1 && whole && aligned;
    const bool simple = quads && !epilogue.wide && !epilogue.residuals;
    return {epilogue, s, matrix.residual, int(matrix.size.c), 0, quads, s.c != 1, simple};
  }

  __device__ __forceinline__ Spot spot(const Point& row, int group, bool real) const {
    return {real ? int(row.offset(steps.n, steps) + group * steps.group) : Spot::kNone,
            int(row.offset(residual.n, residual) + group * residual.group)};
  }

  template <int kColumns>
  __device__ __forceinline__ void fetch(Channels<kColumns>& channels, int index, int group, int column) const {
    const auto [scale, bias, slope] = epilogue.channel(group * columns + lesser(column, columns - 1));
    channels.scale[index] = scale, channels.bias[index] = bias, channels.slope[index] = slope;
  }

  // Stores a stage of kRows x kColumns sums, whose first column is `first`, with kStoringThreads threads.
  template <int kRows, int kColumns, int kStoringThreads = kThreads>
  __device__ __forceinline__ void store_stage(const float* stage, const Spot* spots, const Channels<kColumns>& channels,
                                              int first, int split) const {
    constexpr int kQuads = kColumns / kQuad;
    if (simple) return store_simply<kRows, kColumns, kStoringThreads>(stage, spots, channels, first);
    const int quad_step = down ? kStoringThreads / kWarp : kQuads, row_step = down ? kWarp : kStoringThreads / kQuads;
    const int thread = threadIdx.x % kStoringThreads, first_row = down ? thread % kWarp : thread / kQuads;
#pragma unroll 1
    for (int quad = down ? thread / kWarp : thread % kQuads; quad < kQuads; quad += quad_step) {
      const int column = first + quad * kQuad;
      if (column >= columns) break;
      const Four scale = four(channels.scale, quad), bias = four(channels.bias, quad);
      const Four slope = four(channels.slope, quad);
#pragma unroll 1
      for (int row = first_row; row < kRows; row += row_step) {
        const Spot spot = spots[row];
        const Four sums = four(stage + row * kStagePitch<kColumns>, quad);
        if (spot.output == Spot::kNone) continue;
        store(apply_epilogue(sums, scale, bias, slope, spot.residual, column),
              split * split_stride + int(spot.output + column * steps.c), columns - column);
      }
    }
  }

  // Stores a whole row, of a matrix with at most four columns.
  __device__ __forceinline__ void store_row(const float (&sums)[kQuad], Spot spot,
                                            const Channels<kQuad>& channels) const {
    const Four scale = four(channels.scale, 0), bias = four(channels.bias, 0), slope = four(channels.slope, 0);
    store(apply_epilogue({sums[0], sums[1], sums[2], sums[3]}, scale, bias, slope, spot.residual, 0), spot.output,
          columns);
  }

  template <int kColumns>
  static constexpr int kStagePitch = kColumns + kQuad;

 private:
  using Four = Vector<float, kQuad>;

  __device__ __forceinline__ static Four four(const float* values, int quad) {
    return reinterpret_cast<const Four*>(values)[quad];
  }

  __device__ __forceinline__ static Four affine(Four sums, const Four& scale, const Four& bias) {
    VK_EACH(i, kQuad) sums.at[i] = scale.at[i] * sums.at[i] + bias.at[i];
    return sums;
  }

  template <int kCount>
  __device__ __forceinline__ void activate(Four (&rows)[kCount], const Four& slope) const {
    Activations::with(epilogue.activation, [&](auto function) {
      VK_EACH(row, kCount) VK_EACH(i, kQuad) rows[row].at[i] = function.value(rows[row].at[i], slope.at[i]);
    });
  }

  // The usual case, which takes a few rows at a time.
  template <int kRows, int kColumns, int kStoringThreads>
  __device__ __forceinline__ void store_simply(const float* stage, const Spot* spots,
                                               const Channels<kColumns>& channels, int first) const {
    constexpr int kQuads = kColumns / kQuad, kRowStep = kStoringThreads / kQuads,
                  kTogether = lesser(kRows / kRowStep, 4);
    const int thread = threadIdx.x % kStoringThreads, quad = thread % kQuads, column = first + quad * kQuad;
    static_assert(kRows % (kTogether * kRowStep) == 0);
    if (column >= columns) return;
    const Four scale = four(channels.scale, quad), bias = four(channels.bias, quad);
    const Four slope = four(channels.slope, quad);
#pragma unroll 1
    for (int top = thread / kQuads; top < kRows; top += kTogether * kRowStep) {
      Four rows[kTogether];
      VK_EACH(i, kTogether)
      rows[i] = affine(four(stage + (top + i * kRowStep) * kStagePitch<kColumns>, quad), scale, bias);
      activate(rows, slope);
      VK_EACH(i, kTogether) {
        const int offset = spots[top + i * kRowStep].output;
        const auto [a, b, c, d] = rows[i].at;
        if (offset != Spot::kNone)
          *reinterpret_cast<Vector<T, kQuad>*>(static_cast<T*>(epilogue.outputs) + (offset + column)) = {T(a), T(b),
                                                                                                         T(c), T(d)};
      }
    }
  }

  __device__ __forceinline__ Four apply_epilogue(const Four& sums, const Four& scale, const Four& bias,
                                                 const Four& slope, int row, int column) const {
    Four values[] = {affine(sums, scale, bias)};
    if (epilogue.residuals != nullptr) {
      VK_EACH(i, kQuad) values[0].at[i] += epilogue.residual(int(row + lesser(column + i, columns - 1) * residual.c));
    }
    activate(values, slope);
    return values[0];
  }

  __device__ __forceinline__ void store(const Four& values, int64_t offset, int count) const {
    if (sizeof(T) == 2 && epilogue.wide) {
      store_as<float>(values, offset, count);
    } else {
      store_as<T>(values, offset, count);
    }
  }

  template <typename Stored>
  __device__ __forceinline__ void store_as(const Four& values, int64_t offset, int count) const {
    Stored* to = static_cast<Stored*>(epilogue.outputs) + offset;
    Vector<Stored, kQuad> rounded;
#pragma unroll
    for (int i = 0; i < kQuad; ++i) rounded.at[i] = static_cast<Stored>(values.at[i]);
    if (quads) {
      *reinterpret_cast<Vector<Stored, kQuad>*>(to) = rounded;
    } else {
#pragma unroll
      for (int i = 0; i < kQuad; ++i) {
        if (i < count) to[int(i * steps.c)] = rounded.at[i];
      }
    }
  }
};

}  // namespace vk::gather
