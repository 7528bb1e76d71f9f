"""GPyTorch kernels whose frequencies are random."""

from .baker_kernel import BaKerKernel
from .classifier_kernel import ClassifierKernel
from .deep_baker_kernel import DeepBaKerKernel
from .expected_baker_kernel import ExpectedBaKerKernel
from .modulated_baker_kernel import ModulatedBaKerKernel
from .monotone import MonotoneInputKernel
from .seasonal import GrowingKernel, SeasonalKernel, TrendKernel
from .warped_baker_kernel import WarpedBaKerKernel
from .wrapper_kernel import Decomposition, WrapperKernel

__all__ = [
    "BaKerKernel",
    "ClassifierKernel",
    "Decomposition",
    "DeepBaKerKernel",
    "ExpectedBaKerKernel",
    "GrowingKernel",
    "ModulatedBaKerKernel",
    "MonotoneInputKernel",
    "SeasonalKernel",
    "TrendKernel",
    "WarpedBaKerKernel",
    "WrapperKernel",
]
