// Forward and transposed convolution with groups of 4, 8, 16 or 32 channels on both sides.
//
// A block takes a band of 32 channels, so that it reads and writes whole sectors, and one tile of pixels. It copies the
// tile's patch once; every tap and every phase of a transposed layer then reads it through ldmatrix. Where one slice
// holds several groups, each is multiplied with the others' inputs set to zero. Zero weights would let a NaN through.
#include <vector>

#include "sm80/gather/band_patch.cuh"
#include "sm80/gather/target.cuh"

namespace vk::gather {
namespace {

constexpr int kMostTaps = 64, kMostPhases = 16;

// The taps, sorted by phase.
struct TapList {
  int starts[kMostPhases + 1];
  int places[kMostTaps];        // in the patch, from that of the pixel
  uint32_t offsets[kMostTaps];  // in the weights
};

template <typename T>
struct Arguments {
  Tiling tiling;
  Operand input, weight;
  Target<T> target;  // as if there were one group
  Box phases;
  Divisor bands, warp_loads, row_units;
  int output_size[kAxes];
  int taps;
  TapList list;
};

template <Math kMath, int kWidth>
class Band {
 public:
  using T = Element<kMath>;
  static constexpr int kUnits = kWidth * sizeof(T) / sizeof(uint2);  // of one output's weights for one tap

  __device__ __forceinline__ explicit Band(const Arguments<T>& a)
      : a_(a),
        first_(a.bands.remainder(blockIdx.x) * kBandChannels),
        corner_(a.tiling.corner(a.bands.quotient(blockIdx.x))) {}

  __device__ __forceinline__ void run() const {
    await_previous_kernel_alone();
    Patch::fill(patch(), a_.tiling, corner_, a_.input, first_, a_.target.columns);
    sm80::commit_copies();
    if (const int own = kThreads - 1 - threadIdx.x; own < kBandChannels)
      a_.target.fetch(channels(), own, 0, first_ + own);
    fill_weights();
    sm80::await_copies<0>();
    __syncthreads();
#pragma unroll 1
    for (int item = threadIdx.x / kWarp; item < a_.warp_loads.value * a_.phases.volume; item += kThreads / kWarp) {
      const int first_pixel = a_.warp_loads.remainder(item) * kWarp, phase = a_.warp_loads.quotient(item);
      locate(first_pixel + threadIdx.x % kWarp, phase);
      WarpSums sums[kSets];
      multiply(sums, first_pixel, phase);
      stage(sums);
      __syncwarp();
      a_.target.template store_stage<kWarp, kBandChannels, kWarp>(own_stage().sums, own_stage().spots, channels(),
                                                                  first_, 0);
      __syncwarp();
    }
  }

 private:
  using Patch = BandPatch<T>;
  using WarpSums = Sums<kMath, kWarp / kSide, kBandChannels / kSide>;
  static constexpr int kGroupBytes = kWidth * sizeof(T), kSlices = kBandChannels * sizeof(T) / kSliceBytes;
  static constexpr int kWeightPitch = kGroupBytes + (kGroupBytes > kVectorBytes ? kVectorBytes : 0);
  static constexpr int kTapBytes = kBandChannels * kWeightPitch;
  static constexpr int kStagePitch = Target<T>::template kStagePitch<kBandChannels>;
  static constexpr int kSets = kWidth == 4 ? 2 : 1;  // of sums: one for each group among an mma's eight columns

  struct Stage {
    float sums[kWarp * kStagePitch];
    Spot spots[kWarp];
  };

  // Shared memory holds the epilogue's constants, the weights, the patch, and a stage for each warp that has work.
  __device__ __forceinline__ static Channels<kBandChannels>& channels() {
    return *reinterpret_cast<Channels<kBandChannels>*>(sm80::shared_memory());
  }
  __device__ __forceinline__ static char* weights() { return reinterpret_cast<char*>(&channels() + 1); }
  __device__ __forceinline__ char* patch() const { return weights() + a_.taps * kTapBytes; }
  __device__ __forceinline__ Stage& own_stage() const {
    return reinterpret_cast<Stage*>(patch() + a_.tiling.patch_pixels * Patch::kPitch)[threadIdx.x / kWarp];
  }

