"""Fused GPU kernels, in Triton. They bear on speed and rounding alone.

Only the files named `triton_*` import Triton when they are imported.
"""
