// The ladder's steps, compiled for the CPU.
#include "runtime/ladder.h"

PYBIND11_MODULE(simulated_ladder, module) {
  vk::bind_launcher(module);
  vk::study::bind_fp32(module);
  vk::study::bind_hopper(module);
}