  __device__ __forceinline__ void fill_weights() const {
    constexpr int kInFlight = kWidth / 4 + 1, kPerUnit = sizeof(uint2) / sizeof(T);
    const Steps& steps = a_.weight.steps;
    const bool down = a_.weight.load_mode == LoadMode::kDown;
    const int count = kBandChannels * a_.row_units.value;
#pragma unroll 1
    for (int first = threadIdx.x; first < count; first += kInFlight * kThreads) {
      Strided<BitsOf<T>, kPerUnit> loaded[kInFlight];
      int places[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int index = lesser(first + i * kThreads, count - 1);
        const uint32_t output = down ? index % kBandChannels : a_.row_units.quotient(index), channel = first_ + output;
        const uint32_t unit = down ? index / kBandChannels : a_.row_units.remainder(index), tap = unit / kUnits;
        const uint32_t offset = channel / kWidth * steps.group + channel % kWidth * steps.n + a_.list.offsets[tap];
        loaded[i].load(static_cast<const BitsOf<T>*>(a_.weight.data), offset + unit % kUnits * kPerUnit * steps.c,
                       steps.c, channel < a_.target.columns ? kPerUnit : 0);
        places[i] = tap * kTapBytes + output * kWeightPitch + unit % kUnits * sizeof(uint2);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        *reinterpret_cast<uint2*>(weights() + places[i]) = {rounded<kMath>(loaded[i].word(0)),
                                                            rounded<kMath>(loaded[i].word(1))};
      }
    }
  }

  __device__ __forceinline__ void locate(int index, int phase) const {
    const Point first = a_.phases.point(phase);
    Point pixel;
    bool real = a_.tiling.find_coarse(corner_, index, pixel);
#pragma unroll
    for (int i = 0; i < kAxes; ++i) {
      pixel.at[i] = pixel.at[i] * a_.phases.sides[i].value + first.at[i];
      real &= pixel.at[i] < a_.output_size[i];
    }
    own_stage().spots[threadIdx.x % kWarp] = a_.target.spot(pixel, 0, real);
  }

  __device__ __forceinline__ void multiply(WarpSums (&sums)[kSets], int first_pixel, int phase) const {
    const int lane = threadIdx.x % kWarp;
    const char* rows[kWarp / kSide];
#pragma unroll
    for (int i = 0; i < kWarp / kSide; ++i) {
      const int place = a_.tiling.pixel_place(first_pixel + i * kSide + lane % kSide);
      rows[i] = patch() + place * Patch::kPitch + lane / kSide * kVectorBytes;
    }
    const char* own = weights() + lane / 4 * kWeightPitch + lane % 4 * sizeof(uint32_t) % kGroupBytes;
#pragma unroll 1
    for (int tap = a_.list.starts[phase]; tap < a_.list.starts[phase + 1]; ++tap) {
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
#pragma unroll
        for (int i = 0; i < kWarp / kSide; ++i) {
          const uint4 pixels = sm80::load_matrices(rows[i] + a_.list.places[tap] * Patch::kPitch + slice * kSliceBytes);
          add_slice(sums, i, slice, rounded<kMath>(pixels), own + tap * kTapBytes);
        }
      }
    }
  }

  __device__ __forceinline__ static void add_slice(WarpSums (&sums)[kSets], int i, int slice, uint4 pixels,
                                                   const char* own) {
    const auto word = [&](int eighth, int offset) {
      return *reinterpret_cast<const uint32_t*>(own + eighth * 8 * kWeightPitch + offset);
    };
    if constexpr (kGroupBytes >= kSliceBytes) {
      const int group = slice * kSliceBytes / kGroupBytes, offset = slice * kSliceBytes % kGroupBytes;
#pragma unroll
      for (int j = group * kWidth / 8; j < (group + 1) * kWidth / 8; ++j) {
        mma<kMath>(sums[0].at[i][j], pixels, {word(j, offset), word(j, offset + kVectorBytes)});
      }
    } else {
#pragma unroll
      for (int start = 0; start < kSliceBytes; start += kGroupBytes) {
        const int group = (slice * kSliceBytes + start) / kGroupBytes, j = group * kWidth / 8;
        const bool own_group = kGroupBytes == kVectorBytes || threadIdx.x % 4 / 2 == group % 2;
        const uint2 half = start < kVectorBytes ? uint2{pixels.x, pixels.y} : uint2{pixels.z, pixels.w};
        mma<kMath>(sums[group % kSets].at[i][j], {own_group ? half.x : 0, own_group ? half.y : 0, 0, 0},
                   {word(j, 0), 0});
      }
    }
  }

  __device__ __forceinline__ void stage(const WarpSums (&sums)[kSets]) const {
    const int lane = threadIdx.x % kWarp;
    float* own = own_stage().sums + lane / 4 * kStagePitch + lane % 4 * 2;
    WarpSums::for_each([&](int i, int j, int k) {
      own[(i * kSide + k / 2 * 8) * kStagePitch + j * 8 + k % 2] =
          lane % 4 < 2 ? sums[0].at[i][j][k] : sums[kSets - 1].at[i][j][k];
    });
  }

