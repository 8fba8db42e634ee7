// Talking to CUDA: checked calls, driver functions without libcuda at link time, and the current device.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <atomic>
#include <stdexcept>
#include <string>

namespace vk {

inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // the next call starts clean
  throw std::runtime_error(std::string(action) + " failed: " + cudaGetErrorString(status));
}

inline void check(CUresult status, const char* action) {
  if (status == CUDA_SUCCESS) return;
  throw std::runtime_error(std::string(action) + " failed with CUDA driver error " + std::to_string(status));
}

template <typename Function>
Function* driver_function(const char* name) {
  constexpr unsigned kInterfaceVersion = 12000;
  void* address = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &address, kInterfaceVersion, cudaEnableDefault), name);
  if (address == nullptr) throw std::runtime_error(std::string("the CUDA driver has no ") + name);
  return reinterpret_cast<Function*>(address);
}

inline int most_shared_bytes(int device) {
  int bytes = 0;
  check(cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device), "sizing shared memory");
  return bytes;
}

// Lets a kernel have all the shared memory that the bound device offers a block. Asks once for each device.
template <auto kKernel>
void allow_large_shared_memory(int device) {
  static std::atomic<uint64_t> prepared_devices{0};
  const uint64_t device_bit = device < 64 ? uint64_t{1} << device : 0;
  if (prepared_devices & device_bit) return;
  check(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most_shared_bytes(device)),
        "reserving shared memory");
  prepared_devices |= device_bit;
}

// Binds a device to this thread, then puts back the context that was there. A new thread has none,
// and restoring by device number would create one on device 0.
class DeviceScope {
 public:
  explicit DeviceScope(int device) : previous_(current_context()) {
    thread_local int last_device = -1;
    thread_local CUcontext last_context = nullptr;
    if (device != last_device || previous_ != last_context) {  // otherwise it is bound already, as it usually is
      check(cudaSetDevice(device), "selecting the CUDA device");
      last_context = current_context();
      last_device = device;
    }
    static const auto set_context = driver_function<decltype(cuCtxSetCurrent)>("cuCtxSetCurrent");
    if (previous_ != last_context) restore_ = set_context;
  }
  ~DeviceScope() {
    if (restore_ != nullptr) restore_(previous_);
  }
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  static CUcontext current_context() {
    static const auto get_context = driver_function<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
    CUcontext context = nullptr;
    check(get_context(&context), "reading the CUDA context");
    return context;
  }

  CUcontext previous_;
  decltype(&cuCtxSetCurrent) restore_ = nullptr;
};

}  // namespace vk
