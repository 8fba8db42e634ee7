// The weight gradient of a layer with groups of 4, 8, 16 or 32 channels on both sides.
//
// A block takes a band of 32 channels and up to twelve taps. A warp multiplies 16 inputs under three of the taps with
// the 16 or 32 outputs that share their groups. Products across groups are never stored, so a NaN stays in its group.
#include "sm80/gather/band_patch.cuh"
#include "sm80/gather/gradient_walk.cuh"

namespace vk::gather {
namespace {

template <Math kMath, int kColumns>
class BandGradient {
 public:
  using T = Element<kMath>;

  __device__ __forceinline__ explicit BandGradient(const GradientArguments<T>& a) : a_(a), walk_(a) {}

  __device__ __forceinline__ void run() {
#pragma unroll
    for (int i = 0; i < kWarpTaps; ++i) {
      taps_[i] = a_.tiling.tap_place(a_.tiling.filter.point(tap(i))) * Patch::kPitch;
    }
    if (threadIdx.x <= Patch::kVectors) reinterpret_cast<uint4*>(Walk::patch() + zeros())[threadIdx.x] = {};
    walk_.run(
        Patch::kPitch,
        [&](const Point& corner) {
          Patch::fill(Walk::patch(), a_.tiling, corner, a_.input, walk_.first_channel, a_.inputs);
        },
        [&] { multiply(); });
    store();
  }

 private:
  using Patch = BandPatch<T>;
  using Walk = GradientWalk<T, Side::kColumns, kBandChannels>;
  static constexpr int kWarpTaps = 3,
                       kWarpSets = kThreads / kWarp / 2;  // a warp set has a warp for each half of the band
  using WarpSums = Sums<kMath, kWarpTaps, kColumns / kSide>;

  __device__ __forceinline__ int tap(int i) const {
    return (walk_.tap_set * kWarpTaps + i) * kWarpSets + threadIdx.x / kWarp / 2;
  }
  __device__ __forceinline__ static int first_input() { return threadIdx.x / kWarp % 2 * kSide; }
  __device__ __forceinline__ static int first_output() { return kColumns == kSide ? first_input() : 0; }
  __device__ __forceinline__ int zeros() const { return a_.tiling.patch_pixels * Patch::kPitch; }

  __device__ __forceinline__ void multiply() {
    const int used = ceil_div(a_.tiling.filter.volume - tap(0), kWarpSets);
    if (used <= 0) return;
#pragma unroll 2
    for (int slice = 0; slice < walk_.slices(); ++slice) {
      const int* places = Walk::shared().places + slice * Walk::kSlicePixels;
      const auto inputs = [&](int i) {
        const auto line = [&](int pixel) {
          return Walk::patch() + lesser(places[pixel] + taps_[i], zeros()) + first_input() * sizeof(T);
        };
        return rounded<kMath>(fragment_across<T, Side::kRows>(line));
      };
      const auto outputs = [&](int j) {
        return rounded<kMath>(Walk::Tile::fragment(Walk::shared().tile, first_output() + j * kSide, slice));
      };
      sums_.add_slice(inputs, outputs, used);
    }
  }

  __device__ __forceinline__ void store() const {
    const int lane = threadIdx.x % kWarp, width = a_.target.columns, shift = __popc(width - 1);
    WarpSums::for_each([&](int i, int j, int k) {
      const int input = walk_.first_channel + first_input() + index_across<T, Side::kRows>(k / 2, lane / 4);
      const int output =
          walk_.first_channel + first_output() + j / 2 * kSide + Walk::Tile::index_of(j % 2, lane % 4 * 2 + k % 2);
      Point term = a_.tiling.filter.point(tap(i));
      if (term.lead != 0 || input >= a_.inputs || input >> shift != output >> shift) return;
      term.lead = input & (width - 1);
      walk_.store(term, input >> shift, output & (width - 1), sums_.at[i][j][k]);
    });
  }

  const GradientArguments<T>& a_;
  const Walk walk_;
  int taps_[kWarpTaps];  // their places in the patch, in bytes
  WarpSums sums_;
};

template <Math kMath, int kColumns>
__global__ void __launch_bounds__(kThreads, 2)
    band_gradient(const __grid_constant__ GradientArguments<Element<kMath>> a) {
  if (!kHasMma<kMath>) return __trap();
  BandGradient<kMath, kColumns>(a).run();
}

}  // namespace

void run_band_gradient(const PatchGradientPlan& plan, const Problem& problem, const Call& call) {
  with_math(plan.math, [&](auto math) {
    using T = Element<math.value>;
    if constexpr (math.value == Math::kSplit) {
      throw std::invalid_argument("the band kernel is not built for this plan");
    } else if (problem.weight.size.c <= kSide) {
      run_walk<band_gradient<math.value, kSide>, T>(plan, problem, call);
    } else {
      run_walk<band_gradient<math.value, kBandChannels>, T>(plan, problem, call);
    }
  });
}

}  // namespace vk::gather
