// LayerNorm and RMS norms over the channels of each pixel, then scale, bias, residual and activation.
//
// Some lanes of a warp share a pixel and keep it in their registers, so memory is read once. On the host one lane does.
// For the gradient, the same walk writes each pixel's terms, and norm_gradient.cu does the rest. The upstream gradient
// then lies in the residual's place, and the terms in the kept tensor's.
#include "common/divisor.h"
#include "simt/norm.h"

namespace vk::simt {
namespace {

template <typename T, int kWidth, bool kGradient>
struct ChannelNorm : Phases {
  using Real = RealOf<T>;
  using Values = Vector<T, kWidth>;
  struct alignas(lesser<int>(kWidth * sizeof(Real), kVectorBytes)) Reals {
    Real at[kWidth];
  };
  static constexpr bool kBefore = true;
  static constexpr int kResidentBlocks = kGradient || sizeof(T) > sizeof(float) ? 2 : 3;
  static constexpr int kHeld = 3;  // vectors in a lane's registers. A pixel that has more is read again, from L1

  ChannelNormPlan plan;
  Rows<T, kWidth> input, output, residual;
  Epilogue<T> epilogue;
  int channels, all_pixels;
  Divisor pixels;  // of an image
  PixelTerms<Real>* terms;

  // One lane's share of a pixel.
  struct Pixel {
    const ChannelNorm& norm;
    int image, pixel, first_channel;
    Values held[kHeld];

    // Calls `action` with each of its vectors and that vector's first channel.
    template <typename Action>
    VK_PORTABLE void each(bool first_visit, const Action& action) {
      const int step = norm.plan.lanes * kWidth;
      VK_ROLLED
      for (int start = first_channel; start < norm.channels; start += kHeld * step) {
        if (first_visit || norm.channels > kHeld * step) {
          VK_EACH(i, kHeld) {
            if (start + i * step < norm.channels) held[i] = norm.input.at(image, pixel, start + i * step);
          }
        }
        VK_EACH(i, kHeld) {
          if (start + i * step < norm.channels) action(held[i], start + i * step);
        }
      }
    }
  };

#ifdef __CUDA_ARCH__
  using Sum = Real;
#else
  using Sum = double;  // the host's one lane adds up a whole pixel
#endif

