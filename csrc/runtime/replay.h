// Repeats a list of launches in one call from Python. vggkernels/runtime/replay.py records the list.
#pragma once

#include <array>
#include <vector>

#include "runtime/graph_cache.h"
#include "runtime/launcher.h"

namespace vk {

class Replay {
 public:
  // An operand lies this many bytes after one of the addresses that a call brings.
  using Place = std::pair<int, int64_t>;
  // The places of input, weight, bias, output, scale, residual, slopes, kept, mask, second and workspace; alpha, beta
  // and slope.
  using Step = std::tuple<Launcher, std::array<Place, 11>, std::array<double, 3>>;
  using Addresses = std::vector<uintptr_t>;

  explicit Replay(std::vector<Step> steps) : steps_(std::move(steps)) {}

  void operator()(const Addresses& addresses, uintptr_t stream, bool overlap, int host_threads) {
    const Call queue{.stream = pointer(stream), .overlap = overlap, .host_threads = host_threads};
    if (!start_as_graph(addresses, queue)) launch_each(addresses, queue);
  }

 private:
  // A graph's first kernel cannot overlap the one before it. That is repaid only where it saves several launches.
  static constexpr int kLeastGraphSteps = 6;

  void launch_each(const Addresses& addresses, Call call) const {
    for (const auto& [launcher, places, numbers] : steps_) {
      const auto at = [&, &places = places](int i) {
        return pointer(addresses.at(places[i].first) + places[i].second);
      };
      const auto [alpha, beta, slope] = numbers;
      call.input = at(0), call.weight = at(1), call.bias = at(2), call.output = at(3), call.workspace = at(10);
      call.extras = {at(4), at(5), at(6), at(7), at(8), at(9), alpha, beta, slope};
      call.device = launcher.device;
      launcher.kernel(call);
    }
  }

  bool start_as_graph(const Addresses& addresses, Call queue) {
#if VK_CUDA
    const int device = steps_.size() < kLeastGraphSteps ? kHost : std::get<Launcher>(steps_[0]).device;
    if (device == kHost || !queue.overlap) return false;
    GraphCache::Key key = addresses;
    key.push_back(KernelGraph::context_for(device, queue.stream));
    return key.back() != 0 && graphs_.start(key, device, queue.stream, [&](KernelGraph* graph) {
      queue.graph = graph;
      launch_each(addresses, queue);
    });
#else
    return false;
#endif
  }

  std::vector<Step> steps_;
#if VK_CUDA
  GraphCache graphs_;
#endif
};

inline void bind_replay(py::module_& module) {
  py::class_<Replay>(module, "Replay", py::module_local())
      .def(py::init<std::vector<Replay::Step>>())
      .def("start", &Replay::operator(), py::call_guard<py::gil_scoped_release>());
}

}  // namespace vk
