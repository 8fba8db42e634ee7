// 3x3 convolution of 1 to 4 channels into a 16-bit channels-last output, where writing is all the work.
//
// Warps work alone, with everything in registers. One mma is one filter row: three lanes of every four bring
// the channels of one filter column, and the fourth brings a 1 that multiplies the bias. A warp keeps the
// weights of 64 output channels and walks patches of 4 x 16 pixels. Rows and columns of the mma are assigned so
// that a lane ends up with 16 adjacent bytes of two adjacent pixels: it stores and pools without a shuffle.
#include "common/divisor.h"
#include "common/epilogue.h"
#include "common/launch.cuh"
#include "sm80/mma.cuh"
#include "sm90/numbers.cuh"
#include "sm90/rows.cuh"

namespace vk::sm90 {
namespace {

constexpr int kWarps = 4, kBlocksPerSm = 3;  // the planner counts on both
constexpr int kSide = 3, kPatchRows = 4, kPatchColumns = 16;
constexpr int kHalves = 2, kHalfChannels = 32, kHalfTiles = kHalfChannels / 8;

struct FirstLayerArguments {
  Source input, weight;
  Epilogue<float> epilogue;
  int channels, height, width, pitch;  // of the output. A pooled one is dense, since registers are short there
  int pad_y, pad_x;
  Raster patches;
  Divisor channel_blocks;
  int warps;  // for each block of channels
};

// One pixel's channels, and zeros for the rest of the four.
__device__ __forceinline__ uint2 load_pixel(const Source& source, const uint16_t* pixel, bool wanted) {
  uint32_t bits[kQuad] = {};
#pragma unroll
  for (int c = 0; c < kQuad; ++c) {
    if (wanted && c < source.channels) bits[c] = pixel[c * source.stride_c];
  }
  return {bits[0] | bits[1] << 16, bits[2] | bits[3] << 16};
}

// A floor comes last, on packed and pooled values. Any other activation is `Function`, and comes first.
template <Math kMath, bool kPool, typename Function>
class PatchWalker {
 public:
  __device__ __forceinline__ PatchWalker(const FirstLayerArguments& a, int first_channel)
      : a_(a), first_channel_(first_channel), pair_(lane_index() / 4), column_(lane_index() % 4) {
#pragma unroll
    for (int tile = 0; tile < kHalves * kHalfTiles; ++tile) {
      const int channel =
          first_channel + tile / kHalfTiles * kHalfChannels + pair_ / 2 * 8 + tile % kHalfTiles * 2 + pair_ % 2;
      load_weights(weights_[tile], channel);
      const int own = first_channel + tile / kHalfTiles * kHalfChannels + column_ * 8 + tile % kHalfTiles * 2;
      VK_EACH(i, 2) slopes_[tile][i] = a.epilogue.as<T>().slope_of(min(own + i, a.channels - 1));
    }
  }

  __device__ __forceinline__ void run(Pixels patch) const {
    const int y = patch.y * kPatchRows, x = patch.x * kPatchColumns + 2 * pair_;
    uint4 rows[kPatchRows + kSide - 1];
#pragma unroll
    for (int r = 0; r < kPatchRows + kSide - 1; ++r)
      rows[r] = load_pair(patch.n, y + r - a_.pad_y, x + column_ - a_.pad_x);
#pragma unroll
    for (int r = 0; r < kPatchRows; r += 2) {
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        const int channel = first_channel_ + half * kHalfChannels + column_ * 8;
        const Outputs top = multiply(rows + r, half), bottom = multiply(rows + r + 1, half);
        if constexpr (kPool) {
          const uint4 best =
              vector_max<T>(vector_max<T>(top.left, top.right), vector_max<T>(bottom.left, bottom.right));
          store(best, patch.n, (y + r) / 2, x / 2, channel);
        } else {
          store(top.left, patch.n, y + r, x, channel);
          store(top.right, patch.n, y + r, x + 1, channel);
          store(bottom.left, patch.n, y + r + 1, x, channel);
          store(bottom.right, patch.n, y + r + 1, x + 1, channel);
        }
      }
    }
  }

 private:
  using T = Element<kMath>;
  static constexpr uint32_t kOne = kMath == Math::kFloat16 ? 0x3c00 : 0x3f80;

  struct Outputs {
    uint4 left, right;
  };

  __device__ __forceinline__ void load_weights(uint2 (&rows)[kSide], int channel) const {
    const Source& w = a_.weight;
    const uint16_t* top = static_cast<const uint16_t*>(w.data) + channel * w.stride_n + column_ * w.stride_x;
#pragma unroll
    for (int r = 0; r < kSide; ++r)
      rows[r] = load_pixel(w, top + r * w.stride_y, column_ < kSide && channel < a_.channels);
    if (column_ == kSide && channel < a_.channels) rows[0].x = a_.epilogue.as<T>().fetch_bias(channel);
  }

