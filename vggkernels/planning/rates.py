"""The cost model's constants, in nanoseconds unless a comment says otherwise. docs/kernels.md has the method."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Rates:
    # Memory
    dram_bytes: float = 3000  # per ns
    dram_port_bytes: float = 38  # per ns: what one block keeps in flight can draw no more
    l2_bytes: float = 9640  # per ns, all multiprocessors together
    port_bytes: float = 180  # per ns, from L2 into one multiprocessor
    shared_bytes: float = 239  # per ns, in one multiprocessor
    latency: float = 516  # of a TMA load

    # The tiled kernel's main loop
    column: float = 0.875  # one tap of one wgmma column
    throttle: float = 0.525  # the share that is added when the whole card multiplies, and its clock falls
    hot_byte: float = 0.00057  # what a byte from L2 then costs, through the power that it draws
    tap: float = 22.2  # on top of its columns
    least_tap: float = 145  # issuing a tap takes this long, however narrow it is
    flush: float = 0.123  # full fp32's extra adds, per tap and column
    handoff: float = 554  # between jobs

    # Its loaders
    trip: float = 867  # a warp's loads, from issue to use
    element: float = 4.46  # each of those loads, with its conversion
    line: float = 2.17  # each 128-byte line that they touch
    square: float = 100  # a warp transposing 32 squares
    slab: float = 150

    # Its epilogue
    epilogue: float = 321
    vector_byte: float = 3.94  # per pixel and byte of an element
    plane_pixel: float = 8.49
    ragged_row: float = 25.1  # a row of a plane that ends inside a sector
    exposed: float = 0.406  # the share of an epilogue that teamed warpgroups fail to hide
    cluster: float = 1930
    rank: float = 187
    lopsided: float = 0.125  # the share that large clusters add to DRAM time, by loading the GPCs unevenly
    rank_pixel: float = 8.78
    crowding: float = 1080  # when a launch leaves the next one no multiprocessor to start on

    # Launches
    tiled_launch: float = 1130
    pack_launch: float = 6000
    pack_bytes: float = 6000  # per ns, read plus written

    # The linear kernels that read weights into registers
    register_launch: float = 2820
    round_trip: float = 708
    stream_bytes: float = 102  # per ns, into one multiprocessor's registers
    split_byte: float = 0.0149  # splitting fp32 for the tensor cores
    matvec_block: float = 60


RATES = Rates()
