// Repeats a list of launches in one call from Python. vggkernels/runtime/replay.py records the list.
//
// A list that keeps coming back becomes a CUDA graph. PyTorch's allocator repeats most addresses in a loop, so each
// call rewrites only the kernels whose operands have moved.
#pragma once

#include <algorithm>
#include <array>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "common/kernel_graph.h"
#include "runtime/launcher.h"

namespace vk {

class Replay {
 public:
  // An operand lies this many bytes after one of the addresses that a call brings.
  using Place = std::pair<int, int64_t>;
  // The places of input, weight, bias, output, scale, residual, slopes, kept, mask, second, control and workspace;
  // alpha, beta and slope.
  using Step = std::tuple<Launcher, std::array<Place, 12>, std::array<double, 3>>;
  using Addresses = std::vector<uintptr_t>;

  explicit Replay(std::vector<Step> steps) : steps_(std::move(steps)) {}

  void operator()(const Addresses& addresses, uintptr_t stream, bool overlap, int host_threads) {
    const Call queue{.stream = pointer(stream), .overlap = overlap, .host_threads = host_threads};
#if VK_CUDA
    if (start_as_graph(addresses, queue)) return;
#endif
    for (const Step& step : steps_) launch(step, addresses, queue);
  }

 private:
  static void launch(const Step& step, const Addresses& addresses, Call call) {
    const auto& [launcher, places, numbers] = step;
    const auto at = [&, &places = places](int i) { return pointer(addresses.at(places[i].first) + places[i].second); };
    const auto [alpha, beta, slope] = numbers;
    call.input = at(0), call.weight = at(1), call.bias = at(2), call.output = at(3), call.workspace = at(11);
    call.extras = {at(4), at(5), at(6), at(7), at(8), at(9), at(10), alpha, beta, slope};
    call.device = launcher.device;
    launcher.kernel(call);
  }

  std::vector<Step> steps_;

#if VK_CUDA
  static constexpr int kCallsBeforeGraph = 2;  // a size that is seen only once or twice would not repay one

  struct Graph {
    KernelGraph kernels;
    Addresses addresses;           // that its kernels hold
    std::vector<int> first_nodes;  // of each step
  };

  bool start_as_graph(const Addresses& addresses, const Call& queue) {
    const int device = steps_.size() > 1 ? std::get<Launcher>(steps_[0]).device : kHost;
    if (device == kHost || !queue.overlap) return false;
    const std::lock_guard lock(mutex_);
    const uint64_t context = ++calls_ > kCallsBeforeGraph ? KernelGraph::context_for(device, queue.stream) : 0;
    if (context == 0) return false;
    // Each stream has its own, since a graph never runs beside itself. One that fails halfway is dropped.
    auto& kept = graphs_[{context, queue.stream}];
    std::unique_ptr<Graph> graph = kept ? std::move(kept) : std::unique_ptr<Graph>(new Graph{KernelGraph(device)});
    write(*graph, addresses, queue);
    graph->kernels.start(queue.stream);
    kept = std::move(graph);
    return true;
  }

  void write(Graph& graph, const Addresses& addresses, Call queue) const {
    const bool fresh = graph.addresses.empty();
    const auto moved = [&](const Place& place) { return addresses.at(place.first) != graph.addresses[place.first]; };
    queue.graph = &graph.kernels;
    for (size_t index = 0; index < steps_.size(); ++index) {
      if (fresh) graph.first_nodes.push_back(graph.kernels.place);
      graph.kernels.place = graph.first_nodes[index];
      if (fresh || std::ranges::any_of(std::get<1>(steps_[index]), moved)) launch(steps_[index], addresses, queue);
    }
    graph.addresses = addresses;
  }

  std::mutex mutex_;
  int64_t calls_ = 0;
  std::map<std::pair<uint64_t, void*>, std::unique_ptr<Graph>> graphs_;
#endif
};

inline void bind_replay(py::module_& module) {
  py::class_<Replay>(module, "Replay", py::module_local())
      .def(py::init<std::vector<Replay::Step>>())
      .def("start", &Replay::operator(), py::call_guard<py::gil_scoped_release>());
}

}  // namespace vk
