"""The modelled time of a match on our kernels and on PyTorch's, on the GPU and on the host, in nanoseconds.

While tuning, a layer's own time on either side is measured.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from torch.fx import Node

from vggkernels import runtime
from vggkernels.compiler import timed, upsampling
from vggkernels.compiler.calls import operation
from vggkernels.compiler.facts import facts, known
from vggkernels.compiler.folding import has_bias, has_scale
from vggkernels.compiler.layer_patterns import LAYERS
from vggkernels.compiler.layer_step import EARLIER_FRAMES, LayerStep, by_cudnn
from vggkernels.compiler.matches import Match
from vggkernels.ops.activations import MASKED
from vggkernels.ops.norm_pass import NormPass
from vggkernels.ops.passes import JoinPass, Pass, ResamplePass
from vggkernels.planner.arguments import ExtraOperands, Operand, Operands, Shape, dense
from vggkernels.planner.describe import describe_forward, describe_input_gradient, describe_weight_gradient
from vggkernels.planner.estimate import operand_bytes
from vggkernels.planner.machine import Machine
from vggkernels.planner.plans import round_up
from vggkernels.planner.problem import VECTOR_BYTES, Dtype, Form, Layout, Problem
from vggkernels.planner.selection import solution
from vggkernels.planner.simt.norm import OverGroups
from vggkernels.planner.simt.resample import Method
from vggkernels.runtime.operands import DTYPES

# PyTorch's kernels on an H100: their share of DRAM's bandwidth, and the least that one takes.
BANDWIDTH, LAUNCH_NS = 0.85, 4000
# How often PyTorch's separate kernels read or write a tensor of the output's size. Any other part takes two passes.
PASSES = {"residual": 3.0, "2×2 max-pool": 1.25, upsampling.PART: 5.0}
FEW_CHANNELS = 8  # cuDNN transposes no image
THIN_CHANNELS, TILE_CHANNELS = 16, 64
# cuDNN takes at least this much longer than its roofline, on the layers of reports/layers.md: in 16 bits, and in 32.
THIN, TRANSPOSED, GROUPED = (2.5, 1.6), (1.5, 1.25), (1.3, 1.0)
DEPTHWISE_SHARE = 0.25  # of the fp32 rate: it has no use for the tensor cores
TAP_NS, IMAGE_MEAN_LANES = 100, 128
THEIR_BATCH_NORM = 1.3  # times as long as its bytes would take
SHORT_SUM = 1.4  # times its modelled time, for a 1×1 layer with a residual: so few products do not hide its store
SINGLE_CHANNELS = 4  # times as long as a pass over whole vectors
NARROWING_NS, GUARDED_NS = 8000, 8000  # the launches that narrow a layer's weights, and those that its guard stops
THEIR_BLOCK_VALUES_PER_NS = 1.6  # that one block of PyTorch's GroupNorm sums
# The host's time for a forward pass. A backward pass takes twice as much again.
THEIR_LAYER_NS, THEIR_PART_NS, OUR_LAYER_NS, OUR_REGION_NS = 20_000, 6_000, 6_000, 14_000
OUR_PASS_NS = 3_000
SEGMENT_NS = 12_000  # to resume a replay after one of cuDNN's calls
SPREAD_NS = 20_000  # to sum a filter's taps, where it absorbs an upsampling
OUR_NODE_NS, FOLD_NS = 100_000, 90_000  # for a region's node of autograd, and to fold all of a graph's terms


class Race(NamedTuple):
    """A layer's time on the GPU, with its gradients."""

    ours: float
    theirs: float
    transposes: float  # of its input and its output, in each direction
    with_cudnn: float = math.inf  # its convolution in our layouts, and a pass of ours for the epilogue


