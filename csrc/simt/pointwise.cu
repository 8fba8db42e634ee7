// The epilogue as a pass of its own, at the speed of memory.
//
// A thread takes tiles of four channels. It reaches each tensor along the axis that is adjacent there, so layouts mix
// at no cost. A tile's two strips lie in one row, or, as two pooling windows, one above the other.
#include "simt/partials.h"
#include "simt/tile.h"

namespace vk::simt {
namespace {

constexpr int kWindows = 2, kCorners = 4;

VK_PORTABLE constexpr int pixel_of(int window, int corner) { return 2 * window + corner % 2 + corner / 2 * kStrip; }

struct Steps {
  int64_t n;
  int c, z, y, x;
  Access access;

  Steps(const View& view)
      : n(view.stride.n), c(view.stride.c), z(view.stride.z), y(view.stride.y), x(view.stride.x), access(view.access) {}
};

// A 16-bit gradient leaves few instructions for each byte. So its commonest passes in channels_last, with no factors
// and at most a mask and sums, have instances that ask nothing else. Keep::kSaved has one for its second tile's
// registers.
enum class Instance { kAny, kSaved, kMask, kUnpool };

#if __CUDA_ARCH__ >= 800
constexpr bool kConvertsBfloat16 = true;
#else
constexpr bool kConvertsBfloat16 = false;  // rounding by hand takes further registers
#endif

template <typename T, Instance kInstance>
struct Pointwise : Phases {
  static constexpr bool kSaved = kInstance == Instance::kSaved, kAny = kSaved || kInstance == Instance::kAny;
  static constexpr bool kBefore = kAny, kAfter = true;
  static constexpr int kResidentBlocks = kSaved && std::is_same_v<T, Bfloat16> && !kConvertsBfloat16 ? 1 : kAny ? 2 : 3;
  using MaskBytes = uint32_t[kTilePixels];

  struct Corner {
    int n, c, z, y, x;
    uint32_t valid, whole;  // bits of the pixels that exist, and of the windows that have all four
  };

  ThreadMap thread_map;
  TileEpilogue<T, kAny> epilogue;
  Divisor interleaved, tiles_across, rows, depth;  // a row's tiles come in sets that interleave
  int set_pixels, lane_pixels;                     // from one set to the next, and from one of its tiles to the next
  Divisor pixel_step;
  int strip_pixels;  // from the first strip to the second, in one row
  int channels, height, width;
  bool has_windows, float_input;
  Keep keep;
  Mask masking;
  Steps input_steps, output_steps, residual_steps, kept_steps, mask_steps;
  const void* input;
  void* kept;
  uint8_t* mask;
  float* partial_sums;  // null without channel sums

  VK_PORTABLE bool windowed() const { return kAny ? has_windows : kInstance == Instance::kUnpool; }
  VK_PORTABLE Access access(const Steps& steps) const { return kAny ? steps.access : Access::kChannels; }
  VK_PORTABLE int block_channels() const { return thread_map.columns.value * kQuad; }
  VK_PORTABLE int totals_offset() const { return thread_map.columns.value * kFactorFloats; }

  VK_PORTABLE uint32_t strip_bits(int x) const {
    return x < width ? bit_range(0, lesser(pixel_step.ceiling(width - x), kStrip)) : 0;
  }

  VK_PORTABLE Corner locate(int item, int c) const {
    const int lane = interleaved.take(item), x = tiles_across.take(item) * set_pixels + lane * lane_pixels;
    const int y = rows.take(item) << windowed(), z = depth.take(item);
    const uint32_t first = strip_bits(x), below = y + 1 < height ? first : 0;
    const uint32_t second = windowed() ? below : strip_bits(x + strip_pixels);
    return {item, c, z, y, x, first | second << kStrip, (second >> 1 & 1) | (second >> 2 & 2)};
  }

  VK_PORTABLE Spots spots(const Steps& steps, const Corner& at, int c) const {
    return {at.n * steps.n + (c * steps.c + at.z * steps.z + at.y * steps.y + at.x * steps.x),
            pixel_step.value * steps.x,
            windowed() ? steps.y : strip_pixels * steps.x,
            steps.c,
            at.valid,
            channels - at.c};
  }

  VK_PORTABLE Spots spots(const Steps& steps, const Corner& at) const { return spots(steps, at, at.c); }

  VK_PORTABLE Spots pooled_spots(const Steps& steps, const Corner& at) const {
    return spots(steps, {at.n, at.c, at.z, at.y / 2, at.x / 2, at.whole, 0});
  }

  template <int kPixels>
  VK_PORTABLE Tile<kPixels> scaled_input(const Spots& where, const Factors& factors) const {
    Tile<kPixels> tile = epilogue.template load<kPixels>(input, kAny && float_input, where, access(input_steps));
    if (kAny) epilogue.scale(tile, factors);
    return tile;
  }

