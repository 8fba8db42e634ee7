// A chain of kernels with their arguments, which the driver starts in one call.
//
// It is built node by node. Capturing a stream would fail if another thread synchronised the device meanwhile.
#pragma once

#include <cstdint>
#include <vector>

struct CUgraph_st;
struct CUgraphExec_st;
struct CUgraphNode_st;
struct cudaLaunchConfig_st;

namespace vk {

class KernelGraph {
 public:
  // Names the context in which a graph for this stream would run. It is 0 if the stream should get single launches.
  static uint64_t context_for(int device, void* stream);

  explicit KernelGraph(int device);
  ~KernelGraph();
  KernelGraph(const KernelGraph&) = delete;
  KernelGraph& operator=(const KernelGraph&) = delete;

  // Before the first start, the kernel follows the one before it as it would in a stream. After that it must be the
  // kernel that already has this place, and only its arguments change.
  void add(const void* kernel, const cudaLaunchConfig_st& config, void** arguments);

  int place = 0;  // of the next kernel

  void start(void* stream);

 private:
  int device_;
  CUgraph_st* graph_ = nullptr;
  std::vector<CUgraphNode_st*> nodes_;
  CUgraphExec_st* executable_ = nullptr;
};

}  // namespace vk
