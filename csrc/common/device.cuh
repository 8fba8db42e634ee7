// Talking to CUDA: checked calls, driver functions without libcuda at link time, and the current device.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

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
Function* driver_function(const char* name, unsigned interface_version = 12000) {
  void* address = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &address, interface_version, cudaEnableDefault), name);
  if (address == nullptr) throw std::runtime_error(std::string("the CUDA driver has no ") + name);
  return reinterpret_cast<Function*>(address);
}

inline int driver_version() {
  int version = 0;
  check(cudaDriverGetVersion(&version), "reading the driver's version");
  return version;
}

inline int device_attribute(cudaDeviceAttr name, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, name, device), "describing the card");
  return value;
}

inline int most_shared_bytes(int device) { return device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device); }
inline int multiprocessors(int device) { return device_attribute(cudaDevAttrMultiProcessorCount, device); }

// Makes a context of the device current, then puts back the one that was there. A context that already belongs to the
// device stays, for it may be a green one. A new thread has none, and restoring by number would create one on device 0.
class DeviceScope {
 public:
  explicit DeviceScope(int device) : previous_(current_context()), context_(previous_) {
    if (previous_ != nullptr && current_device() == device) return;
    static const auto set_context = driver_function<CUresult(CUcontext)>("cuCtxSetCurrent");
    check(cudaSetDevice(device), "selecting the CUDA device");
    restore_ = set_context;
    context_ = current_context();
  }
  ~DeviceScope() {
    if (restore_ != nullptr) restore_(previous_);
  }
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

  CUcontext context() const { return context_; }

 private:
  static CUcontext current_context() {
    static const auto get_context = driver_function<CUresult(CUcontext*)>("cuCtxGetCurrent");
    CUcontext context = nullptr;
    check(get_context(&context), "reading the CUDA context");
    return context;
  }

  static int current_device() {
    static const auto get_device = driver_function<CUresult(CUdevice*)>("cuCtxGetDevice");
    CUdevice device = 0;
    check(get_device(&device), "reading the CUDA context's device");
    return device;
  }

  CUcontext previous_, context_;
  CUresult (*restore_)(CUcontext) = nullptr;
};

}  // namespace vk