  VK_PORTABLE Tile<> unpool(const Corner& at, const Factors& factors, const MaskBytes& bytes) const {
    const Tile<kWindows> pooled = scaled_input<kWindows>(pooled_spots(input_steps, at), factors);
    Tile<> tile;
    VK_EACH(window, kWindows) VK_EACH(corner, kCorners) {
      const int p = pixel_of(window, corner);
      const uint32_t wins = at.whole >> window & 1 ? bytes[p] >> kQuad : 0;
      VK_EACH(c, kQuad) tile.pixel[p].at[c] = wins >> c & 1 ? pooled.pixel[window].at[c] : 0;
    }
    return tile;
  }

  static VK_PORTABLE Tile<kWindows> pool(const Tile<>& tile, const Corner& at, MaskBytes& bytes) {
    Tile<kWindows> pooled;
    VK_EACH(window, kWindows) VK_EACH(c, kQuad) {
      float best = tile.pixel[pixel_of(window, 0)].at[c];
      int winner = 0;
      VK_EACH(corner, kCorners) {
        const float value = tile.pixel[pixel_of(window, corner)].at[c];
        if (corner > 0 && (value > best || value != value)) best = value, winner = corner;
      }
      pooled.pixel[window].at[c] = best;
      const uint32_t bit = (at.whole >> window & 1) << (kQuad + c);
      VK_EACH(corner, kCorners) bytes[pixel_of(window, corner)] |= winner == corner ? bit : 0;
    }
    return pooled;
  }

  template <int kPixels>
  VK_PORTABLE void emit(const Tile<kPixels>& tile, const Spots& where, Floats& totals) const {
    if (epilogue.outputs) epilogue.store(epilogue.outputs, where, access(output_steps), tile);
    if (!partial_sums) return;
    Floats sums{};
    VK_EACH(p, kPixels) {
      if (where.has(p)) VK_EACH(c, kQuad) sums.at[c] += tile.pixel[p].at[c];
    }
    VK_EACH(c, kQuad) totals.at[c] += sums.at[c];
  }

  VK_PORTABLE void run_tile(const Corner& at, const Factors& factors, Floats& totals) const {
    const bool masked = kInstance == Instance::kUnpool || masking == Mask::kApply || masking == Mask::kUnpool;
    const bool pools = !kSaved && windowed() && !masked, writes_mask = kAny && !kSaved && masking == Mask::kWrite;
    const Spots mask_spots = spots(mask_steps, at, at.c / kQuad);
    MaskBytes bytes = {};
    if (masked) {
      VK_EACH(p, kTilePixels) {
        bytes[p] = load_words<1>(mask_spots.strip(mask, p), p % kStrip, mask_spots.step, mask_spots.has(p)).at[0];
      }
    }

    Tile<> tile;
    if (windowed() && masked) {
      tile = unpool(at, factors, bytes);
    } else {
      tile = scaled_input<kTilePixels>(spots(input_steps, at), factors);
    }
    if (kAny && epilogue.residuals) epilogue.add_residual(tile, spots(residual_steps, at), access(residual_steps));

    if (kSaved) {
      epilogue.differentiate(tile, epilogue.load(kept, false, spots(kept_steps, at), kept_steps.access));
    } else if (masked) {
      VK_EACH(p, kTilePixels) VK_EACH(c, kQuad) tile.pixel[p].at[c] = bytes[p] >> c & 1 ? tile.pixel[p].at[c] : 0;
    } else if (kAny) {
      VK_ROLLED
      for (int turn = 0; turn < 2; ++turn) {  // one copy of the code serves both orders
        if (turn == (keep == Keep::kBefore)) epilogue.activate(tile, factors);
        if (turn == 0 && kept) epilogue.store(kept, spots(kept_steps, at), kept_steps.access, tile);
      }
    }
    if (pools || writes_mask || (kAny && partial_sums)) epilogue.round(tile);

    if (writes_mask) {
      VK_EACH(p, kTilePixels) VK_EACH(c, kQuad) bytes[p] |= tile.pixel[p].at[c] <= 0 ? 0 : 1 << c;
    }
    if (pools) {
      emit(pool(tile, at, bytes), pooled_spots(output_steps, at), totals);
    } else {
      emit(tile, spots(output_steps, at), totals);
    }
    if (writes_mask) {
      const uint32_t real = bit_range(0, lesser(mask_spots.channels, kQuad)) * (1 << kQuad | 1);
      VK_EACH(p, kTilePixels) {
        store_words<1>(mask_spots.strip(mask, p), p % kStrip, mask_spots.step, mask_spots.has(p), {bytes[p] & real});
      }
    }
  }

  VK_PORTABLE void before(float* shared, int block, int thread) const {
    if (!kAny) return;
    const int first = thread_map.column_blocks.take(block) * block_channels();
    epilogue.stage(reinterpret_cast<Factors*>(shared), first, block_channels(), channels, thread, thread_map.threads());
  }

