// The portable block kernels, compiled for the CPU.
#include "portable/bindings.h"

PYBIND11_MODULE(simulated_portable, module) { vk::portable::bind(module); }