def race(match: Match, changed: Collection[Node], channels_last: bool, machine: Machine) -> Race:
    """`changed` are the tensors that become channels_last, and `channels_last` is the layout of the output."""
    step, x, result = match.step, facts(match.reads[0]), facts(match.nodes[0])
    assert isinstance(step, LayerStep)
    calls = list(_calls(match, step, changed, channels_last))
    problems = [call.description.problem for call in calls]
    transposes = (_streaming(2 * x.bytes, machine) + _streaming(2 * result.bytes, machine)) * len(problems)
    ours = sum(_ours(problem, machine) for problem in problems)
    if runtime.is_tuning() and ours < math.inf and timed.can_time(match.nodes[0]):
        ours, theirs = sum(timed.ours(call, result.device) for call in calls), timed.pytorchs(match.nodes[0])
        own_bias, bare = len(match.nodes[0].all_input_nodes) > 2, theirs
    else:
        theirs = bare = sum(_vendors(problem, machine) for problem in problems)
        if _vendor_transposes(problems[0]) and result.is_dense(False) and not facts(match.reads[1]).is_dense(True):
            theirs += transposes
            bare += 0 if match.reads[0] in changed else transposes
        own_bias = "linear" in operation(match.nodes[0])  # cuBLAS adds it
    passes = [PASSES.get(part, 2) for part in step.parts if part != "bias" or not own_bias]
    theirs += sum(_streaming(each * result.bytes, machine) for each in passes)
    if (weight := facts(match.reads[1])).dtype != result.dtype:  # autocast's kernels, for it and for its gradient
        theirs += _streaming(weight.bytes * 3 / 2, machine) * (1 + (result.requires_grad and weight.requires_grad))
    if result.requires_grad and x.requires_grad and len(match.reads[0].users) > 1:
        theirs += _streaming(2 * x.bytes, machine)  # autograd adds the input's other gradient in a pass of its own
    if len(problems) > 1 and problems[0].output.stride.c != 1 and step.epilogue.activation in MASKED:
        ours += _streaming(2 * result.bytes, machine)  # to bring the gradient into channels_last
    epilogue = _streaming((2 + bool(match.reads[4])) * result.bytes, machine) * (1 + result.requires_grad)
    return Race(ours, theirs, transposes, bare + epilogue * bool(step.parts))


def adds_faster_apart(match: Match, changed: Collection[Node], machine: Machine) -> bool:
    """Whether a 1×1 layer and a pass of ours beat that layer with its residual, in channels_last and for inference."""
    step, result = match.step, facts(match.writes[0])
    assert isinstance(step, LayerStep)
    fused = next(_calls(match, step, changed, True)).description.problem
    if match.trains or fused.filter.volume > 1 or not fused.output.has_vectors(fused.dtype):
        return False
    alone = replace(fused, extras=fused.extras._replace(residual=None))
    if getattr(solution(fused, machine)[0], "stages_residual", False):
        return False
    return _ours(alone, machine) + _streaming(3 * result.bytes, machine) < SHORT_SUM * _ours(fused, machine)


def joins_faster_apart(match: Match, changed: Collection[Node], channels_last: bool, machine: Machine) -> bool:
    """Whether a layer is faster behind a copy of its cached frames, where every kernel can take it."""
    assert isinstance(match.step, LayerStep)
    fused = next(_calls(match, match.step, changed, channels_last)).description.problem
    earlier, size = facts(match.reads[EARLIER_FRAMES]), fused.input.size
    whole, frames = dense(size._replace(z=size.z + earlier.shape[2]), 3, True), earlier.shape[2]
    apart = replace(
        fused,
        input=Layout.of(whole.shape, whole.strides),
        padding=fused.padding._replace(z=fused.padding.z - frames),
        extras=fused.extras._replace(second=None),
    )
    return _ours(apart, machine) + _streaming(2 * earlier.bytes, machine) < _ours(fused, machine)


def narrows_faster(
    match: Match, changed: Collection[Node], dtype: Dtype, normalises: bool, guarded: bool, machine: Machine
) -> bool:
    """Whether narrow operands repay the launches that make them. The arguments are as in `NarrowStep`."""
    step = match.step
    assert isinstance(step, LayerStep)
    full = next(_calls(match, step, changed, bool(step.epilogue.channels_last))).description.problem
    frames = full.extras.second.size.z if full.extras.second else 0
    sizes = full.input.size._replace(z=full.input.size.z + frames), full.weight.size
    input, weight = (Layout.of(*dense(size, 3, True)[:2]) for size in sizes)
    extras = full.extras._replace(
        result=full.dtype, scaled=True, float_channels=full.dtype.bytes == 2, second=None, rounded=True
    )
    padding = full.padding._replace(z=full.padding.z - frames)
    narrow = replace(full, dtype=dtype, input=input, weight=weight, padding=padding, extras=extras, tf32=False)
    copied, saved = (full.dtype.bytes + sign * dtype.bytes for sign in (1, -1))
    traffic = weight.elements * copied + input.elements * (-saved if normalises else copied)
    ours = _ours(narrow, machine) + _streaming(traffic, machine) + NARROWING_NS + guarded * GUARDED_NS
    fallback = replace(full, extras=full.extras._replace(guarded=True))
    return ours < _ours(full, machine) and (not guarded or _ours(fallback, machine) < math.inf)


