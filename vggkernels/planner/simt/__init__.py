"""The plans and costs of the kernels that use no tensor cores."""
