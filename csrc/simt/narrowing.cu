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
  Divisor all_taps;
  int quads;
  Divisor read_together, written_together;  // quads of one tap that neighbouring threads take

  static VK_PORTABLE uint32_t larger(uint32_t a, uint32_t b) { return a > b ? a : b; }

  // Calls `action` with each of the thread's quads: its number, the weights, and those divided by their factors.
  template <typename Action>
  VK_PORTABLE void each_quad(int filter, int thread, const Divisor& together, const Action& action) const {
    constexpr int kInFlight = 4;
    const int items = together.ceiling(quads) * together.value * taps.count;
    VK_ROLLED
    for (int first = thread; first < items; first += kInFlight * kGroupThreads) {
      T loaded[kInFlight][kQuad];
      Vector<float, kQuad> factors[kInFlight];
      int numbers[kInFlight];
      VK_EACH(i, kInFlight) {
        int item = first + i * kGroupThreads;
        const int near = together.take(item), tap = all_taps.take(item), wanted = item * together.value + near;
        const int quad = lesser(wanted, quads - 1);
        const Pixels at = taps.pixel(tap);
        const T* from = weights + layout.offset(filter, quad * kQuad, at.n, at.y, at.x);
        VK_EACH(c, kQuad) loaded[i][c] = from[c * layout.stride.c];
        factors[i] = reinterpret_cast<const Vector<float, kQuad>*>(factors_of(control))[quad];
        numbers[i] = wanted < quads ? tap * quads + quad : -1;
      }
      VK_EACH(i, kInFlight) {
        float given[kQuad], divided[kQuad];
        VK_EACH(c, kQuad) given[c] = float(loaded[i][c]), divided[c] = given[c] * inverse_of(factors[i].at[c]);
        if (numbers[i] >= 0) action(numbers[i], given, divided);
      }
    }
  }

  VK_PORTABLE void before(float* shared, int filter, int thread) const {
    uint32_t largest = 0;
    each_quad(filter, thread, read_together, [&](int, const float*, const float* divided) {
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
    each_quad(filter, thread, written_together, [&](int item, const float* given, const float* divided) {
      float scaled[kQuad];
      VK_EACH(c, kQuad) {
        scaled[c] = divided[c] * factor;
        if (given[c] != 0) beyond += std::fabs(scaled[c]) < Range<Narrow>::kLeast ? kLostShare - 1 : -1;
      }
      results[int64_t{filter} * taps.count * quads + item] = vector_of<Narrow>(scaled);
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
    // Where the taps lie side by side, a warp reads along them, but still writes whole sectors.
    constexpr int kSectorQuads = 32 / sizeof(Vector<Narrow, kQuad>);
    const int quads = size.c / kQuad;
    const bool by_taps = problem.input.stride.c > 1;
    const Body body{{},
                    static_cast<const T*>(call.input),
                    problem.input,
                    static_cast<Vector<Narrow, kQuad>*>(call.output),
                    Epilogue<T>::of(problem, call),
                    static_cast<float*>(call.extras.kept),
                    call.extras.control,
                    Raster::of({int(size.z), int(size.y), int(size.x)}),
                    size.z * size.y * size.x,
                    quads,
                    by_taps ? 1 : quads,
                    by_taps ? kSectorQuads : quads};
    run_phases(body, {size.n, kGroupThreads}, sizeof(typename Body::Shared) / sizeof(float), call);
  });
}

}  // namespace vk::simt
