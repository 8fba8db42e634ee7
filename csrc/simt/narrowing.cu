// The factors of narrowing.h, and the weights that go with them. norm.cu narrows the input.
#include <cfloat>

#include "common/divisor.h"
#include "common/epilogue.h"
#include "common/phases.h"
#include "simt/narrowing.h"
#include "simt/plans.h"

namespace vk::simt {
namespace {

constexpr float kLeastBound = 0x1p-110f, kMostBound = 0x1p125f;  // so that every factor is a normal float

// The largest power of two that keeps `bound` within `top`. A bound that is near infinity or NaN gives NaN.
VK_PORTABLE float factor_for(float bound, float top) {
  constexpr uint32_t kExponent = 0x7f800000;
  const float ratio = top * reciprocal(std::fmax(bound, kLeastBound));
  return bound <= kMostBound ? same_bits<float>(same_bits<uint32_t>(ratio) & kExponent) : NAN;
}

// Of a normal power of two, exactly.
VK_PORTABLE float inverse_of(float factor) {
  constexpr uint32_t kTwiceOne = 0x7f000000;
  return factor == factor ? same_bits<float>(kTwiceOne - same_bits<uint32_t>(factor)) : factor;
}

// The norm's scale and bias are the problem's. It also lowers the guard.
template <typename T>
struct FindFactors : Phases {
  static constexpr int kResidentBlocks = 1;
  Epilogue<T> norm;
  void* control;
  int channels;
  float reach, top;

  VK_PORTABLE void work(float*, int block, int thread) const {
    const int c = block * kGroupThreads + thread;
    if (c == 0) *static_cast<Guard*>(control) = {};
    if (c >= channels) return;
    const auto own = norm.channel(c);
    factors_of(control)[c] = factor_for(std::fabs(own.scale) * reach + std::fabs(own.bias), top);
  }
};

// A block takes a filter, and writes it with its channels innermost. The kept tensor gets the layer's scales, and then
// its biases, as floats.
template <typename T, typename Narrow>
struct NarrowWeights : Phases {
  static constexpr bool kBefore = true, kAfter = true;
  static constexpr int kResidentBlocks = 4;
  static constexpr int kLostShare = 16;  // the guard is raised if more than one in this many weights loses bits

  // The bits of magnitudes have their order, with NaN above all.
  struct alignas(kVectorBytes) Shared {
    uint32_t largest[kGroupThreads];
    int lost_beyond_share[kGroupThreads];
  };

  const T* weights;
  Layout layout;
  Vector<Narrow, kQuad>* results;
  Epilogue<T> layer;
  float* terms;
  void* control;
  Raster taps;
  Divisor quads, all_taps;

  static VK_PORTABLE uint32_t larger(uint32_t a, uint32_t b) { return a > b ? a : b; }

  VK_PORTABLE int items() const { return taps.count * quads.value; }

  // Calls `action` with each of the thread's quads: its number, the weights, and those divided by their factors.
  // Neighbouring threads take quads that are neighbours in the given weights.
  template <typename Action>
  VK_PORTABLE void each_quad(int filter, int thread, const Action& action) const {
#ifdef __CUDA_ARCH__
#pragma unroll 4
#endif
    for (int item = thread; item < items(); item += kGroupThreads) {
      const bool by_taps = layout.stride.c > 1;
      const int quad = by_taps ? all_taps.quotient(item) : quads.remainder(item), channel = quad * kQuad;
      const int number = by_taps ? all_taps.remainder(item) : quads.quotient(item);
      const Pixels tap = taps.pixel(number);
      const T* first = weights + layout.offset(filter, channel, tap.n, tap.y, tap.x);
      const auto factors = reinterpret_cast<const Vector<float, kQuad>*>(factors_of(control))[quad];
      float given[kQuad], divided[kQuad];
      VK_EACH(c, kQuad) {
        given[c] = float(first[c * layout.stride.c]);
        divided[c] = given[c] * inverse_of(factors.at[c]);
      }
      action(number * quads.value + quad, given, divided);
    }
  }

  VK_PORTABLE void before(float* shared, int filter, int thread) const {
    uint32_t largest = 0;
    each_quad(filter, thread, [&](int, const float*, const float* divided) {
      VK_EACH(c, kQuad) largest = larger(largest, same_bits<uint32_t>(std::fabs(divided[c])));
    });
    reinterpret_cast<Shared*>(shared)->largest[thread] = largest;
  }

  static VK_PORTABLE float filter_factor(const Shared& shared) {
    uint32_t largest = 0;
    for (const uint32_t each : shared.largest) largest = larger(largest, each);
    return factor_for(same_bits<float>(largest), Range<Narrow>::kTop);
  }

  VK_PORTABLE void work(float* memory, int filter, int thread) const {
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    const float factor = filter_factor(shared);
    int beyond = 0;
    each_quad(filter, thread, [&](int item, const float* given, const float* divided) {
      float scaled[kQuad];
      VK_EACH(c, kQuad) {
        scaled[c] = divided[c] * factor;
        if (given[c] != 0) beyond += std::fabs(scaled[c]) < Range<Narrow>::kLeast ? kLostShare - 1 : -1;
      }
      results[int64_t{filter} * items() + item] = vector_of<Narrow>(scaled);
    });
    shared.lost_beyond_share[thread] = beyond;
    if (thread > 0) return;
    const auto own = layer.channel(filter);
    const float scale = own.scale * inverse_of(factor), size = std::fabs(scale);
    terms[filter] = scale, terms[layout.size.n + filter] = own.bias;
    if (Range<Narrow>::kLeast > 0 && own.scale != 0 && !(size >= FLT_MIN && size <= FLT_MAX)) raise_guard(control);
  }

  VK_PORTABLE void after(float* memory, int, int thread) const {
    if (Range<Narrow>::kLeast == 0 || thread > 0) return;
    int beyond = 0;
    for (const int each : reinterpret_cast<Shared*>(memory)->lost_beyond_share) beyond += each;
    if (beyond > 0) raise_guard(control);
  }
};

}  // namespace

void run_factors(const FactorsPlan& plan, const Problem& problem, const Call& call) {
  with_narrowing(problem, [&]<typename T, typename Narrow>() {
    const int channels = problem.input.size.c;
    const FindFactors<T> body{
        {}, Epilogue<T>::of(problem, call), call.extras.kept, channels, float(plan.reach), Range<Narrow>::kTop};
    run_phases(body, {ceil_div(channels, kGroupThreads), kGroupThreads}, 0, call);
  });
}

void run_narrow_weights(const Problem& problem, const Call& call) {
  with_narrowing(problem, [&]<typename T, typename Narrow>() {
    using Body = NarrowWeights<T, Narrow>;
    const Dims& size = problem.input.size;
    const Body body{{},
                    static_cast<const T*>(call.input),
                    problem.input,
                    static_cast<Vector<Narrow, kQuad>*>(call.output),
                    Epilogue<T>::of(problem, call),
                    static_cast<float*>(call.extras.kept),
                    call.extras.control,
                    Raster::of({int(size.z), int(size.y), int(size.x)}),
                    size.c / kQuad,
                    size.z * size.y * size.x};
    run_phases(body, {size.n, kGroupThreads}, sizeof(typename Body::Shared) / sizeof(float), call);
  });
}

}  // namespace vk::simt
