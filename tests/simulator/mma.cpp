// The mma.sync kernel, compiled for the CPU.
#include "runtime/sm80_mma.h"

PYBIND11_MODULE(simulated_mma, module) {
  vk::bind_launcher(module);
  vk::sm80::bind(module);
}
