// The implicit matrix product that convolution.cu and weight_gradient.cu share.
//
// A block owns a tile of rows and columns of one group and phase, and one split of their sum. It keeps tables of
// sites in shared memory: for its rows and columns once, and for the sum's indices a batch at a time, so that the main
// loop decodes no index. A `Role` says what rows, columns and the sum's indices are.
#pragma once

#include <stdexcept>
#include <tuple>

#include "sm80/gather/parts.h"
#include "sm80/gather/tile.cuh"
#include "sm80/pack.h"

namespace vk::gather {

template <int kRows_, int kColumns_, int kRowWarps, int kResidentBlocks_>
struct BlockShape {
  static constexpr int kRows = kRows_, kColumns = kColumns_;
  static constexpr int kResidentBlocks = kResidentBlocks_;  // that registers must leave room for
  static constexpr int kWarpRows = kRows / kRowWarps, kWarpColumns = kColumns * kRowWarps * kWarp / kThreads;

  __device__ __forceinline__ static int first_row() { return threadIdx.x / kWarp % kRowWarps * kWarpRows; }
  __device__ __forceinline__ static int first_column() { return threadIdx.x / kWarp / kRowWarps * kWarpColumns; }
};

// As in vggkernels/planner/sm80/gather/shapes.py.
using BlockShapes = std::tuple<BlockShape<128, 128, 2, 2>, BlockShape<128, 64, 4, 2>, BlockShape<64, 32, 4, 4>,
                               BlockShape<128, 16, 8, 4>, BlockShape<32, 64, 2, 4>>;
constexpr size_t kPlanarShapes = 3;  // the first few are also built for planar tiles
constexpr int kSlices = 4;           // in one step
constexpr int kMostStages = 5;

template <typename T>
struct GemmArguments {
  Geometry geometry;
  Operand input, other;
  Target<T> target;
  Divisor column_tiles, phases, groups, row_tiles;  // the digits of a block's index, least first
  int split_steps, stages;
};

// Blocks that read the same pixels are neighbours, so that they meet in L2.
struct Job {
  int column, phase, group, row, split;

  template <typename Shape, typename T>
  __device__ __forceinline__ static Job of(const GemmArguments<T>& a) {
    int index = blockIdx.x;
    const int column = a.column_tiles.take(index), phase = a.phases.take(index);
    const int group = a.groups.take(index), row = a.row_tiles.take(index);
    return {column * Shape::kColumns, phase, group, row * Shape::kRows, index};
  }
};

// What a row reads, and where its results go.
struct Row {
  Site site;
  Spot spot;
};

// What one index of the sum reads of each operand.
struct Summand {
  Site input, other;
};

template <typename Shape>
struct alignas(128) Tables {
  Site inputs[2 * kThreads], others[2 * kThreads];  // two batches of summands
  Site rows[Shape::kRows], columns[Shape::kColumns];
  Spot spots[Shape::kRows];
  Channels<Shape::kColumns> channels;
  Phase phase[kAxes];
};

template <Math kMath, typename Shape, typename Role>
class Gemm {
 public:
  using T = Element<kMath>;
  static constexpr int kDepth = kSlices * kSliceBytes / sizeof(T);

  __device__ __forceinline__ explicit Gemm(const GemmArguments<T>& a) : a_(a), job_(Job::of<Shape>(a)) {}

  __device__ __forceinline__ void run() {
    if (threadIdx.x < kAxes) tables().phase[threadIdx.x] = a_.geometry.phase(job_.phase, threadIdx.x);
    __syncthreads();
    const int first = job_.split * a_.split_steps * kDepth;
    const int steps = lesser(ceil_div(Role::length(a_, tables().phase) - first, kDepth), a_.split_steps);
    locate_tile();
    locate_summands(first, 0, steps);
    await_previous_kernel_alone();
    if (!Role::kHasEpilogue) fetch_channels();
    accumulate(first, steps);
    __syncthreads();  // the stage takes the place of the pipeline
    stage();
    __syncthreads();
    a_.target.template store_stage<Shape::kRows, Shape::kColumns>(reinterpret_cast<float*>(pipeline()), tables().spots,
                                                                  tables().channels, job_.column, job_.split);
  }

