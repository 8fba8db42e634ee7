"""What the parts of each kernel cost on one card. bench/probes has the probes that measure each."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class KernelCosts:
    """The portable kernels' are in cycles, so that they carry over to a card that nobody measured.

    A `share` has no unit, a `row` is 128 bytes, and `busy` costs are added where the whole card works.
    """

    # The study's kernels
    tag_passes: float  # through L1, for each line of a load without bank conflicts
    fill_passes: float  # for each sector that arrives in L1
    straggler_cycles: float  # that each lane adds to a warp's wait for DRAM

    # The matrix products
    product_issue_cycles: float  # of an instruction, where warps queue
    product_lone_cycles: float  # and where they do not
    product_miss_cycles: float  # DRAM's latency beyond L2's

    # The mma.sync kernel
    mma_start_cycles: float
    mma_issue_cycles: float  # of any other instruction than mma.sync
    barrier_cycles: float
    half_gather_cycles: float  # a lone warp's wait in gathering a vector of 16-bit values
    float_gather_cycles: float
    copying_l2_share: float  # of the time that plain loads need for the same bytes

    # The tiled kernel's main loop
    tap_ns: float  # to issue a tap, however narrow it is
    half_tap_ns: float  # on top, for the choice between two kinds of wgmma in 16 bits
    teamed_tap_ns: float  # where both warpgroups issue
    many_warps_tap_ns: float  # beside seven loading warps
    box_ns: float  # to take a slot of input, and to hand it back
    unfolded_tap_ns: float  # to ask for a tap's own input
    column_ns: float  # one tap of one wgmma column
    busy_column_ns: float  # the clock falls
    flush_ns: float  # full fp32's extra sums, for each tap and column
    shared_row_ns: float  # through shared memory

    # Its traffic
    crowded_row_ns: float  # from L2, where all multiprocessors ask for different rows
    cold_weight_share: float  # on top for a row of weights, of DRAM's time for it
    packed_row_share: float  # on top, for a row of input that another kernel has just written
    split_line_ns: float  # a row that starts inside a line
    split_sector_ns: float  # on top, inside a sector
    absent_row_ns: float  # a row of weights that TMA fills with zeros
    port_row_ns: float  # that TMA stores
    queue_ns: float  # that a load waits longer where the whole card works
    run_bytes: float  # that DRAM loses on each run of an NCHW row
    tiled_dram_share: float  # of the time that plain loads need for the same bytes
    lopsided_share: float  # on top, for a launch on half of the card

    # Its converting loaders
    trip_ns: float  # a warp's loads, from issue to use
    element_ns: float  # each of those loads, with its conversion
    splitting_ns: float  # on top of a trip, in full fp32
    fresh_line_ns: float  # each sector of the lines that they touch, from L2, and again if it comes from DRAM
    slab_ns: float  # a warp's barriers and request for a raw box
    half_squares_ns: float  # a warp transposing 32 squares
    float_squares_ns: float
    split_squares_ns: float
    converting_share: float  # of the loading warps' time, that the main loop loses to them

    # Its epilogue
    epilogue_ns: float
    stage_column_ns: float  # from the accumulators to the stage
    batch_ns: float  # four vectors of each thread, from the stage to the output
    half_batch_ns: float  # on top, where they leave as single 16-bit values
    cluster_batch_ns: float  # on top, for each trip to other blocks
    epilogue_share: float  # that the next job's main loop loses to it
    teamed_share: float  # two stores at once, against one
    handoff_ns: float  # between a warpgroup's jobs
    ragged_piece_ns: float  # a piece of a row in all planes, which ends inside a sector
    rank_ns: float  # for each block of a cluster
    remote_row_ns: float  # from another block's stage
    remote_plane_ns: float  # likewise, where neighbouring lanes read different rows

    # Its launch
    tiled_launch_ns: float
    late_block_ns: float  # where the launch before it leaves some blocks no multiprocessor to start on
    crowding_ns: float  # on top, where it leaves none for any
    unfolding_ns: float
    pack_launch_ns: float
    busy_pack_ns: float
    half_pack_ns: float  # a row has twice as many loads in 16 bits
    input_pack_ns: float
    pack_row_ns: float  # read or written

    # The kernels that load into registers
    stream_launch_ns: float
    stream_block_ns: float
    stream_trip_ns: float
    stream_line_ns: float
    stream_dram_share: float
    stream_l2_share: float  # of L2's time for all that the blocks read, against its peak
    lone_block_ns: float  # DRAM's wait for a block that has its multiprocessor to itself
    matvec_launch_ns: float
    matvec_trip_ns: float
    matvec_dram_share: float
    matvec_tail_share: float  # on top, of DRAM's time for the last wave of blocks
    matvec_issue_share: float  # that no other warp's wait hides
    first_layer_launch_ns: float
    patch_ns: float

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not 0 <= value <= 1e9:
                raise ValueError(f"{name} must be between 0 and 1e9")
