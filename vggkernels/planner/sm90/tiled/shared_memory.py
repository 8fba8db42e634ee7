"""Divide a block's shared memory among the tiled kernel's input pipeline, weight pipeline and output stages."""

from __future__ import annotations

from typing import NamedTuple

from vggkernels.planner.plans import ROW_BYTES, round_up
from vggkernels.planner.problem import VECTOR_BYTES
from vggkernels.planner.sm90.tiled.tiles import Tiling

CAPACITY = 227 * 1024
BARRIER_BYTES = 1280  # for the barriers of both pipelines, the output stages and the raw boxes
SWIZZLE_BYTES = 1024  # slots start on the swizzle's period
MAX_SLOTS = 24  # with up to seven skipping warps, this keeps a pipeline within its 32 barriers
MAX_WRITTEN_SLOTS = 16  # of a pipeline that warps fill: see Pipeline::await_writable in csrc/sm90/pipeline.cuh
# More slots of weights than their latency needs would only hold up the block's other loads.
PACKED_WEIGHT_SLOTS, COLD_WEIGHT_SLOTS = 6, 9  # packed weights come from L2, and others from DRAM


class Pipeline(NamedTuple):
    offset: int
    slot_bytes: int
    slots: int

    @property
    def end(self) -> int:
        return self.offset + self.slot_bytes * self.slots


class SharedMemory(NamedTuple):
    inputs: Pipeline
    weights: Pipeline
    stages: Pipeline
    raw_boxes: Pipeline
    raw_box_width: int
    resident: bool
    barrier_offset: int
    bytes: int


class Demand(NamedTuple):
    """What one block asks of shared memory."""

    tiling: Tiling
    weight_slot_bytes: int
    stage_bytes: int
    stages: int
    taps_per_job: int
    loads_per_job: int
    jobs: int
    same_weights: bool  # all the block's jobs have the same output channels
    clustered: bool  # the output stages may then reuse the pipelines' memory
    most_inputs: int
    packed_weights: bool
    raw_boxes: int  # for the transposing loader
    raw_box_width: int


def check_stages(stages: int) -> None:
    if not 2 <= stages <= MAX_SLOTS:
        raise ValueError(f"stages must be between 2 and {MAX_SLOTS}, but is {stages}")


def _slots(demand: Demand, input_bytes: int, room: int) -> tuple[int, int, bool] | None:
    """The numbers of input slots and weight slots, and whether the weights stay resident."""
    weight_bytes, job_taps = demand.weight_slot_bytes, demand.taps_per_job
    taps = job_taps // demand.loads_per_job
    most_inputs = min(demand.loads_per_job * demand.jobs, demand.most_inputs)
    if demand.same_weights and demand.jobs > 1 and job_taps <= MAX_SLOTS:
        inputs = min((room - job_taps * weight_bytes) // input_bytes, most_inputs)
        if inputs >= 2:
            return inputs, job_taps, True

    # Loading runs only as far ahead as the shallower of the two pipelines allows, counted in taps.
    most_weights = min(job_taps * demand.jobs, MAX_SLOTS)
    useful = PACKED_WEIGHT_SLOTS if demand.packed_weights else COLD_WEIGHT_SLOTS
    best, best_depth = None, (0, 0)
    for inputs in range(min(2, most_inputs), most_inputs + 1):
        weights = min((room - inputs * input_bytes) // weight_bytes, most_weights)
        if weights < min(3, most_weights):
            break
        input_depth = MAX_SLOTS if inputs == most_inputs else (inputs - 1) * taps
        depth = (min(input_depth, MAX_SLOTS if weights == most_weights else weights - 1), weights)
        if depth > best_depth:
            best, best_depth = (inputs, min(weights, useful), False), depth
    return best


def allot(demand: Demand) -> SharedMemory | None:
    tiling = demand.tiling
    input_bytes = round_up(tiling.box.volume * ROW_BYTES, SWIZZLE_BYTES)
    raw_box_bytes = round_up(tiling.box.y * demand.raw_box_width * VECTOR_BYTES, ROW_BYTES)
    room = CAPACITY - BARRIER_BYTES - demand.raw_boxes * raw_box_bytes
    room -= 0 if demand.clustered else demand.stages * demand.stage_bytes
    slots = _slots(demand, input_bytes, room)
    if slots is None:
        return None
    sizes = zip(
        (input_bytes, demand.weight_slot_bytes, demand.stage_bytes, raw_box_bytes),
        (slots[0], slots[1], demand.stages, demand.raw_boxes),
        strict=True,
    )
    inputs, weights, stages, raw_boxes = (Pipeline(0, *size) for size in sizes)
    return lay_out(tiling, inputs, weights, stages, raw_boxes, demand.raw_box_width, slots[2], demand.clustered)


def lay_out(
    tiling: Tiling,
    inputs: Pipeline,
    weights: Pipeline,
    stages: Pipeline,
    raw_boxes: Pipeline,
    raw_box_width: int,
    resident: bool,
    clustered: bool,
) -> SharedMemory | None:
    """Place pipelines of these sizes, if they fit."""
    weights = Pipeline(inputs.end, *weights[1:])
    stages = Pipeline(0 if clustered else weights.end, *stages[1:])
    raw_boxes = Pipeline(max(weights.end, stages.end), *raw_boxes[1:])
    # Dropped columns read past their slot. What they find does not matter, but it has to be the block's own.
    overrun = tiling.columns // 8 * tiling.octet_step * ROW_BYTES
    total = max(raw_boxes.end + BARRIER_BYTES, inputs.end + overrun)
    return (
        SharedMemory(inputs, weights, stages, raw_boxes, raw_box_width, resident, raw_boxes.end, total)
        if total <= CAPACITY
        else None
    )
