"""GPyTorch kernels whose frequencies are random."""

from .baker_kernel import BaKerKernel
from .deep_baker_kernel import DeepBaKerKernel
from .expected_baker_kernel import ExpectedBaKerKernel
from .modulated_baker_kernel import ModulatedBaKerKernel
from .warped_baker_kernel import WarpedBaKerKernel

__all__ = ["BaKerKernel", "DeepBaKerKernel", "ExpectedBaKerKernel", "ModulatedBaKerKernel", "WarpedBaKerKernel"]
