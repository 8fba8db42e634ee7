// The pass of norm.h's definition, with statistics or without. It can write ReLU's mask in the kept tensor's place.
// Or it writes a layer's narrow input, as narrowing.h explains.
#include "simt/narrowing.h"
#include "simt/norm.h"

namespace vk::simt {
namespace {

template <typename T>
VK_PORTABLE uint8_t passing_bits(const T* values, int count) {
  uint8_t bits = 0;
  VK_EACH(c, kQuad) bits |= c < count && !(RealOf<T>(values[c]) <= 0) ? 1 << c : 0;
  return bits;
}

template <typename T, int kWidth>
struct NormPass : NormInput<T, kWidth> {
  using Base = NormInput<T, kWidth>;
  using typename Base::Channel, typename Base::Place;
  static constexpr bool kBefore = true;

  const Statistics* statistics;

  NormPass(const NormPlan& plan, const Problem& problem, const Call& call)
      : Base(plan, problem, call), statistics(static_cast<const Statistics*>(call.extras.mask)) {}

  int shared_floats() const { return this->grid.columns * kWidth * sizeof(Channel) / sizeof(float); }

  VK_PORTABLE void before(float* shared, int block, int thread) const {
    this->each_channel(block, thread, [&](const Place& at, int own) {
      reinterpret_cast<Channel*>(shared)[own] = this->channel_of(statistics, at.image, at.channel);
    });
  }

  VK_PORTABLE void fetch(Channel (&own)[kWidth], const float* shared, int thread) const {
    VK_EACH(c, kWidth) own[c] = reinterpret_cast<const Channel*>(shared)[thread % this->grid.columns * kWidth + c];
  }
};

// With `kExtras` it may add a residual and write a mask.
template <typename T, int kWidth, bool kExtras>
struct Normalise : NormPass<T, kWidth> {
  using Base = NormPass<T, kWidth>;
  using Base::grid, Base::kInFlight, typename Base::Channel, typename Base::Place, typename Base::Real,
      typename Base::Values;
  static constexpr int kResidentBlocks = kExtras ? 2 : 3;  // a residual has as many loads again in flight
  static constexpr bool kMasks = kExtras && kWidth >= kQuad;

  Rows<T, kWidth> output, residual;
  uint8_t* mask;      // may be null
  const void* guard;  // may be null

  VK_PORTABLE void store(const Place& at, int64_t pixel, const Values& results) const {
    output.at(at.image, pixel, at.channel) = results;
    if constexpr (kMasks) {
      if (!mask) return;
      Vector<uint8_t, kWidth / kQuad> bytes;
      VK_EACH(quad, kWidth / kQuad) bytes.at[quad] = passing_bits(results.at + quad * kQuad, kQuad);
      *reinterpret_cast<decltype(bytes)*>(mask + ((at.image * this->pixels + pixel) * this->channels + at.channel) /
                                                     kQuad) = bytes;
    }
  }

  VK_PORTABLE void work(float* shared, int block, int thread) const {
    const Place at = this->place(block, thread);
    if (at.channel >= this->channels || (guard && !is_raised(guard))) return;
    Channel own[kWidth];
    this->fetch(own, shared, thread);
    VK_ROLLED
    for (int64_t pixel = at.pixel; pixel < this->pixels; pixel += this->step()) {
      Values values[kInFlight], others[kInFlight];
      const int count = this->load(values, this->input, at, pixel);
      const bool adds = kExtras && residual.data;
      if (adds) this->load(others, residual, at, pixel);
      VK_EACH(i, kInFlight) {
        Real reals[kWidth];
        VK_EACH(c, kWidth) reals[c] = (Real(values[i].at[c]) - own[c].mean) * own[c].scale + own[c].bias;
        if (adds) VK_EACH(c, kWidth) reals[c] += Real(others[i].at[c]);
        const Values results = activated<T>(this->epilogue, reals);
        if (i < count) store(at, pixel + i * grid.lanes, results);
      }
    }
  }
};

template <typename T, typename Narrow>
struct NormaliseNarrow : NormPass<T, kPerVector<T>> {
  static constexpr int kWidth = kPerVector<T>;
  using Base = NormPass<T, kWidth>;
  using Base::kInFlight, typename Base::Channel, typename Base::Place, typename Base::Values;

