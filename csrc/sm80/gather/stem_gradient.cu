// The weight gradient of a layer whose input has up to four channels.
//
// A warp multiplies the gradient's channels with a sheaf of 32 terms, which it picks out of the patch. In 16 bits a
// sheaf is eight taps of each channel. Where a block has fewer sheaves than warps, sets of warps share out the pixels,
// and add up their sums in shared memory at the end.
#include "sm80/gather/gradient_walk.cuh"

namespace vk::gather {
namespace {

template <Math kMath, int kChannels>
class StemGradient {
 public:
  using T = Element<kMath>;

  __device__ __forceinline__ explicit StemGradient(const GradientArguments<T>& a)
      : a_(a),
        walk_(a),
        sheaves_(a.tap_sets.quotient(ceil_div(Patch::planes(a.inputs) * a.tiling.filter.volume, kSheafUnits) +
                                     a.tap_sets.value - 1)),
        warp_sets_(kThreads / kWarp / sheaves_),
        warp_set_(threadIdx.x / kWarp / sheaves_) {}

  __device__ __forceinline__ void run() {
    const Tiling& t = a_.tiling;
#pragma unroll
    for (int j = 0; j < kSheafUnits / 8; ++j) {
      const Point unit = unit_of(threadIdx.x / kWarp - warp_set_ * sheaves_, j * 8 + threadIdx.x % kWarp / 4);
      units_[j] = lesser<int>((unit.lead * t.patch_pixels + t.tap_place(unit)) * sizeof(Unit), zeros());
    }
    if (threadIdx.x == 0) *reinterpret_cast<Unit*>(Walk::patch() + zeros()) = {};
    const auto fill = [&](const Point& corner) {
      Patch::template fill<kChannels == 32 ? 6 : 4>(reinterpret_cast<Unit*>(Walk::patch()), t, corner, a_.input.data,
                                                    a_.input.steps, a_.inputs);
    };
    walk_.run(sizeof(Unit), fill, [&] { multiply(); });
    __syncthreads();  // the stage takes the place of everything else
    stage();
    __syncthreads();
    store();
  }

 private:
  using Patch = ThinPatch<kMath>;
  using Unit = Patch::Unit;
  using Walk = GradientWalk<T, Side::kRows, kChannels>;
  static constexpr int kSheaf = 32, kSheafUnits = kSheaf * sizeof(T) / sizeof(Unit), kStagePitch = kSheaf + 1;
  using WarpSums = Sums<kMath, kChannels / kSide, kSheaf / kSide>;

  __device__ __forceinline__ int zeros() const {
    return Patch::planes(a_.inputs) * a_.tiling.patch_pixels * sizeof(Unit);
  }

  // A plane and a tap.
  __device__ __forceinline__ Point unit_of(int sheaf, int index) const {
    return a_.tiling.filter.point((walk_.tap_set * sheaves_ + sheaf) * kSheafUnits + index);
  }

  __device__ __forceinline__ Unit load(int place, int j) const {
    return *reinterpret_cast<const Unit*>(Walk::patch() + lesser(place + units_[j], zeros()));
  }

  // This lane's words of the sheaf's two fragments.
  __device__ __forceinline__ void load_sheaf(uint4 (&fragments)[2], const int* places, int lane) const {
    if constexpr (Patch::kPlanar) {
      const int near = places[lane % 4], far = places[lane % 4 + 4];
      fragments[0] = {load(near, 0), load(far, 0), load(near, 1), load(far, 1)};
      fragments[1] = {load(near, 2), load(far, 2), load(near, 3), load(far, 3)};
    } else {
      constexpr int kLows = 0x5410, kHighs = 0x7632;
      const int2 near = reinterpret_cast<const int2*>(places)[lane % 4],
                 far = reinterpret_cast<const int2*>(places)[lane % 4 + 4];
      const uint2 a = load(near.x, 0), b = load(near.y, 0), c = load(far.x, 0), d = load(far.y, 0);
      fragments[0] = {__byte_perm(a.x, b.x, kLows), __byte_perm(c.x, d.x, kLows), __byte_perm(a.x, b.x, kHighs),
                      __byte_perm(c.x, d.x, kHighs)};
      fragments[1] = {__byte_perm(a.y, b.y, kLows), __byte_perm(c.y, d.y, kLows), __byte_perm(a.y, b.y, kHighs),
                      __byte_perm(c.y, d.y, kHighs)};
    }
  }

