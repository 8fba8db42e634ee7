// Where a block's sums go: through the epilogue into the result, or as parts of a split sum into the workspace.
#pragma once

#include "common/elements.h"
#include "common/epilogue.h"
#include "sm80/gather/geometry.cuh"

namespace vk::gather {

constexpr int kQuad = 4;  // adjacent columns that one thread finishes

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
  bool simple;           // quads of T, with no residual, no split and at most ReLU

  static Target of(const Epilogue<T>& epilogue, const Matrix& matrix) {
    const Steps& s = matrix.steps;
    const bool whole = (s.n | s.group | s.axis[0] | s.axis[1] | s.axis[2] | matrix.size.c) % kQuad == 0;
    const bool aligned = reinterpret_cast<uintptr_t>(epilogue.outputs) % kVectorBytes == 0;
    const bool quads = s.c == 1 && whole && aligned;
    const bool simple = quads && !epilogue.wide && !epilogue.residuals && epilogue.activation <= Activation::kRelu;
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

  // Finishes and stores a stage of kRows x kColumns sums, whose first column is `first`, with kStoringThreads threads.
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
        Four values = four(stage + row * kStagePitch<kColumns>, quad);
        if (spot.output == Spot::kNone) continue;
        finish(values, scale, bias, slope, spot.residual, column);
        store(values, split * split_stride + int(spot.output + column * steps.c), columns - column);
      }
    }
  }

  // Finishes and stores a whole row, of a matrix with at most four columns.
  __device__ __forceinline__ void finish_row(const float (&sums)[kQuad], Spot spot,
                                             const Channels<kQuad>& channels) const {
    Four values = {sums[0], sums[1], sums[2], sums[3]};
    finish(values, four(channels.scale, 0), four(channels.bias, 0), four(channels.slope, 0), spot.residual, 0);
    store(values, spot.output, columns);
  }

  template <int kColumns>
  static constexpr int kStagePitch = kColumns + kQuad;

 private:
  using Four = Vector<float, kQuad>;

  __device__ __forceinline__ static Four four(const float* values, int quad) {
    return reinterpret_cast<const Four*>(values)[quad];
  }

  // The usual case, with no branch in its loop.
  template <int kRows, int kColumns, int kStoringThreads>
  __device__ __forceinline__ void store_simply(const float* stage, const Spot* spots,
                                               const Channels<kColumns>& channels, int first) const {
    constexpr int kQuads = kColumns / kQuad, kRowStep = kStoringThreads / kQuads,
                  kTogether = lesser(kRows / kRowStep, 4);
    const int thread = threadIdx.x % kStoringThreads, quad = thread % kQuads, column = first + quad * kQuad;
    if (column >= columns) return;
    const Four scale = four(channels.scale, quad), bias = four(channels.bias, quad);
    const bool relu = epilogue.activation == Activation::kRelu;
#pragma unroll kTogether
    for (int i = 0; i < kRows; i += kRowStep) {
      const int row = thread / kQuads + i, offset = spots[row].output;
      const Four sums = four(stage + row * kStagePitch<kColumns>, quad);
      Vector<T, kQuad> values;
#pragma unroll
      for (int j = 0; j < kQuad; ++j) {
        const float value = scale.at[j] * sums.at[j] + bias.at[j];
        values.at[j] = static_cast<T>(relu && value < 0 ? 0 : value);
      }
      if (offset != Spot::kNone)
        *reinterpret_cast<Vector<T, kQuad>*>(static_cast<T*>(epilogue.outputs) + (offset + column)) = values;
    }
  }

  __device__ __forceinline__ void finish(Four& values, const Four& scale, const Four& bias, const Four& slope, int row,
                                         int column) const {
#pragma unroll
    for (int i = 0; i < kQuad; ++i) values.at[i] = scale.at[i] * values.at[i] + bias.at[i];
    if (epilogue.residuals != nullptr) {
#pragma unroll
      for (int i = 0; i < kQuad; ++i) {
        values.at[i] += epilogue.residual(int(row + lesser(column + i, columns - 1) * residual.c));
      }
    }
    if (epilogue.activation == Activation::kRelu) {
#pragma unroll
      for (float& value : values.at) value = value < 0 ? 0 : value;  // keeps NaN
    } else if (epilogue.activation != Activation::kNone) {
#pragma unroll
      for (int i = 0; i < kQuad; ++i) values.at[i] = epilogue.activate(values.at[i], slope.at[i]);
    }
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
