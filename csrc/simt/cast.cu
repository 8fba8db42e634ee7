// A thread takes a quad of channels of one tap. Its neighbours take the other taps, so a warp reads whole lines.
#include "common/elements.h"
#include "common/phases.h"
#include "simt/cast.h"

namespace vk::simt {
namespace {

template <typename T>
struct CastWeights : Phases {
  static constexpr int kResidentBlocks = 4;
  static constexpr int kMost = 112;  // that the 4 KB of a kernel's arguments hold
  static constexpr int kRounds = 4, kBlockElements = kRounds * kGroupThreads * kQuad;

  Cast casts[kMost];
  int ends[kMost];  // of each one's blocks

  VK_PORTABLE void work(float*, int block, int thread) const {
    int index = 0;
    VK_ROLLED
    for (int step = 64; step > 0; step /= 2)
      index += index + step < kMost && ends[index + step - 1] <= block ? step : 0;
    const Cast& cast = casts[index];
    const int first_item = (block - (index ? ends[index - 1] : 0)) * kRounds * kGroupThreads + thread;
    Vector<T, kQuad> values[kRounds];
    VK_EACH(round, kRounds) {
      const int item = first_item + round * kGroupThreads,
                first = item / cast.taps * cast.taps * kQuad + item % cast.taps;
      VK_EACH(c, kQuad) values[round].at[c] = T(cast.source[lesser(first + c * cast.taps, cast.elements - 1)]);
    }
    VK_EACH(round, kRounds) {
      const int item = first_item + round * kGroupThreads, channel = item / cast.taps * kQuad;
      const int place = channel + (channel / cast.channels * (cast.taps - 1) + item % cast.taps) * cast.channels;
      if (item * kQuad < cast.elements)
        *reinterpret_cast<Vector<T, kQuad>*>(static_cast<T*>(cast.target) + place) = values[round];
    }
  }
};

template <typename T>
void run_as(std::span<const Cast> casts, const Call& call) {
  using Body = CastWeights<T>;
  for (size_t first = 0; first < casts.size(); first += Body::kMost) {
    Body body{};
    int blocks = 0;
    for (size_t i = 0; i < Body::kMost; ++i) {
      if (first + i < casts.size()) body.casts[i] = casts[first + i];
      body.ends[i] = blocks += ceil_div(body.casts[i].elements, Body::kBlockElements);
    }
    run_phases(body, {blocks, kGroupThreads}, 0, call);
  }
}

}  // namespace

void run_casts(std::span<const Cast> casts, Dtype dtype, const Call& call) {
  dtype == Dtype::kFloat16 ? run_as<Float16>(casts, call) : run_as<Bfloat16>(casts, call);
}

}  // namespace vk::simt