  const Arguments<T>& a_;
  const int first_;  // channel
  const Point corner_;
};

template <Math kMath, int kWidth>
__global__ void __launch_bounds__(kThreads, kWidth == 4 ? 2 : 3)
    band_convolution(const __grid_constant__ Arguments<Element<kMath>> a) {
  if (!kHasMma<kMath>) return __trap();
  Band<kMath, kWidth>(a).run();
}

// Where one tap along one axis reads the patch, and the phase of the pixels that use it.
struct Reach {
  int place, phase;
};

// A transposed layer's patch is that of a forward layer of stride 1, whose filter covers the taps of all phases.
// Changes the problem into that one, and returns each tap's reach.
std::vector<Reach> unfold(int64_t& taps, int64_t& stride, int64_t& padding, int64_t& dilation, int64_t& size,
                          bool transposed) {
  std::vector<Reach> reaches;
  const int first = transposed ? -floor_div((taps - 1) * dilation - padding, stride) : 0;
  for (int tap = 0; tap < taps; ++tap) {
    const int shift = tap * dilation - padding, back = floor_div(shift, stride);
    reaches.push_back(transposed ? Reach{-back - first, int(shift - back * stride)} : Reach{int(tap * dilation), 0});
  }
  if (transposed) taps = reaches[0].place + 1, size = ceil_div(size, stride), stride = dilation = 1, padding = -first;
  return reaches;
}

Tiling list_taps(const BandPlan& plan, Problem p, const Triple& phases, TapList& list) {
  const bool transposed = p.form == Form::kTransposed;
  const auto z = unfold(p.weight.size.z, p.stride.z, p.padding.z, p.dilation.z, p.output.size.z, transposed);
  const auto y = unfold(p.weight.size.y, p.stride.y, p.padding.y, p.dilation.y, p.output.size.y, transposed);
  const auto x = unfold(p.weight.size.x, p.stride.x, p.padding.x, p.dilation.x, p.output.size.x, transposed);
  const Tiling tiling = Tiling::of(p, plan.tile, plan.images);
  int count = 0;
  for (int phase = 0; phase < phases.z * phases.y * phases.x; list.starts[++phase] = count) {
    for (size_t tap = 0; tap < z.size() * y.size() * x.size(); ++tap) {
      const int i = tap / x.size() / y.size(), j = tap / x.size() % y.size(), k = tap % x.size();
      if ((z[i].phase * phases.y + y[j].phase) * phases.x + x[k].phase != phase) continue;
      list.places[count] =
          (z[i].place * tiling.patch.sides[1].value + y[j].place) * tiling.patch.sides[2].value + x[k].place;
      list.offsets[count++] = p.weight.offset(0, 0, i, j, k);
    }
  }
  return tiling;
}

template <Math kMath, int kWidth = 4>
void run_with(const BandPlan& plan, Problem problem, const Call& call) {
  if constexpr (kMath == Math::kSplit || kWidth > kBandChannels) {
    throw std::invalid_argument("the band kernel is not built for this plan");
  } else if (problem.weight.size.c != kWidth) {
    run_with<kMath, 2 * kWidth>(plan, problem, call);
  } else {
    using T = Element<kMath>;
    const Triple phases = problem.form == Form::kTransposed ? problem.stride : Triple{1, 1, 1};
    const Dims size = problem.output.size;
    const int taps = Box::of(problem.weight.size).volume;
    TapList list = {};
    const Tiling tiling = list_taps(plan, problem, phases, list);
    problem.groups = 1;
    const Arguments<T> a = {tiling,
                            {call.input, Steps::of(problem.input.stride, 0), 0, plan.input},
                            {call.weight, Steps::of(problem.weight.stride, problem.group_stride), 0, plan.other},
                            Target<T>::of(Epilogue<T>::of(problem, call), Matrix::of_output(problem)),
                            Box::of(phases),
                            Divisor(ceil_div<int>(size.c, kBandChannels)),
                            Divisor(ceil_div(tiling.tile_pixels, kWarp)),
                            Divisor(taps * Band<kMath, kWidth>::kUnits),
                            {int(size.z), int(size.y), int(size.x)},
                            taps,
                            list};
    launch<band_convolution<kMath, kWidth>, Start::kOverlapped>(
        {int64_t{tiling.count} * a.bands.value, kThreads, plan.shared_bytes}, call, a);
  }
}

}  // namespace

void run_band(const BandPlan& plan, const Problem& problem, const Call& call) {
  with_math(plan.math, [&](auto math) { run_with<math.value>(plan, problem, call); });
}

}  // namespace vk::gather