def race_of_pass(match: Match, changed: Collection[Node], channels_last: bool, machine: Machine) -> Race:
    """Our kernels work in channels_last, and any other layout takes a copy. PyTorch takes a pass for each node."""
    step, x, result = match.step, facts(match.reads[0]), facts(match.writes[0])
    images = [each for each in match.reads if each and facts(each).has_layout]
    ours = _streaming(result.bytes + sum(facts(each).bytes for each in images), machine)
    theirs = max(ours, sum(pytorchs(node, machine) for node in match.nodes))
    copies = [_streaming(2 * each.bytes, machine) for each in (*map(facts, images), result)]
    if isinstance(step, JoinPass):
        return Race(math.inf if x.dtype.itemsize > 4 else ours, theirs, 0)
    if isinstance(step, NormPass) and isinstance(step.norm, OverGroups):
        # PyTorch's GroupNorm works in NCHW, and a single block sums each group.
        read = _streaming(x.bytes, machine)
        serial = 0 if step.norm.batch else math.prod(x.shape[1:]) / step.norm.groups / THEIR_BLOCK_VALUES_PER_NS
        theirs += max(read, serial) + LAUNCH_NS
        theirs *= THEIR_BATCH_NORM if step.norm.batch else 1
        ours, theirs = ours + read + LAUNCH_NS, theirs + copies[0] * (not x.is_dense(False) and not step.norm.batch)
    if isinstance(step, ResamplePass):
        ours = max(ours, _longest_thread(step, x.shape, result.shape))
    if any(each.shape[1] * each.dtype.itemsize % VECTOR_BYTES for each in (x, result)):
        ours *= SINGLE_CHANNELS
    planar = [each not in changed and facts(each).strides[1] != 1 for each in images] + [not channels_last]
    ours += sum(itertools.compress(copies, planar))
    passes = 3 if match.trains else 1
    return Race(math.inf if x.dtype.itemsize > 4 else ours * passes, theirs * passes, (copies[0] + copies[-1]) * passes)


def _longest_thread(step: ResamplePass, before: Shape, after: Shape) -> float:
    """A thread walks a whole window, or its share of an image whose mean is taken."""
    taps = math.prod(step.how.taps) if step.how.taps else math.prod(before[2:]) / math.prod(after[2:])
    shared = step.how.method is Method.adaptive_mean and math.prod(after[2:]) == 1
    return taps * TAP_NS / (IMAGE_MEAN_LANES if shared else 1)


def our_host_ns(match: Match, opens_region: bool, folds: int) -> float:
    """`folds` matches share the cost of one fold."""
    trains = facts(match.nodes[0]).requires_grad
    own = (
        (OUR_PASS_NS if isinstance(match.step, Pass) else OUR_LAYER_NS)
        + SPREAD_NS * (isinstance(match.step, LayerStep) and match.step.upsamples)
        + opens_region * (OUR_REGION_NS + trains * OUR_NODE_NS / 3)
        + (FOLD_NS / folds if match.terms else 0)
    )
    return own * (3 if trains else 1) + cudnn_host_ns(match) * by_cudnn(match.step)


def cudnn_host_ns(match: Match) -> float:
    """What it adds to call cuDNN from inside a region."""
    return (THEIR_LAYER_NS + SEGMENT_NS) * (3 if facts(match.nodes[0]).requires_grad else 1)


def their_host_ns(match: Match) -> float:
    if isinstance(match.step, Pass):
        calls = len(match.nodes) + sum(part.endswith("Norm") for part in match.step.parts)
        return THEIR_PART_NS * calls * (3 if match.trains else 1)
    parts = len(match.step.parts) + ("BatchNorm" in match.step.parts)
    return (THEIR_LAYER_NS + parts * THEIR_PART_NS) * (3 if facts(match.nodes[0]).requires_grad else 1)


def flop(node: Node) -> int:
    """Of a layer and the gradients that it may be asked for; 0 for any other node."""
    tensors: Any = [each for each in (*node.all_input_nodes[:2], node) if known(each)]
    if operation(node) not in LAYERS or len(tensors) < 3:
        return 0
    x, weight, result = map(facts, tensors)
    coarse = x if "transpose" in operation(node) else result
    passes = 1 + result.requires_grad * (x.requires_grad + weight.requires_grad)
    return 2 * math.prod(coarse.shape) * math.prod(weight.shape[1:]) * passes


