// The Python face of the kernels. It takes plans and raw pointers, and does not link against PyTorch.
#include "runtime/card.h"
#include "runtime/ladder.h"
#include "runtime/replay.h"
#include "runtime/simt.h"
#include "runtime/sm80_gather.h"
#include "runtime/sm80_mma.h"
#include "runtime/sm90.h"
#include "study/layers.h"
#include "study/microbench.h"

namespace vk {

inline void read(py::handle from, StudyLaunch& to) {
  VK_READ(tn), VK_READ(ti), VK_READ(tx), VK_READ(ty), VK_READ(block);
  to.grid = from.attr("grid").is_none() ? 0 : from.attr("grid").cast<int64_t>();
}

inline void read(py::handle from, MicrobenchPlan& to) {
  VK_READ(kind), VK_READ(blocks), VK_READ(threads), VK_READ(rounds), VK_READ(vectors);
}

PYBIND11_MODULE(_C, module) {
  module.attr("HOST") = kHost;
  module.attr("HAS_CUDA") = bool(VK_CUDA);
  module.attr("HAS_HOPPER") = bool(VK_HOPPER);
  bind_launcher(module);
  bind_replay(module);
  simt::bind(module);
  module.def("study", [](int kernel, py::handle launch, py::handle problem, int device) {
    return Launcher([kernel, l = parse<StudyLaunch>(launch), p = parse<Problem>(problem)](
                        const Call& call) { run_study(static_cast<StudyKernel>(kernel), l, p, call); },
                    device);
  });
#if VK_CUDA
  module.def("describe_card", [](int device) {
    const Card card = describe_card(device);
    return std::tuple(card.built_for, card.shared_bytes, card.ptx_too_new, card.most_threads, card.most_blocks,
                      card.cluster_blocks);
  });
  module.def("cuda_versions", [] {
    const CudaVersions versions = cuda_versions();
    return std::pair(versions.toolkit, versions.driver);
  });
  module.def("microbench", [](py::handle plan, int device) {
    return Launcher([p = parse<MicrobenchPlan>(plan)](const Call& call) { run_microbench(p, call); }, device);
  });
  sm80::bind(module);
  gather::bind(module);
  study::bind_fp32(module);
#endif
#if VK_HOPPER
  sm90::bind(module);
  study::bind_hopper(module);
#endif
}

}  // namespace vk
