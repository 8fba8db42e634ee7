// Repeats a list of launches in one call from Python. vggkernels/runtime/replay.py records the list.
#pragma once

#include <array>
#include <vector>

#include "runtime/launcher.h"

namespace vk {

class Replay {
 public:
  // An operand lies this many bytes after one of the addresses that a call brings.
  using Place = std::pair<int, int64_t>;
  // The places of input, weight, bias, output, scale, residual, slopes, kept, mask and workspace; alpha, beta and
  // slope.
  using Step = std::tuple<Launcher, std::array<Place, 10>, std::array<double, 3>>;

  explicit Replay(std::vector<Step> steps) : steps_(std::move(steps)) {}

  void operator()(const std::vector<uintptr_t>& addresses, uintptr_t stream, bool overlap, int host_threads) const {
    for (const auto& [launcher, places, numbers] : steps_) {
      const auto at = [&, &places = places](int i) { return addresses.at(places[i].first) + places[i].second; };
      const auto [alpha, beta, slope] = numbers;
      launcher(at(0), at(1), at(2), at(3), at(9), stream, overlap, host_threads,
               ExtraTuple{at(4), at(5), at(6), at(7), at(8), alpha, beta, slope});
    }
  }

 private:
  std::vector<Step> steps_;
};

inline void bind_replay(py::module_& module) {
  py::class_<Replay>(module, "Replay", py::module_local())
      .def(py::init<std::vector<Replay::Step>>())
      .def("start", &Replay::operator(), py::call_guard<py::gil_scoped_release>());
}

}  // namespace vk
