// Convolution of an input with up to four channels, as in a network's first layer.
//
// A block keeps the weights of its output channels in shared memory, in the order of mma's fragments, and walks over
// tiles of 256 pixels. It copies each tile's patch once. A table gives each term's place in the patch, so a fragment of
// pixels is a few loads at computed addresses. Channels are the rows of the product and pixels its columns, both dealt
// out so that a lane ends up with neighbours, which it stores as one vector in either layout.
#include "sm80/gather/block.cuh"
#include "sm80/gather/patch.cuh"
#include "sm80/gather/plans.h"
#include "sm80/gather/target.cuh"

namespace vk::gather {
namespace {

template <typename T>
struct Arguments {
  Tiling tiling;
  const void *input, *weight;
  Steps input_steps, weight_steps;
  Target<T> target;
  Divisor channel_sets;
  int inputs, slices, blocks;
  bool channel_vectors, pixel_quads;  // which neighbours in the output are one aligned word
};

template <Math kMath, int kChannels>
class Stem {
 public:
  using T = Element<kMath>;
  using Patch = ThinPatch<kMath>;
  using Unit = Patch::Unit;
  static constexpr int kSliceUnits = kSliceBytes / sizeof(Unit);
  static constexpr int kOwnChannels = kChannels / 8, kRun = std::min(kOwnChannels, kPerVector<T>);

  __device__ __forceinline__ explicit Stem(const Arguments<T>& a) : a_(a) {}

  __device__ __forceinline__ void run() {
    locate();
    await_previous_kernel_alone();
    if (threadIdx.x < kChannels) a_.target.fetch(tables().channels, threadIdx.x, 0, first_channel() + threadIdx.x);
    fill_weights();
#pragma unroll 1
    for (int tile = a_.channel_sets.quotient(blockIdx.x); tile < a_.tiling.count; tile += a_.blocks) {
      const Point corner = a_.tiling.corner(tile);
      Patch::template fill<kChannels == 32 ? 4 : 5>(patch(), a_.tiling, corner, a_.input, a_.input_steps, a_.inputs);
      Point pixel;
      const bool real = a_.tiling.find_coarse(corner, thread_here(), pixel);
      tables().outputs[thread_here()] = a_.target.spot(pixel, 0, real).output;
      __syncthreads();
      if (thread_here() / kWarp * kWarp < a_.tiling.tile_pixels) {
        WarpSums sums;
        multiply(sums);
        apply_epilogue(sums);
        store(sums);
      }
      __syncthreads();
    }
  }

 private:
  using Bits = Patch::Bits;
  static constexpr int kFragments = kChannels / kSide, kEighths = kWarp / 8;
  static constexpr int kNoUnit = 1 << 24;  // far past the patch
  using WarpSums = Sums<kMath, kFragments, kWarp / kSide>;
  using Places = Vector<int, kSliceUnits / 4>;  // of one lane's units in one slice

  // Shared memory holds these, the weights, the places, the patch, and a unit of zeros.
  struct Tables {
    Channels<kChannels> channels;
    int pixels[kThreads], outputs[kThreads];  // where the tile's pixels lie in the patch, in bytes, and in the output
    float lines[kThreads / kWarp][8][kWarp + kQuad];
  };

  __device__ __forceinline__ static Tables& tables() { return *reinterpret_cast<Tables*>(sm80::shared_memory()); }
  __device__ __forceinline__ static uint4* weights() { return reinterpret_cast<uint4*>(&tables() + 1); }
  __device__ __forceinline__ Places* places() const {
    return reinterpret_cast<Places*>(weights() + a_.slices * kFragments * kWarp);
  }
  __device__ __forceinline__ Unit* patch() const { return reinterpret_cast<Unit*>(places() + a_.slices * 4); }
  __device__ __forceinline__ int first_channel() const { return a_.channel_sets.remainder(blockIdx.x) * kChannels; }
  __device__ __forceinline__ int patch_units() const { return Patch::planes(a_.inputs) * a_.tiling.patch_pixels; }

  // The channel in row `row` of the half-fragment `own`, and the pixel in column `column` of the eighth `eighth`.
  __device__ __forceinline__ static int channel_of(int row, int own) {
    return (own / kRun * 8 + row) * kRun + own % kRun;
  }
  __device__ __forceinline__ static int pixel_of(int column, int eighth) {
    return eighth / 2 * kSide + column / 2 * kQuad + eighth % 2 * 2 + column % 2;
  }

  // A plane and a tap. `quarter` counts four to a slice, like the lanes of a row.
  __device__ __forceinline__ Point unit_of(int quarter, int half) const {
    return a_.tiling.filter.point(quarter / 4 * kSliceUnits + quarter % 4 + half * 4);
  }

