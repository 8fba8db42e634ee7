// The gathering kernels, compiled for the CPU.
#include "gather/bindings.h"

PYBIND11_MODULE(simulated_gather, module) { vk::gather::bind(module); }
