// Built for the same targets as the portable kernels, so the driver picks the same one for this file as for them.
#include "common/device.cuh"
#include "runtime/card.h"

namespace vk {

static __global__ void empty() {}

// A cluster lies within one GPC, and those differ in size, even between cards of one model.
static std::vector<int> cluster_blocks(int shared_bytes) {
  constexpr unsigned kLargestCluster = 8;  // that every card with clusters has
  check(cudaFuncSetAttribute(empty, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
        "reserving shared memory");
  std::vector<int> blocks;
  for (unsigned size = 1; size <= kLargestCluster; ++size) {
    cudaLaunchAttribute cluster{.id = cudaLaunchAttributeClusterDimension, .val = {.clusterDim = {size, 1, 1}}};
    const cudaLaunchConfig_t config{
        .gridDim = size, .blockDim = 1, .dynamicSmemBytes = size_t(shared_bytes), .attrs = &cluster, .numAttrs = 1};
    int clusters = 0;
    check(cudaOccupancyMaxActiveClusters(&clusters, empty, &config), "counting clusters");
    blocks.push_back(clusters * size);
  }
  return blocks;
}

Card describe_card(int device) {
  const DeviceScope scope(device);
  cudaFuncAttributes attributes = {};
  const cudaError_t status = cudaFuncGetAttributes(&attributes, empty);
  const bool ptx_too_new = status == cudaErrorUnsupportedPtxVersion;
  if (ptx_too_new || status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction) {
    cudaGetLastError();
    return {.ptx_too_new = ptx_too_new};
  }
  check(status, "loading a kernel");
  const int shared_bytes = most_shared_bytes(device);
  const bool clusters = attributes.ptxVersion >= 90 && device_attribute(cudaDevAttrClusterLaunch, device);
  return {attributes.ptxVersion,
          shared_bytes,
          false,
          device_attribute(cudaDevAttrMaxThreadsPerMultiProcessor, device),
          device_attribute(cudaDevAttrMaxBlocksPerMultiprocessor, device),
          clusters ? cluster_blocks(shared_bytes) : std::vector<int>()};
}

CudaVersions cuda_versions() { return {CUDART_VERSION, driver_version()}; }

}  // namespace vk