  __device__ __forceinline__ void locate() {
    const Tiling& t = a_.tiling;
    tables().pixels[threadIdx.x] = t.pixel_place(threadIdx.x) * sizeof(Unit);
    for (int quarter = threadIdx.x; quarter < a_.slices * 4; quarter += kThreads) {
#pragma unroll
      for (int half = 0; half < kSliceUnits / 4; ++half) {
        const Point unit = unit_of(quarter, half);
        const int place =
            unit.lead < Patch::planes(a_.inputs) ? unit.lead * t.patch_pixels + t.tap_place(unit) : kNoUnit;
        places()[quarter].at[half] = place * sizeof(Unit);
      }
    }
    if (threadIdx.x == 0) patch()[patch_units()] = {};
  }

  // Warp w fills row w of every half-fragment, with its lanes along the filter.
  __device__ __forceinline__ void fill_weights() const {
    const int row = threadIdx.x / kWarp;
#pragma unroll(Patch::kPlanar ? 2 : 1)
    for (int quarter = threadIdx.x % kWarp; quarter < a_.slices * 4; quarter += kWarp) {
      uint2 words[kOwnChannels];
#pragma unroll
      for (int own = 0; own < kOwnChannels; ++own)
        words[own] = load_weights(quarter, first_channel() + channel_of(row, own));
#pragma unroll
      for (int i = 0; i < kFragments; ++i) {
        weights()[(quarter / 4 * kFragments + i) * kWarp + row * 4 + quarter % 4] =
            rounded<kMath>(uint4{words[2 * i].x, words[2 * i + 1].x, words[2 * i].y, words[2 * i + 1].y});
      }
    }
  }

  __device__ __forceinline__ uint2 load_weights(int quarter, int channel) const {
    const Steps& steps = a_.weight_steps;
    const auto load = [&](int half, int count) {
      const Point unit = unit_of(quarter, half);
      const bool real = unit.lead < Patch::planes(a_.inputs) && channel < a_.target.columns;
      Strided<Bits, sizeof(Unit) / sizeof(Bits)> loaded;
      loaded.load(static_cast<const Bits*>(a_.weight), unit.offset(steps.c, steps) + channel * steps.n, steps.c,
                  real ? count : 0);
      return loaded;
    };
    if constexpr (Patch::kPlanar) return {load(0, 1).word(0), load(1, 1).word(0)};
    const auto loaded = load(0, a_.inputs);
    return {loaded.word(0), loaded.word(!Patch::kPlanar)};
  }

  // Terms past the filter's end read the zeros, as a zero weight would not hide a NaN.
  __device__ __forceinline__ uint2 load_pixel(int place, const Places& own) const {
    const auto unit = [&](int half) {
      const int offset = lesser<int>(place + own.at[half], patch_units() * sizeof(Unit));
      return *reinterpret_cast<const Unit*>(reinterpret_cast<const char*>(patch()) + offset);
    };
    if constexpr (Patch::kPlanar) {
      return {unit(0), unit(1)};
    } else {
      return unit(0);
    }
  }

  __device__ __forceinline__ void multiply(WarpSums& total) const {
    const int run = kMath == Math::kSplit ? 4 : a_.slices;
    const int thread = thread_here(), lane = thread % kWarp;
    int pixels[kEighths];
#pragma unroll
    for (int j = 0; j < kEighths; ++j) pixels[j] = tables().pixels[thread - lane + pixel_of(lane / 4, j)];
    for (int first = 0; first < a_.slices; first += run) {
      total.add_run([&](WarpSums& sums) {
#pragma unroll(kChannels == 32 ? 1 : 2)
        for (int slice = first; slice < lesser(first + run, a_.slices); ++slice) {
          const Places own = places()[slice * 4 + lane % 4];
          sums.add_slice([&](int i) { return weights()[(slice * kFragments + i) * kWarp + lane]; },
                         [&](int j) {
                           const uint2 low = load_pixel(pixels[2 * j], own), high = load_pixel(pixels[2 * j + 1], own);
                           return uint4{low.x, low.y, high.x, high.y};
                         });
        }
      });
      if constexpr (kMath != Math::kSplit) break;
    }
  }

  __device__ __forceinline__ void apply_epilogue(WarpSums& sums) const {
    const Channels<kChannels>& channels = tables().channels;
    const int row = thread_here() % kWarp / 4;
    WarpSums::for_each([&](int i, int j, int k) {
      const int c = channel_of(row, 2 * i + k / 2);
      sums.at[i][j][k] = channels.scale[c] * sums.at[i][j][k] + channels.bias[c];
    });
    VK_EACH(i, kFragments) {  // over all fragments at once, ptxas would run out of registers
      Activations::with(a_.target.epilogue.activation, [&](auto function) {
        VK_EACH(j, kEighths) VK_EACH(k, 4) {
          sums.at[i][j][k] = function.value(sums.at[i][j][k], channels.slope[channel_of(row, 2 * i + k / 2)]);
        }
      });
    }
  }

  __device__ __forceinline__ void store(const WarpSums& sums) const {
    const bool wide = sizeof(T) == 2 && a_.target.epilogue.wide;
    if (a_.channel_vectors) return wide ? store_blocks<float, kQuad, 1>(sums) : store_blocks<T, kRun, 1>(sums);
    if (a_.pixel_quads && !wide) return store_blocks<T, 1, kQuad>(sums);
    store_lines(sums);
  }