def pytorchs(node: Node, machine: Machine) -> float:
    """A rough time for any node's forward pass, by its bytes and its arithmetic."""
    inputs = [facts(each) for each in node.all_input_nodes if known(each)]
    if not known(node) or not inputs or any(each.storage == facts(node).storage for each in inputs):
        return 0  # a view
    traffic = facts(node).bytes + sum(each.bytes for each in inputs)
    return max(_streaming(traffic, machine), flop(node) / machine.mma_tflops / 1e3)


def _calls(match: Match, step: LayerStep, changed: Collection[Node], channels_last: bool) -> Iterator[timed.Call]:
    """The layer with its epilogue, and the gradients that it will be asked for, in the layouts that they will have."""
    x, weight, result, layer = facts(match.reads[0]), facts(match.reads[1]), facts(match.nodes[0]), step.layer

    def operand(node: Node) -> Operand:
        own = facts(node)
        return dense(own.shape, layer.rank, True) if node in changed else Operand(own.shape, own.strides)

    dtype, input, filters = DTYPES[result.dtype], operand(match.reads[0]), operand(match.reads[1])
    filters = upsampling.spread_operand(match.reads[1]) if step.upsamples else filters
    epilogue = (step.recipe if result.requires_grad else step).epilogue
    epilogue = epilogue._replace(channels_last=channels_last)
    vector = dense(result.shape[1:2], 0, False)._replace(wide=bool(match.terms) and dtype.bytes == 2)
    present = match.reads[2] or has_bias(match.terms), has_scale(match.terms), match.reads[5]
    bias, scale, slopes = (vector if each else None for each in present)
    extra = ExtraOperands(scale, match.reads[4] and operand(match.reads[4]), slopes)
    for earlier in match.reads[EARLIER_FRAMES:]:
        input, extra = dense(x.shape, 3, True), extra._replace(second=dense(facts(earlier).shape, 3, True))
    operands = Operands(dtype, input, filters, bias)
    yield timed.Call(describe_forward(operands, extra, True, layer, epilogue, step.alpha != 1), operands, extra)
    gradient, nothing = dense(result.shape, layer.rank, True), ExtraOperands()
    if result.requires_grad and x.requires_grad:
        pair = Operands(dtype, gradient, filters)
        description = describe_input_gradient(pair, nothing, True, layer, x.shape, input.strides[1] == 1)
        yield timed.Call(description, pair, nothing)
    if result.requires_grad and weight.requires_grad:
        pair = Operands(dtype, *((gradient, input) if layer.transposed else (input, gradient)))
        description = describe_weight_gradient(pair, nothing, True, layer, weight.shape, weight.strides[1] == 1)
        yield timed.Call(description, pair, nothing)


def _ours(problem: Problem, machine: Machine) -> float:
    plan, sums = solution(problem, machine)
    if not sums:
        return plan.nanoseconds(problem, machine)
    return plan.nanoseconds(sums, machine) + _streaming(operand_bytes(sums)[2] + operand_bytes(problem)[2], machine)


def _vendors(problem: Problem, machine: Machine) -> float:
    tflops = machine.mma_tflops / 2 if problem.tf32 else machine.mma_tflops
    if problem.dtype is Dtype.float32 and not problem.tf32:
        tflops = machine.fp32_tflops
    outputs, slowdown = problem.output.size.c, 1.0
    if problem.groups > 1:
        slowdown = GROUPED[problem.dtype.bytes > 2]
        tflops = DEPTHWISE_SHARE * machine.fp32_tflops if problem.weight.size.c == 1 else tflops
    elif min(problem.input.size.c, outputs) < THIN_CHANNELS and not problem.linear:
        slowdown = THIN[problem.dtype.bytes > 2]
    elif problem.form is Form.transposed and problem.stride.volume > 1:
        slowdown = TRANSPOSED[problem.dtype.bytes > 2]
    else:
        tflops *= outputs / round_up(outputs, TILE_CHANNELS)
    arithmetic = problem.flop / (tflops * 1e3) + LAUNCH_NS
    return slowdown * max(arithmetic, _streaming(sum(operand_bytes(problem)), machine))


def _vendor_transposes(problem: Problem) -> bool:
    """cuDNN's tensor-core kernels take only channels_last. A 1×1 filter is a matrix product in either layout."""
    tensor_cores = problem.tf32 or problem.dtype.bytes == 2
    wide = min(problem.weight.size.c, problem.output.size.c) >= FEW_CHANNELS
    return tensor_cores and wide and problem.filter.volume > 1


def _streaming(traffic: float, machine: Machine) -> float:
    return traffic / (machine.dram_gbs * BANDWIDTH) + LAUNCH_NS