 private:
  using RowTile = Role::template Tile<T, Side::kRows, Shape::kRows, kDepth>;
  using ColumnTile = Role::template Tile<T, Side::kColumns, Shape::kColumns, kDepth>;
  using WarpSums = Sums<kMath, Shape::kWarpRows / kSide, Shape::kWarpColumns / kSide>;
  static constexpr int kSlotBytes = RowTile::kBytes + ColumnTile::kBytes, kBatchSteps = kThreads / kDepth;

  __device__ __forceinline__ static Tables<Shape>& tables() {
    return *reinterpret_cast<Tables<Shape>*>(sm80::shared_memory());
  }
  __device__ __forceinline__ static char* pipeline() { return sm80::shared_memory() + sizeof(Tables<Shape>); }

  __device__ __forceinline__ void locate_tile() const {
    if (threadIdx.x < Shape::kRows) {
      const Row row = Role::row(a_, tables().phase, job_.row + threadIdx.x, job_.group);
      tables().rows[threadIdx.x] = {row.site.offset + job_.group * a_.input.steps.group, row.site.bounds};
      tables().spots[threadIdx.x] = row.spot;
    }
    if (const int own = kThreads - 1 - threadIdx.x; own < Shape::kColumns) {
      const uint32_t offset = job_.group * a_.other.steps.group + (job_.column + own) * Role::column_step(a_);
      tables().columns[own] = plain_site(offset, job_.column + own < a_.target.columns);
    }
  }

  // Fills the tables for the batch that starts at `step`.
  __device__ __forceinline__ void locate_summands(int first, int step, int steps) const {
    const int index = step * kDepth + thread_here();
    if (index >= steps * kDepth) return;
    const Summand summand = Role::summand(a_, tables().phase, first + index);
    tables().inputs[index & (2 * kThreads - 1)] = summand.input;
    tables().others[index & (2 * kThreads - 1)] = summand.other;
  }

  // Copies run stages - 1 steps ahead of the products.
  __device__ __forceinline__ void accumulate(int first, int steps) {
    int filled = 0, read = 0;  // slots
    const auto next = [&](int& slot) {
      char* tiles = pipeline() + slot * kSlotBytes;
      slot = slot + 1 == a_.stages ? 0 : slot + 1;
      return tiles;
    };
#pragma unroll 1
    for (int ahead = 0; ahead < (steps > 0 ? steps : 0) + a_.stages - 1; ++ahead) {
      await_step();
      if (ahead < steps) fetch(next(filled), ahead);
      sm80::commit_copies();
      if (ahead % kBatchSteps == 0) locate_summands(first, ahead + kBatchSteps, steps);
      if (Role::kHasEpilogue && ahead == 0) fetch_channels();
      if (ahead >= a_.stages - 1) multiply_step(next(read));
    }
  }

  __device__ __forceinline__ void fetch_channels() const {
    const int column = thread_here();
    if (column < Shape::kColumns) a_.target.fetch(tables().channels, column, job_.group, job_.column + column);
  }

  template <int kStages = 2>
  __device__ __forceinline__ void await_step() const {
    if (kStages == kMostStages || a_.stages == kStages) {
      sm80::await_copies<kStages - 2>();
    } else if constexpr (kStages < kMostStages) {
      await_step<kStages + 1>();
    }
    if constexpr (kStages == 2) __syncthreads();
  }

  __device__ __forceinline__ void fetch(char* tiles, int step) const {
    const int index = step * kDepth & (2 * kThreads - 1);
    ColumnTile::fill(tiles + RowTile::kBytes, a_.other, tables().columns, tables().others + index);
    RowTile::fill(tiles, a_.input, tables().rows, tables().inputs + index);
  }

  __device__ __forceinline__ void multiply_step(const char* tiles) {
    sums_.add_run([&](WarpSums& sums) {
#pragma unroll(kMath == Math::kSplit ? 1 : kSlices)
      for (int slice = 0; slice < kSlices; ++slice) {
        sums.add_slice(
            [&](int i) { return rounded<kMath>(RowTile::fragment(tiles, Shape::first_row() + i * kSide, slice)); },
            [&](int j) {
              return rounded<kMath>(
                  ColumnTile::fragment(tiles + RowTile::kBytes, Shape::first_column() + j * kSide, slice));
            });
      }
    });
  }

