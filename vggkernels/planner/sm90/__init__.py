"""The plans and costs of the Hopper kernels."""
