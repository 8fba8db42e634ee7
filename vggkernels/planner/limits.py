"""Limits that several kernels share. The direct kernel takes whatever is beyond all the others."""

from vggkernels.planner.problem import VECTOR_BYTES, Keep, Mask, Problem

# The kernels count sides, the pixels of a row, and jobs in 32 bits. Whole tensors may be larger.
MAX_COUNT = 2**30
MAX_OFFSET = 2**31 - 1  # in elements, for the gathering kernels and their packer
# Rounding error grows with the length of a sum. Up to this many steps, it stays within each precision's limit.
MAX_STEPS, MAX_SPLIT_STEPS, MAX_MATVEC_STEPS = 4096, 7200, 512
WIDE_CHANNELS = 16  # with fewer channels, most of a wgmma is padding


def packed_weight_limit(problem: Problem) -> int:
    """A packed copy may take twice the weights' bytes, plus some slack for padding their channels."""
    return 2 * problem.weight.elements * problem.dtype.bytes + 12 * 2**20


def row_vectors(problem: Problem) -> int:
    """The vectors in a row of a linear layer whose weights can go straight into registers; 0 for any other problem."""
    vectors = problem.input.has_vectors(problem.dtype) and problem.weight.has_vectors(problem.dtype)
    dense = problem.output.folds("xc") and problem.output.is_dense
    return (
        (problem.linear and problem.plain and vectors and dense)
        * problem.input.size.c
        * problem.dtype.bytes
        // VECTOR_BYTES
    )


def stores_one_tensor(problem: Problem) -> bool:
    """Whether the epilogue has no pool, no mask and no second output."""
    return problem.pool == 1 and problem.extras.keep is Keep.nothing and problem.extras.mask is Mask.none
