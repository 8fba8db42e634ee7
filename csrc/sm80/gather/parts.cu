#include <array>

#include "common/split_sums.h"
#include "sm80/gather/parts.h"

namespace vk::gather {
namespace {

constexpr int kDimensions = 6;

struct Dimension {
  Divisor size;
  uint32_t output, residual, part, channel;  // steps
  int index;                                 // among n, c, group, z, y, x
};

// The result's dimensions, innermost first.
std::array<Dimension, kDimensions> dimensions_of(const Matrix& m, const Steps& part = {}) {
  std::array<Dimension, kDimensions> all = {
      {{Divisor(m.size.n), m.steps.n, m.residual.n, part.n, 0, 0},
       {Divisor(m.size.c), m.steps.c, m.residual.c, part.c, 1, 1},
       {Divisor(m.groups), m.steps.group, m.residual.group, part.group, uint32_t(m.size.c), 2}}};
  for (int i = 0; i < kAxes; ++i) {
    all[3 + i] = {Divisor(along(m.size, i)), m.steps.axis[i], m.residual.axis[i], part.axis[i], 0, 3 + i};
  }
  std::ranges::sort(all, {}, [](const Dimension& d) { return std::pair(std::abs(int(d.output)), d.index); });
  return all;
}

struct Offsets {
  int output, residual, part, channel;
};

VK_PORTABLE Offsets locate(const Dimension (&dimensions)[kDimensions], int element) {
  Offsets at = {};
  VK_UNROLL
  for (const Dimension& dimension : dimensions) {
    const int digit = dimension.size.take(element);
    at.output += digit * dimension.output, at.residual += digit * dimension.residual;
    at.part += digit * dimension.part, at.channel += digit * dimension.channel;
  }
  return at;
}

template <typename T>
struct MatrixSink {
  static constexpr int kWidth = 1;
  Dimension dimensions[kDimensions];
  Epilogue<T> epilogue;

  VK_PORTABLE int place(int element) const { return locate(dimensions, element).part; }

  VK_PORTABLE void store(int element, Vector<float, 1> sum) const {
    const Offsets at = locate(dimensions, element);
    epilogue.store(at.output, epilogue.apply(sum.at[0], epilogue.channel(at.channel), epilogue.residual(at.residual)));
  }
};

}  // namespace

Matrix part_of(const Matrix& result, Innermost innermost) {
  auto dimensions = dimensions_of(result);
  const auto comes_first = [&](const Dimension& d) {
    return innermost != Innermost::kAsResult && d.index == int(innermost);
  };
  std::ranges::stable_partition(dimensions, comes_first);
  uint32_t steps[kDimensions], step = 1;
  for (const Dimension& dimension : dimensions) {
    steps[dimension.index] = dimension.size.value == 1 ? 0 : step;
    step *= dimension.size.value;
  }
  return {result.size, result.groups, {steps[0], steps[1], steps[2], {steps[3], steps[4], steps[5]}}, {}};
}

template <typename T>
void add_parts(const Matrix& result, const Matrix& part, const Epilogue<T>& epilogue, int splits, const Call& call) {
  MatrixSink<T> sink{{}, epilogue};
  std::ranges::copy(dimensions_of(result, part.steps), sink.dimensions);
  add_splits(sink, result.elements(), splits, call);
}

template void add_parts(const Matrix&, const Matrix&, const Epilogue<__half>&, int, const Call&);
template void add_parts(const Matrix&, const Matrix&, const Epilogue<__nv_bfloat16>&, int, const Call&);
template void add_parts(const Matrix&, const Matrix&, const Epilogue<float>&, int, const Call&);

}  // namespace vk::gather
