// Winograd's F(2x2, 3x3) in fp32: a tile of 2x2 outputs takes 16 products for each input channel, in place of 36.
//
//   outputs = At [sum over the input channels of (G g Gt) * (Bt d B)] A
//
// Here g is a 3x3 filter, d the 4x4 inputs under the tile, and * multiplies position by position. All three transforms
// are fused. The rest is as in the fastest step of product.cu: a thread has four pixels by eight channels, loads
// vectors, reads a line of zeros outside the image, and finds the weights of two chunks in shared memory.
#pragma once

#include "study/lanes.cuh"

namespace vk::study {
namespace {

__device__ __forceinline__ float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }
__device__ __forceinline__ float4 operator-(float4 a, float4 b) { return {a.x - b.x, a.y - b.y, a.z - b.z, a.w - b.w}; }
__device__ __forceinline__ float4 halved(float4 a) { return {a.x / 2, a.y / 2, a.z / 2, a.w / 2}; }

class Winograd {
 public:
  static constexpr int kTile = 2, kFilter = 3, kSide = kTile + kFilter - 1, kPositions = kSide * kSide;
  static constexpr int kChannels = 8, kBlockChannels = kChannelThreadGroups * kChannels;
  static constexpr int kStagedChunks = kThreads / kLanes / kBlockChannels;  // a thread group transforms one filter
  static constexpr int kSharedBytes = kStagedChunks * kPositions * kBlockChannels * kChunk * sizeof(float);

  struct Arguments : Operands {
    Raster tiles;
    Divisor channel_blocks;
  };

  __device__ __forceinline__ explicit Winograd(const Arguments& a) : a_(a), p_(a.problem) {
    const int thread_group = threadIdx.x / kLanes;
    block_channel_ = a.channel_blocks.remainder(blockIdx.x) * kBlockChannels;
    own_channel_ = thread_group / kPixelThreadGroups * kChannels;
    tile_ = a.channel_blocks.quotient(blockIdx.x) * kPixelThreadGroups + thread_group % kPixelThreadGroups;
    const Pixels at = corner() + Pixels{0, -int(p_.padding.y), -int(p_.padding.x)};
    inputs_ = a.input + p_.input.offset(at.n, 0, at.y, at.x);
    VK_EACH(i, kPositions) {
      inside_ |= (unsigned(at.y + i / kSide) < p_.input.size.y && unsigned(at.x + i % kSide) < p_.input.size.x) << i;
    }
  }

  __device__ __forceinline__ void accumulate() {
    for (int first = 0; first < p_.input.size.c; first += kStagedChunks * kChunk) {
      const int input = first + threadIdx.x % kLanes * kQuad;
      stage_weights(input);
#pragma unroll 1
      for (int slot = 0; slot < kStagedChunks; ++slot) multiply(input + slot * kChunk, slot);
    }
  }

  // The output transform is linear, so each lane applies it to its own sums, and only four are left to add up.
  __device__ __forceinline__ void store() const {
    float outputs[kTile][kTile][kChannels];
    VK_EACH(j, kChannels) {
      float rows[kTile][kSide];
      VK_EACH(x, kSide) {
        rows[0][x] = sums_[0][x][j] + sums_[1][x][j] + sums_[2][x][j];
        rows[1][x] = sums_[1][x][j] - sums_[2][x][j] - sums_[3][x][j];
      }
      VK_EACH(y, kTile) {
        outputs[y][0][j] = rows[y][0] + rows[y][1] + rows[y][2];
        outputs[y][1][j] = rows[y][1] - rows[y][2] - rows[y][3];
      }
    }
    const int channel = block_channel_ + own_channel_ + threadIdx.x % kLanes;
    VK_EACH(i, kTile * kTile) {
      const float total = own_total(outputs[i / kTile][i % kTile]);
      const Pixels at = corner() + Pixels{0, i / kTile, i % kTile};
      const Dims& size = p_.output.size;
      if (at.n < size.n && at.y < size.y && at.x < size.x && channel < size.c) a_.store(at, channel, total);
    }
  }

