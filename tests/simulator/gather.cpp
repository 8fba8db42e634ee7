// The gathering kernels, compiled for the CPU.
#include "runtime/sm80_gather.h"

PYBIND11_MODULE(simulated_gather, module) {
  vk::bind_launcher(module);
  vk::gather::bind(module);
}
