// The distances that perceptual losses take between two feature maps, and their gradients.
#pragma once

#include "common/problem.h"

namespace vk::simt {

enum class Metric {
  kAbsolute,  // scale * sum |a - b|
  kSquared,   // scale * sum (a - b)^2
  kUnit,      // for each pixel, the sum over channels of weight * (a / |a| - b / |b|)^2
};

// Both maps are dense, aligned and in one layout. A real is a float, or a double beside float64 maps.
struct DistanceProblem {
  Metric metric;
  Dtype dtype;
  int64_t images, channels, pixels;  // `pixels` of one image
  bool vectors;                      // channels are innermost and fill whole vectors; otherwise pixels are innermost
  bool narrow;                       // the distance and its gradient have the maps' dtype; otherwise they are reals
  int64_t rows;                      // of partial sums
  double scale;
  double inner_epsilon, outer_epsilon;  // |a| = sqrt(inner + sum a^2) + outer
};

// kAbsolute and kSquared take the maps as flat arrays of whole vectors. They add up in rows + kSubtotals reals of
// `sums`, and write to `saved`, unless it is null, the differences: only their signs, as bytes, for kAbsolute.
// kUnit writes a result for each pixel, and kSavedReals for each pixel to `saved`.
// Its gradient adds up that of the weights in `rows` rows of `sums`.
struct DistanceOperands {
  void *first, *second, *weights, *sums, *saved, *result;
  void *upstream, *first_gradient, *second_gradient;  // only for a gradient; those that are not wanted are null
};

constexpr int kSavedReals = 4, kSubtotals = 128;

void run_distance(const DistanceProblem& problem, const DistanceOperands& operands, const Call& call);

}  // namespace vk::simt
