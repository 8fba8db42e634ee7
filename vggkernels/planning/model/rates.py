"""The Hopper kernels' constants, in nanoseconds unless a comment says otherwise. docs/model.md has the method."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Rates:
    # Memory
    dram_share: float = 1.052  # of the machine's read bandwidth
    dram_port_bytes: float = 89.8  # per ns: what one block keeps in flight can draw no more
    l2_bytes: float = 14100  # per ns, all multiprocessors together
    port_bytes: float = 101  # per ns, from L2 into one multiprocessor
    shared_bytes: float = 203  # per ns, in one multiprocessor
    latency: float = 599  # of a TMA load

    # The tiled kernel's main loop
    column: float = 1.06  # one tap of one wgmma column
    throttle: float = 0.245  # the share that is added when the whole card multiplies, and its clock falls
    hot_byte: float = 0.000449  # what a byte from L2 then costs, through the power that it draws
    tap: float = 4.54  # on top of its columns
    least_tap: float = 159  # issuing a tap takes this long, however narrow it is
    flush: float = 0.127  # full fp32's extra adds, per tap and column
    handoff: float = 284  # between jobs

    # Its loaders
    trip: float = 378  # a warp's loads, from issue to use
    element: float = 1.8  # each of those loads, with its conversion
    line: float = 0.461  # each 128-byte line that they touch
    fresh_line: float = 1.8  # on top of that, if it comes from DRAM
    converting: float = 0.597  # the share of the loading warps' time that the main loop loses to them
    transposing: float = 0.227  # likewise
    square: float = 159  # a warp transposing 32 squares
    slab: float = 386

    # Its epilogue
    epilogue: float = 1270
    vector_byte: float = 1.71  # per pixel and byte of an element
    plane_pixel: float = 4.29
    ragged_row: float = 49.4  # a row of a plane that ends inside a sector
    exposed: float = 0.374  # the share of an epilogue that teamed warpgroups fail to hide
    cluster: float = 254
    rank: float = 299
    lopsided: float = 0.0537  # the share that large clusters add to DRAM time, by loading the GPCs unevenly
    rank_pixel: float = 8.84
    crowding: float = 1750  # when a launch leaves the next one no multiprocessor to start on

    # Launches
    tiled_launch: float = 1640
    pack_launch: float = 3250
    pack_bytes: float = 5740  # per ns, read plus written

    # The linear kernels that read weights into registers
    register_launch: float = 3030
    round_trip: float = 975
    stream_bytes: float = 214  # per ns, into one multiprocessor's registers
    stream_dram_bytes: float = 3404  # per ns: the most that the stream kernel draws, however fast DRAM is
    split_byte: float = 0.0102  # splitting fp32 for the tensor cores
    matvec_block: float = 187


RATES = Rates()