  __device__ __forceinline__ void stage() const {
    constexpr int kPitch = Target<T>::template kStagePitch<Shape::kColumns>;
    float* corner = reinterpret_cast<float*>(pipeline()) + Shape::first_row() * kPitch + Shape::first_column();
    const int lane = threadIdx.x % kWarp;
    WarpSums::for_each([&](int i, int j, int k) {
      const int row = i * kSide + RowTile::index_of(k / 2, lane / 4),
                column = j / 2 * kSide + ColumnTile::index_of(j % 2, lane % 4 * 2 + k % 2);
      corner[row * kPitch + column] = sums_.at[i][j][k];
    });
  }

  const GemmArguments<T>& a_;
  const Job job_;
  WarpSums sums_;
};

// Split sums need more registers, and so do Turing's shorter products.
template <Math kMath, typename Shape, typename Role>
__global__ void __launch_bounds__(kThreads,
                                  (kMath == Math::kSplit ? 2 : Shape::kResidentBlocks) - !kHasMma<Math::kTf32>)
    gathered_product(const __grid_constant__ GemmArguments<Element<kMath>> a) {
  if (!kHasMma<kMath>) return __trap();
  Gemm<kMath, Shape, Role>(a).run();
}

// The operand as the plan wants it, after packing it if need be. `size.c` counts the channels of one group.
inline Operand operand_of(const void* data, const Steps& steps, const Dims& size, const Source& source, uint32_t guards,
                          const Problem& problem, const Call& call) {
  if (source.load_mode != LoadMode::kPacked) return {data, steps, guards, source.load_mode};
  void* packed = static_cast<char*>(call.workspace) + source.offset;
  return {packed, repack(data, steps, size, problem.groups, element_bytes(problem.dtype), packed, call), guards,
          source.load_mode};
}

inline Operand activations_of(const void* data, const Layout& layout, const Source& source, uint32_t guards,
                              const Problem& problem, const Call& call) {
  Dims size = layout.size;
  size.c /= problem.groups;
  return operand_of(data, Steps::of_activations(layout, problem.groups), size, source, guards, problem, call);
}

// A product before it is cut into blocks.
struct Product {
  Geometry geometry;
  Operand input, other;
  Matrix result;
  int rows, length;  // of the longest phase
};

template <Math kMath, typename Role, size_t kIndex = kMath == Math::kSplit>  // its sums leave no room for the first
void run_gemm(const GemmPlan& plan, const Product& product, const Epilogue<Element<kMath>>& epilogue,
              const Call& call) {
  if constexpr (kIndex == (Role::kPlanar ? kPlanarShapes : std::tuple_size_v<BlockShapes>)) {
    throw std::invalid_argument("the gathering kernel is not built for this plan");
  } else if (plan.shape != kIndex) {
    run_gemm<kMath, Role, kIndex + 1>(plan, product, epilogue, call);
  } else {
    using T = Element<kMath>;
    using Shape = std::tuple_element_t<kIndex, BlockShapes>;
    const Matrix& result = product.result;
    const Matrix part = part_of(result, Role::innermost(product.geometry));
    const GemmArguments<T> a = {product.geometry,
                                product.input,
                                product.other,
                                plan.parts ? target_of_parts<T>(part, call.workspace) : Target<T>::of(epilogue, result),
                                Divisor(ceil_div<int>(result.size.c, Shape::kColumns)),
                                Divisor(product.geometry.phases),
                                Divisor(result.groups),
                                Divisor(ceil_div(product.rows, Shape::kRows)),
                                ceil_div(ceil_div(product.length, Gemm<kMath, Shape, Role>::kDepth), plan.split_k),
                                plan.stages};
    const int64_t tiles = int64_t{a.column_tiles.value} * a.phases.value * a.groups.value * a.row_tiles.value;
    launch<gathered_product<kMath, Shape, Role>, Start::kOverlapped>(
        {tiles * plan.split_k, kThreads, plan.shared_bytes}, call, a);
    if (plan.parts) add_parts(result, part, epilogue, plan.split_k, call);
  }
}

// Planar tiles have an operand's pixels side by side, as NCHW has. They are built for TF32, which PyTorch runs in NCHW.
template <template <bool> typename Role, typename EpilogueOf>
void run_product(const GemmPlan& plan, const Product& product, EpilogueOf epilogue_of, const Call& call) {
  if (plan.planar) return run_gemm<Math::kTf32, Role<true>>(plan, product, epilogue_of(float{}), call);
  with_math(plan.math, [&](auto math) {
    run_gemm<math.value, Role<false>>(plan, product, epilogue_of(Element<math.value>{}), call);
  });
}

}  // namespace vk::gather