  // The pixels at x and x + 1, as the two rows that this lane brings to an mma.
  __device__ __forceinline__ uint4 load_pair(int n, int y, int x) const {
    const Source& in = a_.input;
    const uint16_t* pixel = static_cast<const uint16_t*>(in.data) + n * in.stride_n + x * in.stride_x + y * in.stride_y;
    const bool wanted = column_ < kSide && uint32_t(y) < in.size.y;
    const uint2 left = load_pixel(in, pixel, wanted && uint32_t(x) < in.size.x);
    const uint2 right = load_pixel(in, pixel + in.stride_x, wanted && uint32_t(x + 1) < in.size.x);
    const uint32_t one = column_ == kSide ? kOne : 0;
    return {left.x | one, right.x | one, left.y, right.y};
  }

  __device__ __forceinline__ Outputs multiply(const uint4* rows, int half) const {
    uint32_t left[kHalfTiles], right[kHalfTiles];
#pragma unroll
    for (int tile = 0; tile < kHalfTiles; ++tile) {
      float d[4] = {};
#pragma unroll
      for (int r = 0; r < kSide; ++r) mma<kMath>(d, rows[r], weights_[half * kHalfTiles + tile][r]);
      VK_EACH(i, 4) d[i] = Function::value(d[i], slopes_[half * kHalfTiles + tile][i % 2]);
      left[tile] = pack_pair<T>(d[0], d[1]), right[tile] = pack_pair<T>(d[2], d[3]);
    }
    return {{left[0], left[1], left[2], left[3]}, {right[0], right[1], right[2], right[3]}};
  }

  __device__ __forceinline__ void store(uint4 value, int n, int y, int x, int channel) const {
    uint16_t* to = static_cast<uint16_t*>(a_.epilogue.outputs) +
                   ((int64_t{n} * a_.height + y) * a_.width + x) * (kPool ? a_.channels : a_.pitch) + channel;
    if constexpr (std::is_same_v<Function, Identity>) value = Floor<T>(a_.epilogue.activation)(value);
    if (y < a_.height && x < a_.width && channel < a_.channels) *reinterpret_cast<uint4*>(to) = value;
  }

  const FirstLayerArguments& a_;
  int first_channel_, pair_, column_;
  uint2 weights_[kHalves * kHalfTiles][kSide];
  float slopes_[kHalves * kHalfTiles][2];
};

template <Math kMath, bool kPool>
__global__ void __launch_bounds__(kWarps* kWarp, kBlocksPerSm)
    first_layer(const __grid_constant__ FirstLayerArguments a) {
  const int first_patch = a.channel_blocks.quotient(blockIdx.x) * kWarps + warp_index();
  await_previous_kernel();
  const Activation activation = a.epilogue.activation;
  using List = std::conditional_t<kPool, ActivationList<Identity>, Activations>;  // a pool takes the spare registers
  List::with(Floors::has(activation) ? Activation::kNone : activation, [&]<typename Function>(Function) {
    const PatchWalker<kMath, kPool, Function> walker(a,
                                                     a.channel_blocks.remainder(blockIdx.x) * kHalves * kHalfChannels);
#pragma unroll 1
    for (int patch = first_patch; patch < a.patches.count; patch += a.warps) walker.run(a.patches.pixel(patch));
  });
}

template <Math kMath>
void launch_first_layer(bool pool, const LaunchShape& shape, const Call& call, const FirstLayerArguments& a) {
  if (pool) return launch<first_layer<kMath, true>, Start::kOverlapped>(shape, call, a);
  launch<first_layer<kMath, false>, Start::kOverlapped>(shape, call, a);
}

}  // namespace

void run_first_layer(const FirstLayerPlan& plan, const Problem& p, const Call& call) {
  if (p.pool > 1) Floors::require(p.activation);
  const int channels = p.output.size.c, height = p.output.size.y, width = p.output.size.x;
  const Pixels patches{int(p.output.size.n), ceil_div(height * p.pool, kPatchRows),
                       ceil_div(width * p.pool, kPatchColumns)};
  const FirstLayerArguments a{.input = source_of(call.input, p.input),
                              .weight = source_of(call.weight, p.weight),
                              .epilogue = Epilogue<float>::of(p, call),
                              .channels = channels,
                              .height = height,
                              .width = width,
                              .pitch = int(p.output.pitch()),
                              .pad_y = int(p.padding.y),
                              .pad_x = int(p.padding.x),
                              .patches = Raster::of(patches),
                              .channel_blocks = Divisor(ceil_div(channels, kHalves * kHalfChannels)),
                              .warps = plan.blocks * kWarps};
  const LaunchShape shape{int64_t{plan.blocks} * a.channel_blocks.value, kWarps * kWarp};
  if (p.dtype == Dtype::kFloat16) return launch_first_layer<Math::kFloat16>(p.pool == 2, shape, call, a);
  launch_first_layer<Math::kBfloat16>(p.pool == 2, shape, call, a);
}

}  // namespace vk::sm90
