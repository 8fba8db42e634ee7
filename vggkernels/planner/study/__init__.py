"""The launches and costs of the study's kernels."""
