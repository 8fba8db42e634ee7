"""The plans and costs of the mma.sync kernels."""
