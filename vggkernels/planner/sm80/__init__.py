"""The plans and costs of the mma.sync kernels."""

SIDE, SLICE_BYTES = 16, 32  # the rows and the depth of one mma's fragment
SLICES = 4  # in one step of a main loop
