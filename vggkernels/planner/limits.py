"""What the tensor-core kernels cannot take. The direct kernel takes it instead."""

from vggkernels.planner.problem import Problem

# They count sides, pixels of a row and jobs in 32 bits. Whole tensors may be larger.
MAX_COUNT = 2**30
# Rounding error grows with the length of a sum. These many tensor-core steps keep each precision's promise.
MAX_STEPS, MAX_SPLIT_STEPS, MAX_MATVEC_STEPS = 4096, 7200, 512


def packed_weight_limit(problem: Problem) -> int:
    """Twice the weights, and some slack for padding their channels."""
    return 2 * problem.weight.elements * problem.dtype.bytes + 12 * 2**20
