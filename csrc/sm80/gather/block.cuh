// What the gathering kernels need of the GPU beyond sm80/ptx.cuh. tests/simulator has a twin of this file too.
#pragma once

#include "sm80/ptx.cuh"

namespace vk::gather {

// As load_matrices, but lane l gets the 16-bit elements in column l / 4 of rows 2 (l % 4) and the next.
__device__ __forceinline__ uint4 load_transposed_matrices(const char* row) {
  uint4 words = {};
#if __CUDA_ARCH__ >= 750
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(sm80::shared_address(row))
               : "memory");
#endif
  return words;
}

// As `thread_here`, for an address in global memory, so that the next one is a step from it and not worked out anew.
template <typename T>
__device__ __forceinline__ const T* pinned(const T* address) {
  asm("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
  return address;
}

__device__ __forceinline__ void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

}  // namespace vk::gather
