"""Probes of the tiled kernel. Each is repeated with other, random settings, so that no one setting biases its cost."""

from __future__ import annotations

import random
from collections.abc import Iterator
from itertools import islice
from typing import Any

from vggkernels.bench.model.probes.pairs import Probe, Probes
from vggkernels.bench.model.probes.tiled_launch import background, trial_with
from vggkernels.planner.machine import Machine
from vggkernels.planner.sm90.tiled.loading import FEW_WARPS, MANY_WARPS, Loader
from vggkernels.planner.sm90.tiled.plan import Schedule

BACKGROUNDS, MOST_DRAWS = 20, 400

# What a probe changes in the random background. A pair holds the two launches' values, and a list those to draw from.
Changes = dict[str, Any]

_DEEPER: Changes = {"chunks": (2, 6)}
_ONCE: Changes = {"jobs": 1, "ranks": 1}
_FULL: Changes = {"busy": 1, "ranks": 1}
_OFTEN: Changes = _FULL | {"jobs": [2, 4, 7]}
_IN_PLACE: Changes = {"layout": "NHWC", "precision": ["fp16", "tf32"]}
_CLUSTERS: Changes = {"jobs": 1, "ranks": [2, 2, 3, 4, 6, 8], "columns": [32, 56, 64, 104, 128, 192]}
_UNFOLDED: Changes = {"loader": Loader.im2col, "style": "run", "ranks": 1}
_PLANES: Changes = {"layout": "NCHW", "loader": Loader.planes, "warps": [FEW_WARPS, MANY_WARPS, MANY_WARPS]}
_TRANSPOSED: Changes = {
    "layout": "NCHW",
    "loader": Loader.transpose,
    "groups": [1, 2, 4],
    "columns": [112, 128, 160, 224],
}
_STORED: Changes = {"layout": "NCHW", "style": ["tall", "flat"]}
_PACKED_OR_READ: Changes = {"layout": "NCHW", "loader": (Loader.planes, Loader.tma), "warps": (MANY_WARPS, FEW_WARPS)}
_STREAMED: Changes = _IN_PLACE | {"linear": True, "jobs": 1, "columns": 32, "ranks": [1, 2, 3, 4], "chunks": [40, 80]}
_COOPERATIVE = (Schedule.ping_pong, Schedule.cooperative_channels)