  VK_PORTABLE Real total(Sum value) const {
#ifdef __CUDA_ARCH__
    for (int distance = plan.lanes / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
#endif
    return value;
  }

  // Shared memory holds all scales, then all biases.
  VK_PORTABLE void before(float* shared, int, int thread) const {
    Real* const factors = reinterpret_cast<Real*>(shared);
    for (int c = thread; c < channels; c += kGroupThreads) {
      const auto own = epilogue.channel(c);
      factors[c] = own.scale, factors[channels + c] = own.bias;
    }
  }

  template <typename Normal>
  VK_PORTABLE void write(Pixel& own, const Real* factors, const Normal& normal) const {
    own.each(false, [&](const Values& values, int channel) {
      const Reals scale = *reinterpret_cast<const Reals*>(factors + channel);
      const Reals bias = *reinterpret_cast<const Reals*>(factors + channels + channel);
      Real reals[kWidth];
      VK_EACH(c, kWidth) reals[c] = normal(values.at[c]) * scale.at[c] + bias.at[c];
      if (residual.data) {
        const Values others = residual.at(own.image, own.pixel, channel);
        VK_EACH(c, kWidth) reals[c] += Real(others.at[c]);
      }
      output.at(own.image, own.pixel, channel) = activated<T>(epilogue, reals);
    });
  }

  struct Sums {
    Real gradients, products;
  };

  // Of the normalised values' gradients, alone and times those values.
  template <typename Normal>
  VK_PORTABLE Sums sum_gradients(Pixel& own, const Real* factors, const Normal& normal) const {
    Sum gradients = 0, products = 0;
    own.each(false, [&](const Values& values, int channel) {
      const Reals scale = *reinterpret_cast<const Reals*>(factors + channel);
      const Reals bias = *reinterpret_cast<const Reals*>(factors + channels + channel);
      const Values given = residual.at(own.image, own.pixel, channel);
      Activations::with(epilogue.activation, [&](auto function) {
        VK_EACH(c, kWidth) {
          const Real value = normal(values.at[c]), before = value * scale.at[c] + bias.at[c];
          const Real gradient = scale.at[c] * function.backward(Real(given.at[c]), before, epilogue.slope);
          gradients += gradient, products += gradient * value;
        }
      });
    });
    return {total(gradients), total(products)};
  }

  VK_PORTABLE void normalise(Pixel& own, const Real* factors, bool stores) const {
    // The distances from the first channel are summed, so a large mean costs no precision.
    Real pivot = 0;
    Sum sum = 0, squares = 0;
    if (plan.centres) pivot = Real(input.data[own.image * input.image_stride + own.pixel * input.pitch]);
    own.each(true, [&](const Values& values, int) { VK_EACH(c, kWidth) sum += Real(values.at[c]) - pivot; });
    const Real mean = plan.centres ? total(sum) / channels : 0;
    const auto centred = [&](T value) { return Real(value) - pivot - mean; };
    own.each(false, [&](const Values& values, int) {
      VK_EACH(c, kWidth) squares += centred(values.at[c]) * centred(values.at[c]);
    });
    const Real length = std::sqrt(total(squares) * Real(plan.share) + Real(plan.epsilon));
    const Real inverse = 1 / max_keeping_nan(length, Real(plan.floor));
    const auto normal = [&](T value) { return centred(value) * inverse; };
    if constexpr (kGradient) {
      const auto [gradients, products] = sum_gradients(own, factors, normal);
      const PixelTerms<Real> found{pivot + mean, inverse, plan.centres ? gradients / channels : 0,
                                   length < Real(plan.floor) ? 0 : products * Real(plan.share)};
      if (stores && own.first_channel == 0) terms[int64_t{own.image} * pixels.value + own.pixel] = found;
    } else if (stores) {
      write(own, factors, normal);
    }
  }

  // A warp stays together for its shuffles, so lanes past the end repeat the last pixel.
  VK_PORTABLE void work(float* shared, int block, int thread) const {
    const int together = kGroupThreads / plan.lanes;
    VK_ROLLED
    for (int64_t first = int64_t{block} * together; first < all_pixels; first += int64_t{plan.blocks} * together) {
      const int64_t wanted = first + thread / plan.lanes;
      int image = lesser<int64_t>(wanted, all_pixels - 1);
      const int pixel = pixels.take(image);
      Pixel own{*this, image, pixel, thread % plan.lanes * kWidth};
      normalise(own, reinterpret_cast<const Real*>(shared), wanted < all_pixels);
    }
  }
};

template <bool kGradient>
void run_as(const ChannelNormPlan& plan, const Problem& problem, const Call& call) {
  with_width(problem.dtype, plan.vectors, [&]<typename T, int kWidth>() {
    const Dims& size = problem.input.size;
    const int64_t pixels = size.z * size.y * size.x;
    const ChannelNorm<T, kWidth, kGradient> body{{},
                                                 plan,
                                                 {call.input, problem.input},
                                                 {call.output, problem.output},
                                                 {call.extras.residual, problem.extras.residual},
                                                 Epilogue<T>::of(problem, call),
                                                 int(size.c),
                                                 int(size.n * pixels),
                                                 pixels,
                                                 static_cast<PixelTerms<RealOf<T>>*>(call.extras.kept)};
    run_phases(body, {plan.blocks, kGroupThreads}, 2 * size.c * sizeof(RealOf<T>) / sizeof(float), call);
  });
}

}  // namespace

void run_channel_norm(const ChannelNormPlan& plan, const Problem& problem, const Call& call) {
  run_as<false>(plan, problem, call);
}

void run_channel_norm_terms(const ChannelNormPlan& plan, const Problem& problem, const Call& call) {
  run_as<true>(plan, problem, call);
}

}  // namespace vk::simt