  Rows<Narrow, kWidth> output;
  void* control;

  VK_PORTABLE void work(float* shared, int block, int thread) const {
    const Place at = this->place(block, thread);
    if (at.channel >= this->channels) return;
    Channel own[kWidth];
    this->fetch(own, shared, thread);
    float factors[kWidth];
    VK_EACH(c, kWidth) factors[c] = factors_of(control)[at.channel + c];
    VK_ROLLED
    for (int64_t pixel = at.pixel; pixel < this->pixels; pixel += this->step()) {
      Values values[kInFlight];
      const int count = this->load(values, this->input, at, pixel);
      RangeWatch<Narrow, kWidth> watch;
      VK_EACH(i, kInFlight) {
        float reals[kWidth];
        VK_EACH(c, kWidth) reals[c] = (float(values[i].at[c]) - own[c].mean) * own[c].scale + own[c].bias;
        VK_EACH(c, kWidth) watch.see_before(c, reals[c]);
        activate(this->epilogue, reals);
        VK_EACH(c, kWidth) watch.see_scaled(reals[c] *= factors[c]);
        if (i < count) output.at(at.image, pixel + i * this->grid.lanes, at.channel) = vector_of<Narrow>(reals);
      }
      if (watch.objects(factors)) raise_guard(control);
    }
  }
};

// Where a thread of the pass has less than a byte of the mask, this reads the output again.
template <typename T>
struct WriteMask {
  static constexpr int kMaxThreads = kGroupThreads;
  Rows<T, 1> output;
  uint8_t* mask;
  int64_t images, pixels, channels, quads;

  VK_PORTABLE int64_t items() const { return images * pixels * quads; }
  VK_PORTABLE void operator()(int64_t item) const {
    const int64_t channel = item % quads * kQuad, pixel = item / quads;
    mask[item] =
        passing_bits(output.data + pixel / pixels * output.image_stride + pixel % pixels * output.pitch + channel,
                     lesser<int64_t>(channels - channel, kQuad));
  }
};

template <typename T, int kWidth, bool kExtras>
void run_as(const NormPlan& plan, const Problem& problem, const Call& call) {
  using Body = Normalise<T, kWidth, kExtras>;
  const Body body{{plan, problem, call},
                  {call.output, problem.output},
                  {call.extras.residual, problem.extras.residual},
                  static_cast<uint8_t*>(call.extras.kept),
                  problem.extras.guarded ? call.extras.control : nullptr};
  run_phases(body, body.blocks(), body.shared_floats(), call);
  if (Body::kMasks || !body.mask) return;
  const WriteMask<T> write{{call.output, problem.output},          body.mask, body.images, body.pixels, body.channels,
                           ceil_div<int64_t>(body.channels, kQuad)};
  run_grid(write, {0, kGroupThreads}, call);
}

}  // namespace

void run_norm(const NormPlan& plan, const Problem& problem, const Call& call) {
  if (problem.output_dtype != problem.dtype) {
    return with_narrowing(problem, [&]<typename T, typename Narrow>() {
      const NormaliseNarrow<T, Narrow> body{{plan, problem, call}, {call.output, problem.output}, call.extras.control};
      run_phases(body, body.blocks(), body.shared_floats(), call);
    });
  }
  with_width(problem.dtype, plan.grid.vectors, [&]<typename T, int kWidth>() {
    (call.extras.residual || call.extras.kept ? run_as<T, kWidth, true> : run_as<T, kWidth, false>)(plan, problem,
                                                                                                    call);
  });
}

}  // namespace vk::simt
