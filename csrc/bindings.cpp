// The Python face of the kernels. It takes plans and raw pointers, and does not link against PyTorch.
#include "card.h"
#include "launcher.h"
#include "portable/direct.h"

namespace vk {

PYBIND11_MODULE(_C, module) {
  module.attr("HOST") = kHost;
  module.attr("HAS_CUDA") = bool(VK_CUDA);
  module.attr("HAS_HOPPER") = bool(VK_HOPPER);
  module.def("direct", [](py::handle problem, int device) {
    return launcher([p = parse<Problem>(problem)](const Call& call) { run_direct(p, call); }, device);
  });
  module.def("study", [](int kernel, py::handle launch, py::handle problem, int device) {
    return launcher([kernel, l = parse<StudyLaunch>(launch), p = parse<Problem>(problem)](
                        const Call& call) { run_study(static_cast<StudyKernel>(kernel), l, p, call); },
                    device);
  });
#if VK_CUDA
  module.def("describe_card", [](int device) {
    const Card card = describe_card(device);
    return std::pair(card.built_for, card.shared_bytes);
  });
  module.def("microbench", [](py::handle plan, int device) {
    return launcher([p = parse<MicrobenchPlan>(plan)](const Call& call) { run_microbench(p, call); }, device);
  });
  module.def("mma", planned_launcher<portable::MmaPlan, portable::run_mma>);
  module.def("product", planned_launcher<portable::ProductPlan, portable::run_product>);
#endif
#if VK_HOPPER
  module.def("tiled", planned_launcher<hopper::TiledPlan, hopper::run_tiled>);
  module.def("stream", planned_launcher<hopper::StreamPlan, hopper::run_stream>);
  module.def("matvec", planned_launcher<hopper::MatvecPlan, hopper::run_matvec>);
  module.def("first_layer", planned_launcher<hopper::FirstLayerPlan, hopper::run_first_layer>);
#endif
}

}  // namespace vk
