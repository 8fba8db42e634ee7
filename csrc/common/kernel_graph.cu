#include <span>

#include "common/device.cuh"
#include "common/kernel_graph.h"

namespace vk {
namespace {

constexpr int kEdgeDataVersion = 12030;  // the first driver whose graphs can overlap their kernels

// These are the driver's own, since a call of the runtime would open a context on GPU 0 in a thread that has none.
struct Driver {
  CUresult (*exchange_mode)(CUstreamCaptureMode*) =
      driver_function<CUresult(CUstreamCaptureMode*)>("cuThreadExchangeStreamCaptureMode");
  CUresult (*destroy_executable)(CUgraphExec) = driver_function<CUresult(CUgraphExec)>("cuGraphExecDestroy");
  CUresult (*destroy_graph)(CUgraph) = driver_function<CUresult(CUgraph)>("cuGraphDestroy");
};

const Driver& driver() {
  static const Driver functions;
  return functions;
}

// Without this, making or destroying a graph could spoil a capture that is under way in any thread.
class RelaxedCapture {
 public:
  RelaxedCapture() { driver().exchange_mode(&mode_); }
  ~RelaxedCapture() { driver().exchange_mode(&mode_); }

 private:
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

void connect(CUgraph graph, CUgraphNode from, CUgraphNode to, bool overlapped) {
  using AddEdges = CUresult(CUgraph, const CUgraphNode*, const CUgraphNode*, const CUgraphEdgeData*, size_t);
  static const auto add_edges = driver_function<AddEdges>("cuGraphAddDependencies", kEdgeDataVersion);
  CUgraphEdgeData edge = {};
  if (overlapped) {
    edge.from_port = CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC;
    edge.type = CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC;
  }
  check(add_edges(graph, &from, &to, &edge, 1), "connecting a graph's kernels");
}

}  // namespace

// A stream that is being captured records the single launches. One of another context, such as a green one, has
// multiprocessors of its own, which a graph made in this context would ignore.
uint64_t KernelGraph::context_for(int device, void* handle) {
  static const bool supported = driver_version() >= kEdgeDataVersion;
  static const auto context_of = driver_function<CUresult(CUstream, CUcontext*)>("cuStreamGetCtx");
  static const auto identify = driver_function<CUresult(CUcontext, unsigned long long*)>("cuCtxGetId");
  const DeviceScope scope(device);
  const auto stream = static_cast<cudaStream_t>(handle);
  cudaStreamCaptureStatus capture;
  check(cudaStreamIsCapturing(stream, &capture), "inspecting a stream");
  if (!supported || capture != cudaStreamCaptureStatusNone) return 0;
  CUcontext context;
  check(context_of(stream, &context), "reading a stream's context");
  if (context != scope.context()) return 0;
  unsigned long long identity;
  check(identify(context, &identity), "identifying a context");
  return identity + 1;
}

KernelGraph::KernelGraph(int device) : device_(device) {
  const DeviceScope scope(device);
  const RelaxedCapture relaxed;
  check(cudaGraphCreate(&graph_, 0), "making a graph");
}

// The driver frees a running graph when it ends. As the process exits, these calls may fail and it does not matter.
KernelGraph::~KernelGraph() {
  const RelaxedCapture relaxed;
  if (executable_ != nullptr) driver().destroy_executable(executable_);
  driver().destroy_graph(graph_);
}

void KernelGraph::add(const void* kernel, const cudaLaunchConfig_t& config, void** arguments) {
  const cudaKernelNodeParams parameters{const_cast<void*>(kernel), config.gridDim, config.blockDim,
                                        unsigned(config.dynamicSmemBytes), arguments};
  const int own = place++;
  if (executable_ != nullptr) {
    return check(cudaGraphExecKernelNodeSetParams(executable_, nodes_.at(own), &parameters), "updating a graph");
  }
  cudaGraphNode_t node;
  check(cudaGraphAddKernelNode(&node, graph_, nullptr, 0, &parameters), "adding a kernel to a graph");
  bool overlapped = false;
  for (const cudaLaunchAttribute& attribute : std::span(config.attrs, config.numAttrs)) {
    if (attribute.id == cudaLaunchAttributeProgrammaticStreamSerialization) {
      overlapped = true;
    } else {
      check(cudaGraphKernelNodeSetAttribute(node, attribute.id, &attribute.val), "describing a graph's kernel");
    }
  }
  if (own > 0) connect(graph_, nodes_.back(), node, overlapped);
  nodes_.push_back(node);
}

void KernelGraph::start(void* stream) {
  const DeviceScope scope(device_);
  if (executable_ == nullptr) {
    const RelaxedCapture relaxed;
    check(cudaGraphInstantiate(&executable_, graph_), "preparing a graph");
  }
  check(cudaGraphLaunch(executable_, static_cast<cudaStream_t>(stream)), "starting a graph");
}

}  // namespace vk
