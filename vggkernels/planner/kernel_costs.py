"""What the parts of each kernel cost on one card. The probes in bench/model/probes/ measure them."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class KernelCosts:
    """The portable kernels' costs are in cycles, so that they carry over to a card that nobody has measured.

    A `share` has no unit, a `row` is 128 bytes, and `busy` costs are added when the whole card is busy.
    Users' machine files hold these names, so they must not change.
    """

    # The study's kernels
    tag_passes: float  # passes through L1 for each cache line of a load without bank conflicts
    fill_passes: float  # passes through L1 for each sector that arrives in it
    straggler_cycles: float  # what each lane adds to a warp's wait for DRAM

    # The matrix products
    product_issue_cycles: float  # to issue an instruction while warps queue
    product_lone_cycles: float  # the same for a warp that has its scheduler to itself
    product_miss_cycles: float  # DRAM's latency beyond L2's

    # The mma.sync kernel
    mma_start_cycles: float
    mma_issue_cycles: float  # to issue any instruction but mma.sync
    barrier_cycles: float
    half_gather_cycles: float  # a lone warp's wait in gathering a vector of 16-bit values
    float_gather_cycles: float
    copying_l2_share: float  # L2's time for cp.async, relative to plain loads of the same bytes

    # The tiled kernel's main loop
    tap_ns: float  # to issue a tap, however narrow it is
    half_tap_ns: float  # extra, for the choice between two kinds of wgmma in 16 bits
    teamed_tap_ns: float  # extra, in a cooperative schedule, where both warpgroups issue
    many_warps_tap_ns: float  # extra, when seven loading warps run too
    box_ns: float  # to acquire and release a slot of input
    unfolded_tap_ns: float  # to request one tap's input in TMA's im2col mode
    column_ns: float  # one tap of one wgmma column
    busy_column_ns: float  # extra, because a busy card lowers its clock
    flush_ns: float  # full fp32's extra sums, for each tap and column
    shared_row_ns: float  # to move a row through shared memory

    # Its traffic
    crowded_row_ns: float  # to fetch a row from L2 while all multiprocessors ask for different rows
    cold_weight_share: float  # extra for a row of weights, as a share of DRAM's time for it
    packed_row_share: float  # extra, for a row of input that another kernel has just written
    split_line_ns: float  # extra, for a row that starts inside a cache line
    split_sector_ns: float  # more again, if it starts inside a sector
    absent_row_ns: float  # a row of weights that TMA fills with zeros
    port_row_ns: float  # a row that TMA stores
    queue_ns: float  # how much longer a load waits when the whole card is busy
    run_bytes: float  # what DRAM loses on each contiguous run of an NCHW row
    tiled_dram_share: float  # DRAM's time for this kernel's loads, relative to plain loads of the same bytes
    lopsided_share: float  # extra DRAM time, for a launch on half of the card

    # Its converting loaders
    trip_ns: float  # a warp's loads, from issue to use
    element_ns: float  # each of those loads, with its conversion
    splitting_ns: float  # extra for each trip, to split the operands in full fp32
    fresh_line_ns: float  # for each sector that those loads take from L2, and again if it comes from DRAM
    slab_ns: float  # a transposing warp's barriers and TMA request for one raw box
    half_squares_ns: float  # for a warp to transpose 32 squares of 16-bit values
    float_squares_ns: float
    split_squares_ns: float
    converting_share: float  # the share of the loading warps' time that the main loop loses to them

    # Its epilogue
    epilogue_ns: float
    stage_column_ns: float  # to move one column from the accumulators to the output stage
    batch_ns: float  # to move four vectors for each thread from the stage to the output
    half_batch_ns: float  # extra, if they are stored as single 16-bit values
    cluster_batch_ns: float  # extra, for each round of reads from the cluster's other blocks
    epilogue_share: float  # the share of the epilogue's time that the next job's main loop loses to it
    teamed_share: float  # the time of two warpgroups that store at once, relative to one
    handoff_ns: float  # between a warpgroup's jobs
    ragged_piece_ns: float  # to store a piece of a row in all planes, if it ends inside a sector
    rank_ns: float  # for each block of a cluster
    remote_row_ns: float  # to read a row from another block's stage
    remote_plane_ns: float  # the same, where neighbouring lanes read different rows

    # Its launch
    tiled_launch_ns: float
    late_block_ns: float  # if the previous launch leaves some blocks no multiprocessor to start on
    crowding_ns: float  # extra, if it leaves none for any block
    unfolding_ns: float
    pack_launch_ns: float
    busy_pack_ns: float
    half_pack_ns: float  # a row has twice as many loads in 16 bits
    input_pack_ns: float
    pack_row_ns: float  # read or written

    # The stream, matvec and first-layer kernels
    stream_launch_ns: float
    stream_block_ns: float
    stream_trip_ns: float
    stream_line_ns: float
    stream_dram_share: float
    stream_l2_share: float  # L2's time for all that the blocks read, relative to its peak rate
    lone_block_ns: float  # how long DRAM waits for a block that has its multiprocessor to itself
    matvec_launch_ns: float
    matvec_trip_ns: float
    matvec_dram_share: float
    matvec_tail_share: float  # extra, as a share of DRAM's time for the last wave of blocks
    matvec_issue_share: float  # the share of the issue time that no other warp's wait hides
    first_layer_launch_ns: float
    patch_ns: float

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not 0 <= value <= 1e9:
                raise ValueError(f"{name} must be between 0 and 1e9")
