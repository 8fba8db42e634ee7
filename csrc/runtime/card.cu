// Built for the same targets as the portable kernels, so the driver picks the same one for this file as for them.
#include "common/device.cuh"
#include "runtime/card.h"

namespace vk {

static __global__ void empty() {}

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
  return {attributes.ptxVersion, most_shared_bytes(device)};
}

CudaVersions cuda_versions() {
  int driver = 0;
  check(cudaDriverGetVersion(&driver), "reading the driver's version");
  return {CUDART_VERSION, driver};
}

}  // namespace vk
