// What the mma.sync kernels need of the GPU: shared memory, and copies into and out of it.
// tests/simulator has a twin of this file and of mma.cuh, with which the same kernels run on a CPU.
#pragma once

#include "common/launch.cuh"

namespace vk::sm80 {

__device__ __forceinline__ char* shared_memory() {
  extern __shared__ __align__(128) char memory[];
  return memory;
}

__device__ __forceinline__ uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Starts a copy of 16 or 4 bytes into shared memory. Unless `real`, it reads nothing and writes zeros.
template <typename Word>
__device__ __forceinline__ void copy_async(char* to, const void* from, bool real) {
#if __CUDA_ARCH__ >= 800
  const int bytes = real ? sizeof(Word) : 0;
  if constexpr (sizeof(Word) == kVectorBytes) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(bytes));
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(to)), "l"(from), "r"(bytes));
  }
#else
  *reinterpret_cast<Word*>(to) = real ? *static_cast<const Word*>(from) : Word{};
#endif
}

// Ends this thread's current group of copies.
__device__ __forceinline__ void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all but the newest kPending groups of this thread.
template <int kPending>
__device__ __forceinline__ void await_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
}

// Reads four matrices of eight 16-byte rows. Lane l names row l % 8 of matrix l / 8, and gets word l % 4 of
// row l / 4 of each.
__device__ __forceinline__ uint4 load_matrices(const char* row) {
  uint4 words = {};
#if __CUDA_ARCH__ >= 750
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(shared_address(row))
               : "memory");
#endif
  return words;
}

}  // namespace vk::sm80