 private:
  // The tile's first output pixel.
  __device__ __forceinline__ Pixels corner() const {
    const Pixels tile = a_.tiles.pixel(tile_);
    return {tile.n, tile.y * kTile, tile.x * kTile};
  }

  __device__ __forceinline__ static float4& staged(int slot, int y, int x, int channel) {
    return staged_quad((slot * kPositions + y * kSide + x) * kBlockChannels + channel);
  }

  // One row of G, applied to three taps.
  __device__ __forceinline__ static float4 transformed_taps(int row, float4 g0, float4 g1, float4 g2) {
    return row == 0 ? g0 : row == 1 ? halved(g0 + g2 + g1) : row == 2 ? halved(g0 + g2 - g1) : g2;
  }

  // One row of Bt, applied to four inputs.
  __device__ __forceinline__ static float4 transformed_inputs(int row, float4 d0, float4 d1, float4 d2, float4 d3) {
    return row == 0 ? d0 - d2 : row == 1 ? d1 + d2 : row == 2 ? d2 - d1 : d1 - d3;
  }

  // An input or an output past the last reads the last, and is never used.
  __device__ __forceinline__ void stage_weights(int first_input) const {
    const int slot = threadIdx.x / kLanes / kBlockChannels, channel = threadIdx.x / kLanes % kBlockChannels;
    const int output = lesser<int>(block_channel_ + channel, p_.weight.size.n - 1);
    const int input = lesser<int>(first_input + slot * kChunk, p_.input.size.c - kQuad);
    float4 g[kFilter][kFilter];
    VK_EACH(y, kFilter) {
      VK_EACH(x, kFilter) g[y][x] = load_quad<true>(a_.weight + p_.weight.offset(output, 0, y, x) + input);
    }
    __syncthreads();
    VK_EACH(y, kSide) {
      float4 row[kFilter];
      VK_EACH(x, kFilter) row[x] = transformed_taps(y, g[0][x], g[1][x], g[2][x]);
      VK_EACH(x, kSide) staged(slot, y, x, channel) = transformed_taps(x, row[0], row[1], row[2]);
    }
    __syncthreads();
  }

  __device__ __forceinline__ float4 load_inputs(int y, int x, int input) const {
    const bool inside = inside_ >> (y * kSide + x) & 1;
    return load_quad<true>(inside ? inputs_ + input + p_.input.offset(0, 0, y, x) : &zeros[threadIdx.x % kLanes].x);
  }

  __device__ __forceinline__ void multiply(int input, int slot) {
    if (input >= p_.input.size.c || tile_ >= a_.tiles.count) return;
    float4 d[kSide][kSide];
    VK_EACH(y, kSide) { VK_EACH(x, kSide) d[y][x] = load_inputs(y, x, input); }
    VK_EACH(y, kSide) {
      float4 row[kSide];
      VK_EACH(x, kSide) row[x] = transformed_inputs(y, d[0][x], d[1][x], d[2][x], d[3][x]);
      VK_EACH(x, kSide) {
        const float4 v = transformed_inputs(x, row[0], row[1], row[2], row[3]);
        VK_EACH(j, kChannels) add_products(sums_[y][x][j], v, staged(slot, y, x, own_channel_ + j));
      }
    }
  }

  const Arguments& a_;
  const Problem& p_;
  int block_channel_, own_channel_, tile_;
  const float* inputs_;  // the first of the 4x4 pixels under the tile
  uint32_t inside_ = 0;  // a bit for each of them that lies in the image
  float sums_[kSide][kSide][kChannels] = {};
};

// A thread has four times the sums of the direct method, so a multiprocessor holds one block and not two.
__global__ void __launch_bounds__(kThreads, 1) winograd_products(const __grid_constant__ Winograd::Arguments a) {
  Winograd winograd(a);
  winograd.accumulate();
  winograd.store();
}

}  // namespace
}  // namespace vk::study
