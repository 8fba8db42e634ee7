// The whole epilogue, masks and pooling included, for one window of four channels in any layout.
#pragma once

#include "common/epilogue.h"
#include "simt/plans.h"

namespace vk::simt {

template <typename Real>
struct Quad {
  Real at[kQuad];
};

// A pixel, or a window of pixels, and the first of four channels.
struct Place {
  int64_t n, c, z, y, x;

  VK_PORTABLE int64_t in(const Layout& layout, int channel = 0) const { return layout.offset(n, c + channel, z, y, x); }
};

// A window is the square that is pooled or un-pooled, and otherwise one pixel. It owns its mask bytes.
// Windows that the image's edge cuts short have no pooled pixel.
template <typename T>
struct Windows {
  using Real = RealOf<T>;
  using Channel = typename Epilogue<T>::Channel;

  Epilogue<T> epilogue;
  Layout output;
  Extras extras;
  void* kept;
  uint8_t* mask;
  Dims unpooled;  // the mask's size
  Dims count;     // of windows and quads
  int side;

  // `before_pooling` counts the pixels that pooling drops, too.
  static Windows of(const Problem& problem, const Call& call, const Dims& before_pooling) {
    const Extras& extras = problem.extras;
    const bool keeps = extras.keep != Keep::kNothing;
    const int side = extras.mask == Mask::kUnpool ? 2 : problem.pool;
    const Dims unpooled = keeps ? extras.kept.size : problem.pool > 1 ? before_pooling : problem.output.size;
    Dims count = problem.output.size;
    count.c = ceil_div<int64_t>(count.c, kQuad);
    if (keeps || extras.mask == Mask::kUnpool) {
      count.y = ceil_div<int64_t>(unpooled.y, side), count.x = ceil_div<int64_t>(unpooled.x, side);
    }
    return {Epilogue<T>::of(problem, call),          problem.output, extras, call.extras.kept,
            static_cast<uint8_t*>(call.extras.mask), unpooled,       count,  side};
  }

  VK_PORTABLE int64_t pixels() const { return count.n * count.z * count.y * count.x; }

  VK_PORTABLE Place locate(int64_t quad, int64_t pixel) const {
    const int64_t row = pixel / count.x, slice = row / count.y;
    return {slice / count.z, quad * kQuad, slice % count.z, row % count.y, pixel % count.x};
  }

  // `sums_at(pixel)` gives four channels' sums.
  template <typename Sums>
  VK_PORTABLE void run(const Place& window, const Sums& sums_at) const {
    const bool backward = extras.mask == Mask::kApply || extras.mask == Mask::kUnpool || extras.keep == Keep::kSaved;
    const bool whole = (window.y + 1) * side <= unpooled.y && (window.x + 1) * side <= unpooled.x;
    Quad<Real> values{}, result{};
    Quad<int> winners{};
    for (int corner = 0; corner < side * side; ++corner) {
      const Place pixel = pixel_of(window, corner);
      if (pixel.y >= unpooled.y || pixel.x >= unpooled.x) continue;
      const Place source{window.n, window.c, window.z, backward ? window.y : pixel.y, backward ? window.x : pixel.x};
      if (!backward || (whole && corner == 0)) values = affine(window.c, sums_at(source));
      if (backward) {
        differentiate(pixel, whole, values);
      } else {
        activate(pixel, values);
        VK_EACH(i, kQuad) {
          const Real value = values.at[i];
          if (corner == 0 || value > result.at[i] || value != value) result.at[i] = value, winners.at[i] = corner;
        }
      }
    }
    if (backward || !whole) return;
    VK_EACH(i, kQuad) {
      if (!has_channel(window.c + i)) continue;
      epilogue.store(window.in(output, i), result.at[i]);
      if (extras.mask == Mask::kWrite && side > 1) mask_of(pixel_of(window, winners.at[i])) |= 1 << (kQuad + i);
    }
  }

  VK_PORTABLE bool has_channel(int64_t c) const { return c < output.size.c; }

 private:
  VK_PORTABLE Place pixel_of(const Place& window, int corner) const {
    return {window.n, window.c, window.z, window.y * side + corner / side, window.x * side + corner % side};
  }

  VK_PORTABLE uint8_t& mask_of(const Place& pixel) const {
    const int64_t row = (pixel.n * unpooled.z + pixel.z) * unpooled.y + pixel.y;
    return mask[(row * unpooled.x + pixel.x) * count.c + pixel.c / kQuad];
  }

  VK_PORTABLE Quad<Real> affine(int64_t c, Quad<Real> sums) const {
    VK_EACH(i, kQuad) {
      if (!has_channel(c + i)) continue;
      const Channel channel = epilogue.channel(c + i);
      sums.at[i] = channel.scale * sums.at[i] + channel.bias;
    }
    return sums;
  }

  // Leaves the values as they would be stored, and writes what is kept of them and their ReLU bits.
  VK_PORTABLE void activate(const Place& pixel, Quad<Real>& values) const {
    int passes = 0;
    VK_EACH(i, kQuad) {
      if (!has_channel(pixel.c + i)) continue;
      const Real before = values.at[i] + epilogue.residual(pixel.in(extras.residual, i));
      const Real after = epilogue.as_stored(epilogue.activate(before, epilogue.slope_of(pixel.c + i)));
      if (extras.keep != Keep::kNothing) {
        epilogue.store(kept, pixel.in(extras.kept, i), epilogue.wide, extras.keep == Keep::kBefore ? before : after);
      }
      passes |= !(after <= 0) << i;
      values.at[i] = after;
    }
    if (extras.mask == Mask::kWrite) mask_of(pixel) = passes;
  }

  // Takes a gradient back through the pool and the activation.
  VK_PORTABLE void differentiate(const Place& pixel, bool whole, const Quad<Real>& values) const {
    const int bits = extras.mask != Mask::kNone && (whole || extras.has_residual) ? mask_of(pixel) : 0;
    VK_EACH(i, kQuad) {
      if (!has_channel(pixel.c + i)) continue;
      const bool wins = whole && (side == 1 || bits >> (kQuad + i) & 1);
      Real gradient = (wins ? values.at[i] : 0) + epilogue.residual(pixel.in(extras.residual, i));
      if (extras.keep == Keep::kSaved) {
        const Real saved = epilogue.load(kept, pixel.in(extras.kept, i), false);
        Activations::with(epilogue.activation,
                          [&](auto function) { gradient = function.backward(gradient, saved, epilogue.slope); });
      } else if (!(bits >> i & 1)) {
        gradient = 0;
      }
      epilogue.store(pixel.in(output, i), gradient);
    }
  }
};

}  // namespace vk::simt
