// How the single-tap kernel lays a tile out in shared memory, and which threads move it.
//
// A stage has lines that run the way the tensor does. The threads that share it take consecutive parts of those lines,
// so that they touch whole cache lines of global memory.
#pragma once

#include "sm80/ptx.cuh"
#include "sm90/numbers.cuh"
#include "sm90/ptx.cuh"

namespace vk::sm90 {

constexpr int kWarpPixels = 16, kGroupPixels = kGroupWarps * kWarpPixels;
constexpr int kPatchColumns = 16, kPatchValues = 8;  // the least that a warp stages at once, and a lane's part of that

// The columns of a box that TMA stores. A tile is a whole number of boxes.
VK_PORTABLE constexpr int box_columns(int columns, int element_bytes) {
  int width = kRowBytes / element_bytes;
  while (columns % width != 0) width -= kPatchColumns;
  return width;
}

// TMA can swizzle rows of 32, 64 and 128 bytes.
VK_PORTABLE constexpr int swizzle_for(int row_bytes) { return kRowBytes % row_bytes == 0 ? row_bytes : 0; }

__device__ __forceinline__ void store_pair(char* at, float first, float second, const Floor<float>& floor) {
  store_shared(shared_address(at), uint2{floor(__float_as_uint(first)), floor(__float_as_uint(second))});
}

__device__ __forceinline__ void load_pair(const char* at, float& first, float& second) {
  const uint2 words = load_shared_pair(shared_address(at));
  first = __uint_as_float(words.x), second = __uint_as_float(words.y);
}

// In channels_last each warp has a stage, with a line for each of its pixels. It lies in boxes, as TMA reads them.
template <typename T, int kColumns>
struct RowStage {
  static constexpr int kThreads = kWarp, kLines = kWarpPixels, kLength = kColumns;
  static constexpr int kBox = box_columns(kColumns, sizeof(T)), kBoxRowBytes = kBox * sizeof(T);

  char* memory;
  uint32_t thread = uint32_t(thread_here()) % kThreads;

  static __device__ __forceinline__ void sync(int) { __syncwarp(); }

  // The pixel of a tile whose offset this thread finds. Each half of a warp has all of the warp's.
  static __device__ __forceinline__ int own_pixel(int warp, bool) {
    return warp * kWarpPixels + uint32_t(thread_here()) % kWarpPixels;
  }

  // The offsets of a place's pixel and of its column. The whole warp must ask.
  static __device__ __forceinline__ int2 offsets(int line, int along, int own, const int* columns) {
    return {__shfl_sync(~0u, own, line), columns[along]};
  }

  // `more` must not leave the box that `along` lies in.
  __device__ __forceinline__ char* place(uint32_t line, uint32_t along, uint32_t more = 0) const {
    constexpr uint32_t kSwizzled = swizzle_for(kBoxRowBytes) ? kBoxRowBytes / kVectorBytes - 1 : 0;
    const uint32_t row = line * kBoxRowBytes, turn = (row / kRowBytes & kSwizzled) * kVectorBytes;
    return memory + (row + ((along % kBox + more) * uint32_t{sizeof(T)} ^ turn)) + along / kBox * kLines * kBoxRowBytes;
  }

  // Between a patch and the accumulators' order.
  __device__ __forceinline__ void write(int column, const float* v, const Floor<T>& floor) const {
    if constexpr (sizeof(T) == 2) {
      store_matrices(shared_address(matrix_row(column)), floor(pack_vector<T>(v)));
    } else {
      VK_EACH(i, kPatchValues / 2) store_pair(pair(column, i), v[2 * i], v[2 * i + 1], floor);
    }
  }

  __device__ __forceinline__ void read(int column, float* v) const {
    if constexpr (sizeof(T) == 2) {
      unpack_vector<T>(sm80::load_matrices(matrix_row(column)), v);
    } else {
      VK_EACH(i, kPatchValues / 2) load_pair(pair(column, i), v[2 * i], v[2 * i + 1]);
    }
  }

  __device__ __forceinline__ char* matrix_row(int column) const {
    return place(thread % kWarpPixels, column, thread / kWarpPixels * 8);
  }
  __device__ __forceinline__ char* pair(int column, int i) const {
    return place(thread / 4 + i % 2 * 8, column, i / 2 * 8 + thread % 4 * 2);
  }
};

// In NCHW each warpgroup has a stage, with a line of floats for each channel. A lane's two rows of M are adjacent
// pixels. The four lanes that have the same pixels use lines that are kLaneLines apart, and meet different banks.
template <int kChannels, int kLaneLines, int kMovers = kWarpgroup>
struct PlaneStage {
  static constexpr int kThreads = kMovers, kLines = kChannels, kLength = kGroupPixels;

  char* memory;
  uint32_t thread = uint32_t(thread_here()) % kThreads;

  static __device__ __forceinline__ void sync(int warp) {
    warp < kGroupWarps ? named_sync(2, kThreads) : named_sync(3, kThreads);
  }

  // A thread moves the same pixels of every line.
  static __device__ __forceinline__ int own_pixel(int warp, bool vectors) {
    return warp / (kThreads / kWarp) * kGroupPixels +
           uint32_t(thread_here()) * (vectors ? kPerVector<float> : 1) % kGroupPixels;
  }

  static __device__ __forceinline__ int2 offsets(int line, int, int own, const int* columns) {
    return {own, columns[line]};
  }

  __device__ __forceinline__ char* place(uint32_t line, uint32_t along) const {
    return memory + (line * kLength + (along ^ line / kLaneLines % 4 * 8)) * uint32_t{sizeof(float)};
  }

  // This lane's two pixels. `line` is that of the first of the four lanes.
  __device__ __forceinline__ char* pair(uint32_t line) const {
    return place(thread % 4 * kLaneLines, thread / 4 * 2) + line * kLength * uint32_t{sizeof(float)};
  }

  __device__ __forceinline__ void write(int column, const float* v, const Floor<float>& floor) const {
    VK_EACH(octet, 2)
    VK_EACH(i, 2) store_pair(pair(column + 8 * octet + i), v[4 * octet + i], v[4 * octet + i + 2], floor);
  }

  __device__ __forceinline__ void read(int column, float* v) const {
    VK_EACH(octet, 2) VK_EACH(i, 2) load_pair(pair(column + 8 * octet + i), v[4 * octet + i], v[4 * octet + i + 2]);
  }
};

// In each round a thread moves kWidth values along a line.
template <typename Stage, int kWidth>
struct Piece {
  static constexpr int kRounds = Stage::kLines * Stage::kLength / kWidth / Stage::kThreads;
  uint32_t line, along;
  char* place;

  __device__ __forceinline__ Piece(const Stage& stage, uint32_t round) {
    constexpr uint32_t kPerLine = Stage::kLength / kWidth;
    if constexpr (Stage::kThreads % kPerLine == 0) {
      line = round * (Stage::kThreads / kPerLine) + stage.thread / kPerLine, along = stage.thread % kPerLine * kWidth;
    } else {
      const uint32_t index = round * Stage::kThreads + stage.thread;
      line = index / kPerLine, along = index % kPerLine * kWidth;
    }
    place = stage.place(line, along);
  }

  // Its offset in a tensor, or -1 where it has no pixel or no column. Each thread gives the offset of its `own_pixel`.
  __device__ __forceinline__ int offset(int own, const int* columns) const {
    const auto [pixel, column] = Stage::offsets(line, along, own, columns);
    return (pixel | column) < 0 ? -1 : pixel + column;
  }
};

}  // namespace vk::sm90
