"""GPyTorch kernels whose frequencies are random."""

from .baker_kernel import BaKerKernel

__all__ = ["BaKerKernel"]
