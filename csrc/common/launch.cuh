// The one way to launch a kernel. tests/simulator has a twin of this file, which runs the kernel on a CPU.
#pragma once

#include <atomic>
#include <type_traits>

#include "common/device.cuh"
#include "common/kernel_graph.h"
#include "common/problem.h"

namespace vk {

// From sm_90 on, an overlapped kernel may start while the kernel before it ends. It must call one of the two functions
// below before it touches global memory, and no load of it may be `ld.global.nc`, which nvcc moves above the wait.
enum class Start { kSerial, kOverlapped };

// The next kernel may start at once.
__device__ __forceinline__ void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents; griddepcontrol.wait;" ::: "memory");
#endif
}

// The next kernel may start only after the wait, so that its blocks leave room for a grid of many waves.
__device__ __forceinline__ void await_previous_kernel_alone() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// threadIdx.x, as a value that the compiler knows nothing about. What is worked out from it stays where it is needed,
// and does not move out of a long loop to fill registers.
__device__ __forceinline__ int thread_here() {
  int index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  __builtin_assume(index >= 0 && index < 1024);
  return index;
}

struct LaunchShape {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
  int cluster = 1;
  int rows = 1, cluster_rows = 1;  // the second dimension of the grid, and of a cluster
};

// What a kernel has to ask of a context, or to learn from it, only once.
template <auto kKernel>
class KernelSetup {
 public:
  static KernelSetup& on(int device) {
    constexpr int kMostDevices = 128;  // that PyTorch can number
    static KernelSetup setups[kMostDevices];
    return setups[device];
  }

  void allow_all_shared_memory(int device, CUcontext context) {
    if (enlarged_ == context) return;
    check(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most_shared_bytes(device)),
          "reserving shared memory");
    enlarged_ = context;
  }

  // A new card may be running code for an older target, which has no wait in it.
  bool awaits_previous_kernel() {
    constexpr int kFirstTargetThatWaits = 90;
    if (target_ == 0) {
      cudaFuncAttributes attributes;
      check(cudaFuncGetAttributes(&attributes, kKernel), "inspecting a kernel");
      target_ = attributes.ptxVersion;
    }
    return target_ >= kFirstTargetThatWaits;
  }

 private:
  std::atomic<CUcontext> enlarged_ = nullptr;
  std::atomic<int> target_ = 0;
};

template <typename... Parameters>
void submit(void (*kernel)(Parameters...), const cudaLaunchConfig_t& config, KernelGraph* graph,
            const std::type_identity_t<Parameters>&... arguments) {
  void* addresses[] = {const_cast<Parameters*>(&arguments)...};
  const void* function = reinterpret_cast<const void*>(kernel);
  if (graph != nullptr) return graph->add(function, config, addresses);
  check(cudaLaunchKernelExC(&config, function, addresses), "launching a kernel");
}

template <auto kKernel, Start kStart = Start::kSerial, typename... Arguments>
void launch(const LaunchShape& shape, const Call& call, const Arguments&... arguments) {
  constexpr int kDefaultSharedBytes = 48 << 10;
  const DeviceScope scope(call.device);
  auto& setup = KernelSetup<kKernel>::on(call.device);
  if (shape.shared_bytes > kDefaultSharedBytes) setup.allow_all_shared_memory(call.device, scope.context());

  cudaLaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (kStart == Start::kOverlapped && call.overlap && setup.awaits_previous_kernel()) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (shape.cluster * shape.cluster_rows > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {unsigned(shape.cluster), unsigned(shape.cluster_rows), 1};
  }
  const cudaLaunchConfig_t config{.gridDim = dim3(shape.blocks, shape.rows),
                                  .blockDim = dim3(shape.threads),
                                  .dynamicSmemBytes = size_t(shape.shared_bytes),
                                  .stream = static_cast<cudaStream_t>(call.stream),
                                  .attrs = attributes,
                                  .numAttrs = count};
  submit(kKernel, config, call.graph, arguments...);
}

// The blocks of an overlapped launch crowd onto the first multiprocessors that come free. Where they are few, asking
// for this much shared memory spreads them.
inline int spreading_bytes(int64_t blocks, int needed, int device) {
  constexpr int kReservedBytes = 1024;  // for each block
  const int share =
      most_shared_bytes(device) / (ceil_div<int64_t>(blocks, multiprocessors(device)) + 1) + kReservedBytes;
  return share > needed ? share : needed;
}

}  // namespace vk
