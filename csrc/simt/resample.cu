// Padding, interpolation, pools and pixel shuffles in channels_last, with PyTorch's arithmetic for the indices.
//
// Along each axis an output pixel reads a few evenly spaced input pixels, its taps. A thread takes one vector of it.
#include "common/divisor.h"
#include "simt/rows.h"

namespace vk::simt {
namespace {

// What becomes of the taps.
enum class Combine { kCopy, kSum, kMax, kShuffle };

template <typename Real>
struct Taps {
  int first, count;
  Real weight = 1, later_weight = 1;
};

template <typename Real>
struct Axis {
  Divisor outputs;
  int inputs, taps, stride, padding, dilation;
  int64_t input_step, output_step;
  float scale;  // of nearest interpolation, which PyTorch computes in floats whatever the dtype
  Real linear_scale;

  Axis(const Problem& problem, Resampling method, int64_t Dims::* side, int64_t Triple::* axis)
      : outputs(problem.output.size.*side),
        inputs(problem.input.size.*side),
        taps(problem.weight.size.*side),
        stride(problem.stride.*axis),
        padding(problem.padding.*axis),
        dilation(problem.dilation.*axis),
        input_step(problem.input.stride.*side),
        output_step(problem.output.stride.*side),
        scale(float(inputs) / outputs.value),
        linear_scale(Real(inputs) / outputs.value) {
    if (method == Resampling::kLinearAligned)
      linear_scale = outputs.value > 1 ? Real(inputs - 1) / (outputs.value - 1) : 0;
  }

  // The one input pixel that is copied; outside the image for constant padding.
  VK_PORTABLE int source(Resampling method, int output) const {
    const int at = output - padding, last = inputs - 1;
    switch (method) {
      case Resampling::kReflect:
        return at < 0 ? -at : at > last ? 2 * last - at : at;
      case Resampling::kReplicate:
        return at < 0 ? 0 : lesser(at, last);
      case Resampling::kCircular:
        return at < 0 ? at + inputs : at > last ? at - inputs : at;
      case Resampling::kNearest:
        return lesser(int(output * scale), last);
      case Resampling::kNearestExact:
        return lesser(int((output + .5f) * scale), last);
      default:
        return at;
    }
  }

  VK_PORTABLE Taps<Real> between(Real position) const {
    const int first = lesser(int(position), inputs - 1);
    if (first == inputs - 1) return {first, 1};
    return {first, 2, 1 - (position - first), position - first};
  }

  VK_PORTABLE Taps<Real> window(Resampling method, int output) const {
    if (method == Resampling::kLinearAligned) return between(output * linear_scale);
    if (method == Resampling::kLinear)
      return between(std::fmax((output + Real(.5)) * linear_scale - Real(.5), Real(0)));
    int first = output * stride - padding, end = first + (taps - 1) * dilation + 1;
    if (method >= Resampling::kAdaptiveMax) {
      first = outputs.quotient(output * inputs), end = outputs.ceiling((output + 1) * inputs);
    }
    const int padded = lesser(end, inputs + padding) - first;
    while (first < 0) first += dilation;
    const int length = lesser(end, inputs) - first, count = dilation == 1 ? length : ceil_div(length, dilation);
    const Real weight = Real(1) / (method == Resampling::kMean ? padded : count);
    return {first, count, weight, weight};
  }
};

template <typename T, int kWidth, Combine kCombine>
struct Resample : Phases {
  using Real = RealOf<T>;
  using Values = Vector<T, kWidth>;
  static constexpr int kResidentBlocks = kCombine == Combine::kCopy ? 6 : 3;

  Resampling method;
  Axis<Real> z, y, x;
  Divisor vectors, image_blocks;
  int items;  // of an image
  const T* inputs;
  T* outputs;
  int64_t input_image_step, output_image_step;
  T value;

  VK_PORTABLE Values load(const T* image, int at_z, int at_y, int at_x) const {
    return *reinterpret_cast<const Values*>(image + at_z * z.input_step + at_y * y.input_step + at_x * x.input_step);
  }

  VK_PORTABLE Values copied(const T* image, int to_z, int to_y, int to_x) const {
    const int at_z = z.source(method, to_z), at_y = y.source(method, to_y), at_x = x.source(method, to_x);
    if (unsigned(at_z) < z.inputs && unsigned(at_y) < y.inputs && unsigned(at_x) < x.inputs)
      return load(image, at_z, at_y, at_x);
    Values values;
    VK_EACH(c, kWidth) values.at[c] = value;
    return values;
  }

  VK_PORTABLE Values combined(const T* image, int to_z, int to_y, int to_x) const {
    const Taps<Real> planes = z.window(method, to_z), rows = y.window(method, to_y), columns = x.window(method, to_x);
    const auto weight_of = [](const Taps<Real>& taps, int tap) { return tap ? taps.later_weight : taps.weight; };
    Real reals[kWidth];
    VK_EACH(c, kWidth) reals[c] = kCombine == Combine::kMax ? -INFINITY : 0;
    VK_ROLLED
    for (int i = 0; i < planes.count; ++i) {
      VK_ROLLED
      for (int j = 0; j < rows.count; ++j) {
        for (int k = 0; k < columns.count; ++k) {
          const Values tap =
              load(image, planes.first + i * z.dilation, rows.first + j * y.dilation, columns.first + k * x.dilation);
          const Real weight = weight_of(planes, i) * weight_of(rows, j) * weight_of(columns, k);
          VK_EACH(c, kWidth) {
            reals[c] = kCombine == Combine::kMax ? max_keeping_nan(reals[c], Real(tap.at[c]))
                                                 : reals[c] + weight * Real(tap.at[c]);
          }
        }
      }
    }
    Values values;
    VK_EACH(c, kWidth) values.at[c] = T(reals[c]);
    return values;
  }

