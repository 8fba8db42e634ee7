// What the gathering kernels need of the GPU beyond portable/block.cuh. tests/simulator has a twin of this file too.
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

// threadIdx.x, as a value that the compiler knows nothing about. What is worked out from it stays where it is needed,
// and does not move out of a long loop to fill registers.
__device__ __forceinline__ int thread_here() {
  int index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  __builtin_assume(index >= 0 && index < 1024);
  return index;
}

// Likewise for an address in global memory, so that the next one is a step from it and not worked out anew.
template <typename T>
__device__ __forceinline__ const T* pinned(const T* address) {
  asm("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
  return address;
}

__device__ __forceinline__ void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// From sm_90 a kernel may start while the one before it ends. It must call this before it touches global memory.
__device__ __forceinline__ void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Whether the code that this device runs has that wait in it. A new card may be running an older target's code.
template <auto kKernel>
bool awaits_earlier_kernels(int device) {
  constexpr int kDevices = 64;
  static std::atomic<int> targets[kDevices];
  if (device >= kDevices) return false;
  if (targets[device] == 0) {
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, kKernel), "inspecting a gathering kernel");
    targets[device] = attributes.ptxVersion;
  }
  return targets[device] >= 90;
}

template <auto kKernel, typename Arguments>
void launch(int64_t blocks, int threads, int shared_bytes, const Call& call, const Arguments& arguments) {
  const DeviceScope scope(call.device);
  allow_large_shared_memory<kKernel>(call.device);
  cudaLaunchAttribute overlap = {cudaLaunchAttributeProgrammaticStreamSerialization};
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config = {dim3(blocks),
                                     dim3(threads),
                                     size_t(shared_bytes),
                                     static_cast<cudaStream_t>(call.stream),
                                     &overlap,
                                     call.overlap && awaits_earlier_kernels<kKernel>(call.device)};
  check(cudaLaunchKernelEx(&config, kKernel, arguments), "launching a gathering kernel");
}

}  // namespace vk::gather
