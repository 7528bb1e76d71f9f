"""GPyTorch kernels whose frequencies are random, and the terms of groups, outputs, the sphere and time."""

from .baker_kernel import BaKerKernel
from .classifier_kernel import ClassifierKernel
from .deep_baker_kernel import DeepBaKerKernel
from .expected_baker_kernel import ExpectedBaKerKernel
from .groups import GroupKernel, OutputKernel
from .modulated_baker_kernel import ModulatedBaKerKernel
from .monotone import MonotoneInputKernel
from .seasonal import GrowingKernel, SeasonalKernel
from .sphere import SphereKernel
from .structural import CalendarKernel, CycleKernel, DampedSlopeKernel, JumpKernel, LogTrendKernel, RandomWalkKernel
from .warped_baker_kernel import WarpedBaKerKernel
from .wrapper_kernel import Decomposition, WrapperKernel

__all__ = [
    "BaKerKernel",
    "CalendarKernel",
    "ClassifierKernel",
    "CycleKernel",
    "DampedSlopeKernel",
    "Decomposition",
    "DeepBaKerKernel",
    "ExpectedBaKerKernel",
    "GroupKernel",
    "GrowingKernel",
    "JumpKernel",
    "LogTrendKernel",
    "ModulatedBaKerKernel",
    "MonotoneInputKernel",
    "OutputKernel",
    "RandomWalkKernel",
    "SeasonalKernel",
    "SphereKernel",
    "WarpedBaKerKernel",
    "WrapperKernel",
]
