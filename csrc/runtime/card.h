// What planning needs to know of a GPU, and PyTorch does not say.
#pragma once

#include <vector>

namespace vk {

struct Card {
  int built_for;     // ten times the compute capability of the portable code that it runs; 0 if there is none
  int shared_bytes;  // the most that a block can have
  bool ptx_too_new;  // the build has only PTX for it, from a later toolkit than the driver can compile
  int most_threads, most_blocks;  // on one multiprocessor
  // How many blocks run at once in clusters of 1, 2, 3 and so on, if each fills a multiprocessor. Empty before Hopper.
  std::vector<int> cluster_blocks;
};

Card describe_card(int device);

// Each is 1000 times a major version of CUDA, plus 10 times the minor one.
struct CudaVersions {
  int toolkit;  // that built the kernels
  int driver;   // the latest that the driver supports; 0 if there is no driver
};

// This works under a driver that is too old for every other call.
CudaVersions cuda_versions();

}  // namespace vk
