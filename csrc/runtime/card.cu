// Built for the same targets as the portable kernels, so the driver picks the same one for this file as for them.
#include "common/device.cuh"
#include "runtime/card.h"

namespace vk {

static __global__ void empty() {}

Card describe_card(int device) {
  const DeviceScope scope(device);
  cudaFuncAttributes attributes = {};
  const cudaError_t status = cudaFuncGetAttributes(&attributes, empty);
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction) {
    cudaGetLastError();
    return {};
  }
  check(status, "loading a kernel");
  return {attributes.ptxVersion, most_shared_bytes(device)};
}

}  // namespace vk
