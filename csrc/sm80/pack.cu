#include "sm80/gather/block.cuh"
#include "sm80/gather/loads.cuh"
#include "sm80/pack.h"

namespace vk::gather {
namespace {

// A block turns 32 pixels by 8 vectors around, so that it reads along pixels and writes along channels.
constexpr int kVectors = kThreads / kWarp, kPitch = kVectors + 1;

struct Arguments {
  const void* from;
  uint4* to;
  Steps steps;
  Box image;
  Divisor group_vectors, vector_blocks;
  int pixels, vectors, channels;
  bool down;  // whether pixels are nearer to each other than channels
};

template <typename Bits>
__device__ __forceinline__ uint4 load_vector(const Arguments& a, int index, int vector) {
  const bool real = index < a.pixels && vector < a.vectors;
  const int first = a.group_vectors.take(vector) * kPerVector<Bits>;
  const uint32_t offset = a.image.point(index).offset(a.steps.n, a.steps) + vector * a.steps.group + first * a.steps.c;
  return load_strided(static_cast<const Bits*>(a.from), offset, a.steps.c, real ? a.channels - first : 0);
}

template <typename Bits>
__global__ void __launch_bounds__(kThreads) repack_channels(const __grid_constant__ Arguments a) {
  const int first_pixel = a.vector_blocks.quotient(blockIdx.x) * kWarp;
  const int first_vector = a.vector_blocks.remainder(blockIdx.x) * kVectors;
  const int pixel = threadIdx.x / kVectors, vector = threadIdx.x % kVectors;
  const int read_pixel = a.down ? threadIdx.x % kWarp : pixel, read_vector = a.down ? threadIdx.x / kWarp : vector;
  await_previous_kernel_alone();
  reinterpret_cast<uint4*>(sm80::shared_memory())[read_pixel * kPitch + read_vector] =
      load_vector<Bits>(a, first_pixel + read_pixel, first_vector + read_vector);
  __syncthreads();
  if (first_pixel + pixel >= a.pixels || first_vector + vector >= a.vectors) return;
  a.to[(first_pixel + pixel) * a.vectors + first_vector + vector] =
      reinterpret_cast<const uint4*>(sm80::shared_memory())[pixel * kPitch + vector];
}

}  // namespace

Steps repack(const void* from, const Steps& steps, const Dims& size, int groups, int element_bytes, void* to,
             const Call& call) {
  const int per_vector = kVectorBytes / element_bytes, group_vectors = ceil_div<int>(size.c, per_vector);
  const int pixels = size.n * size.z * size.y * size.x, vectors = groups * group_vectors;
  const Arguments a = {from,
                       static_cast<uint4*>(to),
                       steps,
                       Box::of(size),
                       Divisor(group_vectors),
                       Divisor(ceil_div(vectors, kVectors)),
                       pixels,
                       vectors,
                       int(size.c),
                       steps.c != 1};
  const int64_t blocks = int64_t{ceil_div(pixels, kWarp)} * a.vector_blocks.value;
  const LaunchShape shape{blocks, kThreads, kWarp * kPitch * kVectorBytes};
  element_bytes == 2 ? launch<repack_channels<uint16_t>, Start::kOverlapped>(shape, call, a)
                     : launch<repack_channels<uint32_t>, Start::kOverlapped>(shape, call, a);
  const int64_t x = vectors * per_vector, y = x * size.x, z = y * size.y;
  return Steps::of({z * size.z, 1, z, y, x}, group_vectors * per_vector);
}

}  // namespace vk::gather
