// Turns a plan and a problem from Python into a function that launches their kernel.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <functional>
#include <optional>
#include <tuple>

#include "common/activations.h"

namespace vk {

namespace py = pybind11;

// Each struct is filled from the Python object that has the same field names.
#define VK_READ(field) read(from.attr(#field), to.field)

template <typename T>
inline void read(py::handle from, T& to) {
  if constexpr (std::is_enum_v<T>) {
    to = static_cast<T>(from.attr("value").cast<int>());
  } else {
    to = from.cast<T>();
  }
}

inline void read(py::handle from, Pair& to) { VK_READ(y), VK_READ(x); }
inline void read(py::handle from, Triple& to) { VK_READ(z), VK_READ(y), VK_READ(x); }
inline void read(py::handle from, Pixels& to) { VK_READ(n), VK_READ(y), VK_READ(x); }
inline void read(py::handle from, Dims& to) { VK_READ(n), VK_READ(c), VK_READ(z), VK_READ(y), VK_READ(x); }
inline void read(py::handle from, Layout& to) { VK_READ(size), VK_READ(stride); }

inline void read(py::handle from, Extras& to) {
  VK_READ(scaled), VK_READ(wide), VK_READ(float_channels), VK_READ(keep), VK_READ(mask);
  VK_READ(moments), VK_READ(scale_stride), VK_READ(slope_stride);
  VK_READ(guarded), VK_READ(gathered_from), VK_READ(scattered_to);
  to.has_residual = !from.attr("residual").is_none();
  if (to.has_residual) VK_READ(residual);
  to.has_second = !from.attr("second").is_none();
  if (to.has_second) VK_READ(second);
  if (to.keep != Keep::kNothing) VK_READ(kept);
}

inline void read(py::handle from, Problem& to) {
  VK_READ(dtype), VK_READ(output_dtype), VK_READ(form), VK_READ(input), VK_READ(weight), VK_READ(output);
  VK_READ(stride), VK_READ(padding), VK_READ(dilation), VK_READ(groups), VK_READ(group_stride);
  VK_READ(bias_stride), VK_READ(pool), VK_READ(activation), VK_READ(extras);
  Activations::require(to.activation);
}

template <typename T>
T parse(py::handle from) {
  T to{};
  read(from, to);
  return to;
}

using Kernel = std::function<void(const Call&)>;

inline void* pointer(uintptr_t address) { return reinterpret_cast<void*>(address); }

// The fields of ExtraOperands, in order.
using ExtraTuple =
    std::tuple<uintptr_t, uintptr_t, uintptr_t, uintptr_t, uintptr_t, uintptr_t, uintptr_t, double, double, double>;

inline ExtraOperands extra_operands(const ExtraTuple& values) {
  const auto [scale, residual, slopes, kept, mask, second, control, alpha, beta, slope] = values;
  return {pointer(scale),  pointer(residual), pointer(slopes), pointer(kept), pointer(mask),
          pointer(second), pointer(control),  alpha,           beta,          slope};
}

// A kernel bound to its problem and device, so that a call passes only what changes.
struct Launcher {
  Kernel kernel;
  int device;

  void operator()(uintptr_t input, uintptr_t weight, uintptr_t bias, uintptr_t output, uintptr_t workspace,
                  uintptr_t stream, bool overlap, int host_threads, const std::optional<ExtraTuple>& extras) const {
    kernel({pointer(input), pointer(weight), pointer(bias), pointer(output), pointer(workspace), device,
            pointer(stream), overlap, host_threads, extras ? extra_operands(*extras) : ExtraOperands{}});
  }
};

inline void bind_launcher(py::module_& module) {
  py::class_<Launcher>(module, "Launcher", py::module_local())
      .def("start", &Launcher::operator(), py::call_guard<py::gil_scoped_release>());
}

template <typename Plan, void (*kRun)(const Plan&, const Problem&, const Call&)>
Launcher planned_launcher(py::handle plan, py::handle problem, int device) {
  return {[p = parse<Plan>(plan), q = parse<Problem>(problem)](const Call& call) { kRun(p, q, call); }, device};
}

}  // namespace vk