  // Turns eight channels at a time around, so that a store takes the warp's 32 pixels and fills whole sectors.
  __device__ __forceinline__ void store_lines(const WarpSums& sums) const {
    const int thread = thread_here(), lane = thread % kWarp, offset = tables().outputs[thread];
    auto& lines = tables().lines[thread / kWarp];
#pragma unroll
    for (int own = 0; own < kOwnChannels; ++own) {
#pragma unroll
      for (int pixel = 0; pixel < 2 * kEighths; ++pixel) {
        lines[lane / 4][pixel_of(lane % 4 * 2 + pixel % 2, pixel / 2)] =
            sums.at[own / 2][pixel / 2][own % 2 * 2 + pixel % 2];
      }
      __syncwarp();
#pragma unroll 2
      for (int row = 0; row < 8; ++row) {
        const int channel = first_channel() + channel_of(row, own);
        if (offset == Spot::kNone || channel >= a_.target.columns) break;
        a_.target.epilogue.store(int(offset + channel * a_.target.steps.c), lines[row][lane]);
      }
      __syncwarp();
    }
  }

  // One store takes kWide adjacent channels, or kLong adjacent pixels.
  template <typename Stored, int kWide, int kLong>
  __device__ __forceinline__ void store_blocks(const WarpSums& sums) const {
    Stored* output = static_cast<Stored*>(a_.target.epilogue.outputs);
    const int thread = thread_here();
#pragma unroll
    for (int pixel = 0; pixel < 2 * kEighths; pixel += kLong) {
      const int offset = tables().outputs[thread / kWarp * kWarp + pixel_of(thread % 4 * 2 + pixel % 2, pixel / 2)];
#pragma unroll
      for (int own = 0; own < kOwnChannels; own += kWide) {
        Vector<Stored, kWide * kLong> values;
#pragma unroll
        for (int v = 0; v < kWide * kLong; ++v) {
          const int c = own + v % kWide, p = pixel + v / kWide;
          values.at[v] = static_cast<Stored>(sums.at[c / 2][p / 2][c % 2 * 2 + p % 2]);
        }
        const int channel = first_channel() + channel_of(thread % kWarp / 4, own);
        if (offset == Spot::kNone || channel >= a_.target.columns) continue;
        *reinterpret_cast<decltype(values)*>(output + int(offset + channel * a_.target.steps.c)) = values;
      }
    }
  }

  const Arguments<T>& a_;
};

// That registers must leave room for. Split sums need more of them, and so do Turing's shorter products.
constexpr int resident_blocks(Math math, int channels) {
  return math == Math::kSplit ? 1 : (channels == 32 ? 3 : 2) - !kHasMma<Math::kTf32>;
}

template <Math kMath, int kChannels>
__global__ void __launch_bounds__(kThreads, resident_blocks(kMath, kChannels))
    stem_convolution(const __grid_constant__ Arguments<Element<kMath>> a) {
  if (!kHasMma<kMath>) return __trap();
  Stem<kMath, kChannels>(a).run();
}

template <Math kMath, int kChannels>
void run_with(const StemPlan& plan, const Problem& problem, const Call& call) {
  using T = Element<kMath>;
  using Kernel = Stem<kMath, kChannels>;
  const Tiling tiling = Tiling::of(problem, plan.tile, plan.images);
  const auto [size, stride] = problem.output;
  const int inputs = problem.input.size.c, units = Kernel::Patch::planes(inputs) * tiling.filter.volume;
  const bool aligned = reinterpret_cast<uintptr_t>(call.output) % kVectorBytes == 0;
  const int64_t lines = stride.n | stride.z | stride.y;
  const Arguments<T> a = {tiling,
                          call.input,
                          call.weight,
                          Steps::of(problem.input.stride, 0),
                          Steps::of(problem.weight.stride, 0),
                          Target<T>::of(Epilogue<T>::of(problem, call), Matrix::of_output(problem)),
                          Divisor(ceil_div<int>(size.c, kChannels)),
                          inputs,
                          ceil_div(units, Kernel::kSliceUnits),
                          plan.blocks,
                          aligned && stride.c == 1 && (lines | stride.x | size.c) % Kernel::kRun == 0,
                          aligned && stride.x == 1 && (lines | stride.c | size.x | plan.tile.x) % kQuad == 0};
  launch<stem_convolution<kMath, kChannels>, Start::kOverlapped>(
      {plan.blocks * a.channel_sets.value, kThreads, plan.shared_bytes}, call, a);
}

}  // namespace

void run_stem(const StemPlan& plan, const Problem& given_problem, const Call& given_call) {
  Problem problem = given_problem;
  Call call = given_call;
  turn_into(Form::kForward, problem, call);
  with_math(plan.math, [&](auto math) {
    constexpr int kWidest = math.value == Math::kSplit ? 32 : 64;
    (plan.channels == 32 ? run_with<math.value, 32> : run_with<math.value, kWidest>)(plan, problem, call);
  });
}

}  // namespace vk::gather
