// The Hopper kernels, and what the planner (vggkernels/planner) decides for each.
#pragma once

#include "common/problem.h"

namespace vk::sm90 {

// Who fills shared memory with input pixels.
enum class Loader {
  kTma,        // the copy engine, from channels-last memory
  kPlanes,     // warps that read one element at a time, through any strides
  kQuads,      // warps that read a vector of adjacent channels at a time
  kGather,     // warps that lay all nine taps of up to four channels side by side
  kTranspose,  // warps that transpose what the copy engine has fetched from NCHW memory
  kIm2col,     // the copy engine, once for each tap of any filter
};

// How a block's two multiplying warpgroups divide the work.
enum class Schedule {
  kPingPong,             // each takes every other job, and stores while the other multiplies
  kCooperativeChannels,  // the same pixels, 64 output channels each
  kCooperativePixels,    // the same 64 output channels, half of the pixels each
};

// Who takes the results from shared memory to the output.
enum class Store {
  kPlain,      // the warpgroup, which adds up ranks and pools
  kGeneral,    // the warpgroup, through every epilogue
  kPacked,     // the warpgroup, through the commonest of those
  kTmaRows,    // the copy engine, to channels-last memory
  kTmaPlanes,  // the copy engine, to NCHW memory
};

// One pipeline of equal slots in shared memory.
struct PipelinePlan {
  int offset, slot_bytes, slots;
};

// See docs/contributing.md for how these numbers describe every tile shape.
struct TiledPlan {
  Math math;
  Loader loader;
  Schedule schedule;
  Store store;
  int input_warps;
  bool pack_input, pack_weight;  // convert into the workspace first
  bool weights_across;           // their rows run along the output channels, as those of an input gradient do
  bool mixed;                    // the variant whose operands may have another type than its results
  bool float_stage;
  bool stages_residual;  // TMA brings the residual into the stage, and the accumulators take it from there
  Pair input_mask;  // the size of a mask that kPlanes or kQuads apply to the input, un-pooling it if that is smaller;
                    // or 0
  int64_t packed_input_offset;  // in the workspace, after the weights

  int columns;         // wgmma's N
  Pixels tile;         // output pixels of one job, before pooling
  Pixels part;         // those that one warpgroup computes
  Pixels second_part;  // where the second warpgroup's part starts in the tile
  Pixels tiles;        // how many tiles cover the output
  Pixels column_step;  // accumulator columns between neighbouring output pixels

  Pixels box;        // input pixels of one load
  Pixels row_step;   // shared-memory rows between neighbouring input pixels
  int octet_step;    // shared-memory rows between accumulator columns 0 and 8
  int shifts;        // loads per chunk of channels: for kIm2col, one per tap
  bool dense;        // each filter column has a load of its own
  bool transposed;   // the box lies column by column
  int chunks;        // 128-byte rows that hold one pixel's channels
  int last_steps;    // of the last chunk's four wgmmas, those that have more than zeros: 2 or 4, or in 8 bits also 3
  bool interleaves;  // the phases of a transposed layer; otherwise all jobs of one phase come before the next's
  int run_taps;      // after this many taps, FP8's sums leave the tensor cores

  PipelinePlan inputs, weights, stages;
  PipelinePlan raw_boxes;  // Loader::kTranspose fetches into these, a few for each warp
  int raw_box_width;       // pixels in a raw box's rows
  bool resident;           // the weights are loaded once and never leave their pipeline
  int barrier_offset, shared_bytes;
  int blocks, ranks;  // ranks > 1: a cluster of that many blocks divides each job's chunks

  VK_PORTABLE bool has_extras() const { return store == Store::kGeneral || store == Store::kPacked; }
  VK_PORTABLE bool copies() const { return store >= Store::kTmaRows; }
  VK_PORTABLE bool has_tma_stage() const { return copies() || stages_residual; }  // which is swizzled as TMA needs it
};

// A warpgroup sums some output channels by a few units. A unit is 64 input channels of one tap.
struct WeightGradientPlan {
  Math math;
  int groups, units;                    // warpgroups, and units for each
  int outputs;                          // of each warpgroup: 64, or in 32 bits up to 256
  bool share_outputs;                   // the warpgroups have the same output channels; otherwise the same units
  int tile_rows;                        // of 3x3 tiles whose taps share one load; 0 for a load for each unit
  int splits;                           // blocks that divide the pixels
  int gradient_readers, input_readers;  // in 16 bits, the blocks of a cluster that share one im2col load of either
  bool through_workspace;
  bool overhangs;  // some tiles reach past the image
  PipelinePlan pipeline;
  int barrier_offset, shared_bytes;
};

struct SingleTapPlan {
  Math math;
  int groups, columns;  // warpgroups of 64 pixels, and the output channels of a block
  bool planar;          // the activations have their pixels side by side
  bool weights_across;
  int64_t packed_bytes;                // of the weights in the workspace, or 0 where TMA reads them as they are
  int row_bytes;                       // of a pixel in a slot
  bool input_vectors, output_vectors;  // the latter holds for the residual too
  bool output_pairs;                   // in NCHW, a transposed filter's taps along x are stored two at a time
  bool tma_store;
  int pixel_readers, weight_readers;  // the blocks of a cluster that share one load of either
  bool resident;                      // the weights are loaded once, and lie before the pipeline
  int walkers;                        // blocks that have the same outputs
  PipelinePlan pipeline;
  int stage_offset, barrier_offset, shared_bytes;  // the first is 0 if each block has one tile
};

struct StreamPlan {
  Math math;
  int outputs, warps;  // of one block
};

struct MatvecPlan {
  int outputs, warps;  // of one block
};

struct FirstLayerPlan {
  int blocks;  // for each 64 output channels
};

void run_tiled(const TiledPlan& plan, const Problem& problem, const Call& call);
void run_weight_gradient(const WeightGradientPlan& plan, const Problem& problem, const Call& call);
void run_single_tap(const SingleTapPlan& plan, const Problem& problem, const Call& call);
void run_stream(const StreamPlan& plan, const Problem& problem, const Call& call);
void run_matvec(const MatvecPlan& plan, const Problem& problem, const Call& call);
void run_first_layer(const FirstLayerPlan& plan, const Problem& problem, const Call& call);

}  // namespace vk::sm90