  VK_PORTABLE Values shuffled(const T* image, int channel, int to_y, int to_x) const {
    const int side = x.stride, area = side * side;
    Values values;
    VK_EACH(c, kWidth) {
      const int own = channel + c;
      if (method == Resampling::kShuffle) {
        values.at[c] = image[to_y / side * y.input_step + to_x / side * x.input_step + own * area + to_y % side * side +
                             to_x % side];
      } else {
        values.at[c] = image[(to_y * side + own % area / side) * y.input_step +
                             (to_x * side + own % side) * x.input_step + own / area];
      }
    }
    return values;
  }

  VK_PORTABLE void work(float*, int block, int thread) const {
    int item = image_blocks.take(block) * kGroupThreads + thread;
    if (item >= items) return;
    const int channel = vectors.take(item) * kWidth, to_x = x.outputs.take(item), to_y = y.outputs.take(item),
              to_z = item;
    const T* const image = inputs + block * input_image_step;
    T* const to =
        outputs + block * output_image_step + to_z * z.output_step + to_y * y.output_step + to_x * x.output_step;
    Values& result = *reinterpret_cast<Values*>(to + channel);
    if constexpr (kCombine == Combine::kShuffle) {
      result = shuffled(image, channel, to_y, to_x);
    } else if constexpr (kCombine == Combine::kCopy) {
      result = copied(image + channel, to_z, to_y, to_x);
    } else {
      result = combined(image + channel, to_z, to_y, to_x);
    }
  }
};

// The mean of whole images has too many taps for one thread, so a block takes a few vectors of channels.
template <typename T, int kWidth>
struct ImageMean : RowWalk<T, kWidth> {
  using Base = RowWalk<T, kWidth>;
  using Base::grid, typename Base::Place, typename Base::Real;
  static constexpr bool kAfter = true;
  static constexpr int kInFlight = 8;  // a block has a whole image, so there may be few

  Rows<T, kWidth> input;
  Rows<T, 1> output;

  VK_PORTABLE void work(float* shared, int block, int thread) const {
    const Place at = this->place(block, thread);
    Real sums[kWidth] = {};
    for (int64_t pixel = at.pixel; at.channel < this->channels && pixel < this->pixels;
         pixel += grid.lanes * kInFlight) {
      typename Base::Values values[kInFlight];
      const int count = this->load(values, input, at, pixel);
      VK_EACH(c, kWidth) {
        Real sum = 0;
        VK_EACH(i, kInFlight) sum += i < count ? Real(values[i].at[c]) : 0;
        sums[c] += sum;
      }
    }
    VK_EACH(c, kWidth) reinterpret_cast<Real*>(shared)[thread * kWidth + c] = sums[c];
  }

  VK_PORTABLE void after(float* shared, int block, int thread) const {
    this->each_channel(block, thread, [&](const Place& at, int own) {
      Real total = 0;
      for (int lane = 0; lane < grid.lanes; ++lane)
        total += reinterpret_cast<Real*>(shared)[lane * grid.columns * kWidth + own];
      output.at(at.image, 0, at.channel).at[0] = T(total / this->pixels);
    });
  }
};

template <typename T, int kWidth, Combine kCombine>
void run_as(const ResamplePlan& plan, const Problem& problem, const Call& call) {
  const Dims& size = problem.output.size;
  const int64_t items = size.z * size.y * size.x * size.c / kWidth, blocks = ceil_div<int64_t>(items, kGroupThreads);
  const Resample<T, kWidth, kCombine> body{.method = plan.method,
                                           .z = {problem, plan.method, &Dims::z, &Triple::z},
                                           .y = {problem, plan.method, &Dims::y, &Triple::y},
                                           .x = {problem, plan.method, &Dims::x, &Triple::x},
                                           .vectors = size.c / kWidth,
                                           .image_blocks = blocks,
                                           .items = int(items),
                                           .inputs = static_cast<const T*>(call.input),
                                           .outputs = static_cast<T*>(call.output),
                                           .input_image_step = problem.input.stride.n,
                                           .output_image_step = problem.output.stride.n,
                                           .value = T(RealOf<T>(plan.value))};
  run_phases(body, {size.n * blocks, kGroupThreads}, 0, call);
}

}  // namespace

void run_resample(const ResamplePlan& plan, const Problem& problem, const Call& call) {
  with_width(problem.dtype, plan.grid.vectors, [&]<typename T, int kWidth>() {
    if (plan.grid.chunks > 0) {
      const ImageMean<T, kWidth> mean{
          {plan.grid, problem.input.size}, {call.input, problem.input}, {call.output, problem.output}};
      return run_phases(mean, mean.blocks(), mean.threads() * kWidth * sizeof(RealOf<T>) / sizeof(float), call);
    }
    if (plan.method <= Resampling::kNearestExact) return run_as<T, kWidth, Combine::kCopy>(plan, problem, call);
    if (plan.method >= Resampling::kShuffle) return run_as<T, kWidth, Combine::kShuffle>(plan, problem, call);
    const bool largest = plan.method == Resampling::kMax || plan.method == Resampling::kAdaptiveMax;
    (largest ? run_as<T, kWidth, Combine::kMax> : run_as<T, kWidth, Combine::kSum>)(plan, problem, call);
  });
}

}  // namespace vk::simt
