// The portable block kernels, compiled for the CPU.
#include "runtime/sm80_mma.h"

PYBIND11_MODULE(simulated_mma, module) { vk::sm80::bind(module); }