  __device__ __forceinline__ void multiply() {
    if (warp_set_ >= warp_sets_) return;
    const int lane = thread_here() % kWarp;
#pragma unroll 1
    for (int slice = warp_set_; slice < walk_.slices(); slice += warp_sets_) {
      uint4 sheaf[2];
      load_sheaf(sheaf, Walk::shared().places + slice * Walk::kSlicePixels, lane);
      sums_.add_slice(
          [&](int i) { return rounded<kMath>(Walk::Tile::fragment(Walk::shared().tile, i * kSide, slice)); },
          [&](int j) { return sheaf[j]; });
    }
  }

  __device__ __forceinline__ static float* stage_of(int warp) {
    return reinterpret_cast<float*>(sm80::shared_memory()) + warp * kChannels * kStagePitch;
  }

  // In 16 bits the columns change places, so that a tap's channels are neighbours.
  __device__ __forceinline__ void stage() const {
    const int lane = threadIdx.x % kWarp;
    WarpSums::for_each([&](int i, int j, int k) {
      const int unit = lane % 4 * 2 + k % 2, column = Patch::kPlanar ? j * 8 + unit : unit * kFewChannels + j;
      stage_of(threadIdx.x / kWarp)[(i * kSide + Walk::Tile::index_of(k / 2, lane / 4)) * kStagePitch + column] =
          sums_.at[i][j][k];
    });
  }

  __device__ __forceinline__ void store() const {
    const int column = threadIdx.x % kWarp, channels = lesser(kChannels, a_.outputs - walk_.first_channel);
#pragma unroll 1
    for (int sheaf = 0; sheaf < sheaves_; ++sheaf) {
      Point term = unit_of(sheaf, Patch::kPlanar ? column : column / kFewChannels);
      if (term.lead >= Patch::planes(a_.inputs)) continue;
      if (!Patch::kPlanar) term.lead = column % kFewChannels;
      if (term.lead >= a_.inputs) continue;
#pragma unroll 2
      for (int channel = threadIdx.x / kWarp; channel < channels; channel += kThreads / kWarp) {
        float sum = 0;
#pragma unroll
        for (int warp_set = 0; warp_set < kThreads / kWarp; ++warp_set) {
          sum += warp_set < warp_sets_ ? stage_of(warp_set * sheaves_ + sheaf)[channel * kStagePitch + column] : 0;
        }
        walk_.store(term, 0, walk_.first_channel + channel, sum);
      }
    }
  }

  const GradientArguments<T>& a_;
  const Walk walk_;
  const int sheaves_, warp_sets_, warp_set_;
  int units_[kSheafUnits / 8];  // their places in the patch, in bytes
  WarpSums sums_;
};

template <Math kMath, int kChannels>
__global__ void __launch_bounds__(kThreads, 2)
    stem_gradient(const __grid_constant__ GradientArguments<Element<kMath>> a) {
  if (!kHasMma<kMath>) return __trap();
  StemGradient<kMath, kChannels>(a).run();
}

}  // namespace

void run_stem_gradient(const PatchGradientPlan& plan, const Problem& problem, const Call& call) {
  with_math(plan.math, [&](auto math) {
    using T = Element<math.value>;
    if constexpr (math.value == Math::kSplit) {
      throw std::invalid_argument("the stem's weight gradient is not built for this plan");
    } else if (plan.channels == 32) {
      run_walk<stem_gradient<math.value, 32>, T>(plan, problem, call);
    } else {
      run_walk<stem_gradient<math.value, 64>, T>(plan, problem, call);
    }
  });
}

}  // namespace vk::gather