_CHANGES: dict[str, Changes] = {
    "tap_ns": _DEEPER | {"columns": [32, 64, 104], "schedule": Schedule.ping_pong},
    "half_tap_ns": {"columns": [32, 56, 104], "precision": ("tf32", "fp16"), "chunks": 6},
    "teamed_tap_ns": {"columns": [32, 56, 64], "schedule": (Schedule.ping_pong, Schedule.cooperative_pixels)},
    "many_warps_tap_ns": _PLANES | {"columns": [64, 104], "warps": (FEW_WARPS, MANY_WARPS)},
    "box_ns": _STREAMED | {"busy": 0.2, "chunks": (16, 48)},
    "unfolded_tap_ns": _UNFOLDED | _DEEPER | {"columns": [32, 64, 104]},
    "column_ns": _ONCE | _DEEPER | {"columns": [192, 224, 256], "busy": 0.25},
    "busy_column_ns": _OFTEN | _DEEPER | {"columns": [192, 224, 256]},
    "flush_ns": {"layout": "NCHW", "precision": ("tf32", "fp32")},
    "shared_row_ns": _DEEPER
    | {"columns": [104, 112, 128], "schedule": [Schedule.cooperative_channels, Schedule.cooperative_pixels]},
    "crowded_row_ns": _FULL | _IN_PLACE | {"style": ("wide", "dense")},
    "cold_weight_share": {"groups": (2, 11), "jobs": 1, "columns": [32, 56, 104], "schedule": list(_COOPERATIVE)},
    "packed_row_share": _UNFOLDED | {"precision": ["fp16", "tf32"], "layout": ("NHWC", "NCHW")},
    "split_line_ns": _IN_PLACE | {"lacking_bytes": (0, 32)},
    "split_sector_ns": _IN_PLACE | {"lacking_bytes": (32, 48)},
    "absent_row_ns": {"groups": [2, 3, 4], "lacking_outputs": (0, 48)},
    "port_row_ns": _OFTEN | _IN_PLACE | {"chunks": [1, 2], "lacking_outputs": (0, 8)},
    "queue_ns": _FULL | {"stages": (6, 4)},
    "run_bytes": _PLANES | _FULL | {"jobs": 16, "chunks": 2, "precision": "tf32", "columns": (64, 128), "groups": 1},
    "tiled_dram_share": _STREAMED | {"chunks": (24, 96), "schedule": list(_COOPERATIVE)},
    "lopsided_share": _STREAMED | {"busy": (0.52, 0.9), "schedule": list(_COOPERATIVE)},
    "trip_ns": _PLANES | _DEEPER,
    "element_ns": _PLANES | {"precision": ("tf32", "fp16")},
    "splitting_ns": {"layout": "NHWC", "precision": "fp32", "loader": Loader.quads, "warps": (FEW_WARPS, MANY_WARPS)},
    "fresh_line_ns": _PLANES | _OFTEN | {"groups": (4, 1), "style": "wide"},
    "slab_ns": _TRANSPOSED | _OFTEN | {"columns": (128, 224), "style": "wide"},
    "half_squares_ns": _TRANSPOSED | _DEEPER | {"precision": "fp16"},
    "float_squares_ns": _TRANSPOSED | _DEEPER | {"precision": "tf32"},
    "split_squares_ns": _TRANSPOSED | _DEEPER | {"precision": "fp32"},
    "converting_share": _PACKED_OR_READ | _OFTEN,
    "epilogue_ns": _ONCE | _IN_PLACE | {"chunks": [1, 2], "schedule": Schedule.cooperative_channels, "variant": (0, 1)},
    "stage_column_ns": _ONCE | _IN_PLACE | {"chunks": [1, 2], "columns": (32, 128)},
    "batch_ns": _STORED | _ONCE | {"precision": ["tf32", "fp32"], "columns": (56, 128)},
    "half_batch_ns": _STORED | _ONCE | {"precision": "fp16", "columns": (64, 192)},
    "cluster_batch_ns": _CLUSTERS | _IN_PLACE | {"ranks": (1, 2)},
    "epilogue_share": _FULL | {"schedule": Schedule.ping_pong, "jobs": (2, 6), "columns": [128, 192, 240]},
    "teamed_share": _STORED | {"schedule": (Schedule.ping_pong, Schedule.cooperative_pixels)},
    "handoff_ns": _FULL | {"schedule": [Schedule.cooperative_channels, Schedule.cooperative_pixels], "jobs": (2, 6)},
    "ragged_piece_ns": _STORED | _OFTEN | {"style": "tall", "margin": (0, 1)},
    "rank_ns": _CLUSTERS | _IN_PLACE | {"ranks": (3, 8)},
    "remote_row_ns": _CLUSTERS | _IN_PLACE | {"columns": (32, 128)},
    "remote_plane_ns": _CLUSTERS | {"layout": "NCHW", "columns": (56, 128)},
    "tiled_launch_ns": _ONCE | _IN_PLACE | {"busy": 0.4, "chunks": (1, 3)},
    "late_block_ns": _IN_PLACE | {"jobs": 1, "busy": (0.45, 0.62)},
    "crowding_ns": _IN_PLACE | {"jobs": 1, "busy": (0.62, 1)},
    "unfolding_ns": _ONCE | {"loader": (Loader.tma, Loader.im2col), "style": ("wide", "run"), "columns": [128, 192]},
    "pack_launch_ns": _PACKED_OR_READ | {"jobs": 1},
    "busy_pack_ns": _PLANES | {"jobs": 1, "busy": (0.35, 0.9)},
    "half_pack_ns": _CLUSTERS | {"layout": "NCHW", "precision": ("tf32", "fp16")},
    "input_pack_ns": _PACKED_OR_READ | _CLUSTERS | {"style": "flat"},
    "pack_row_ns": _CLUSTERS | {"layout": "NCHW", "groups": (2, 6), "chunks": [2, 3]},
}


def tiled_probes(card: Machine) -> Probes:
    for cost, changes in _CHANGES.items():
        for probe in islice(_draws(random.Random(cost), changes, card), BACKGROUNDS):
            yield cost, probe


def _draws(chance: random.Random, changes: Changes, card: Machine) -> Iterator[Probe]:
    for _ in range(MOST_DRAWS):
        drawn = {name: chance.choice(value) if isinstance(value, list) else value for name, value in changes.items()}
        base = background(chance)
        sides = (
            {name: value[i] if isinstance(value, tuple) else value for name, value in drawn.items()} for i in (0, 1)
        )
        trials = (trial_with(base._replace(**side), card) for side in sides)
        if (short := next(trials)) and (long := next(trials)):
            yield Probe(short, long)