  VK_PORTABLE void work(float* shared, int block, int thread) const {
    const ThreadPlace place = thread_map.place_of(block, thread);
    const int c = place.column_block * block_channels() + place.column * kQuad;
    const int end = c < channels ? thread_map.end_item(place) : 0;
    Floats totals{};
    for (int item = thread_map.first_item(place); item < end; item += thread_map.lanes) {
      run_tile(locate(item, c), reinterpret_cast<const Factors*>(shared)[place.column], totals);
    }
    if (!partial_sums) return;
    VK_EACH(i, kQuad) shared[totals_offset() + thread_map.slot(i, place.column, place.lane)] = totals.at[i];
  }

  VK_PORTABLE void after(float* shared, int block, int thread) const {
    if (!partial_sums) return;
    const int first = thread_map.column_blocks.take(block) * block_channels();
    for (int c = thread; c < block_channels() && first + c < channels; c += thread_map.threads()) {
      partial_sums[int64_t{block} * channels + first + c] =
          thread_map.total(shared + totals_offset(), c % kQuad, c / kQuad);
    }
  }
};

template <typename T, Instance kInstance>
void run_as(const PointwisePlan& plan, const Problem& problem, const Call& call) {
  const Dims& size = plan.size;
  const bool windowed = problem.pool > 1 || problem.extras.mask == Mask::kUnpool;
  bool strips = windowed;  // whether a strip's pixels must be neighbours
  for (const View& view : {plan.input, plan.output, plan.residual, plan.kept}) strips |= view.access == Access::kPixels;
  const int interleaved = windowed ? 1 : plan.threads.adjacent_lanes;
  const int set_pixels = windowed ? kStrip : interleaved * kTilePixels;
  const int64_t sets = ceil_div<int64_t>(size.x, set_pixels), rows = ceil_div<int64_t>(size.y, windowed ? 2 : 1);
  const ThreadMap thread_map(plan.threads, ceil_div<int64_t>(size.c, plan.threads.columns * kQuad),
                             size.n * size.z * rows * sets * interleaved);
  Pointwise<T, kInstance> body{.thread_map = thread_map,
                               .epilogue = {Epilogue<T>::of(problem, call)},
                               .interleaved = interleaved,
                               .tiles_across = sets,
                               .rows = rows,
                               .depth = size.z,
                               .set_pixels = set_pixels,
                               .lane_pixels = strips ? kStrip : 1,
                               .pixel_step = strips ? 1 : interleaved,
                               .strip_pixels = interleaved * kStrip,
                               .channels = static_cast<int>(size.c),
                               .height = static_cast<int>(size.y),
                               .width = static_cast<int>(size.x),
                               .has_windows = windowed,
                               .float_input = plan.float_input,
                               .keep = problem.extras.keep,
                               .masking = problem.extras.mask,
                               .input_steps = plan.input,
                               .output_steps = plan.output,
                               .residual_steps = plan.residual,
                               .kept_steps = plan.kept,
                               .mask_steps = View{plan.mask_stride, Access::kElements},
                               .input = call.input,
                               .kept = problem.extras.keep == Keep::kNothing ? nullptr : call.extras.kept,
                               .mask = static_cast<uint8_t*>(call.extras.mask),
                               .partial_sums = plan.channel_sums ? static_cast<float*>(call.workspace) : nullptr};
  if (plan.channel_sums) body.epilogue.biases = nullptr;
  run_phases(body, thread_map.grid(), body.totals_offset() + kQuad * thread_map.pitch(), call);
  if (!plan.channel_sums) return;
  const Dtype dtype = problem.extras.float_channels ? Dtype::kFloat32 : problem.dtype;
  sum_partials({.group_stride = 1}, call.bias, dtype, body.channels, thread_map.shares(), call);
}

bool only_masks(const PointwisePlan& plan, const Problem& problem, const Call& call) {
  const Extras& extras = problem.extras;
  const bool factors = extras.scaled || (call.bias && !plan.channel_sums) || problem.activation != Activation::kNone;
  const bool forward = problem.pool > 1 || extras.keep != Keep::kNothing || extras.mask == Mask::kWrite;
  const bool vectors = plan.input.access == Access::kChannels && plan.output.access == Access::kChannels;
  return vectors && !factors && !forward && !extras.has_residual && !extras.wide && !plan.float_input;
}

}  // namespace

void run_pointwise(const PointwisePlan& plan, const Problem& problem, const Call& call) {
  with_float_dtype(problem.dtype, [&]<typename T>() {
    if (problem.extras.keep == Keep::kSaved) return run_as<T, Instance::kSaved>(plan, problem, call);
    if constexpr (sizeof(T) == 2) {
      if (only_masks(plan, problem, call)) {
        const bool unpools = problem.extras.mask == Mask::kUnpool;
        return (unpools ? run_as<T, Instance::kUnpool> : run_as<T, Instance::kMask>)(plan, problem, call);
      }
    }
    run_as<T, Instance::kAny>(plan, problem, call);
  });
}

}  // namespace vk::simt
