"""The test cases that GPyTorch ships for kernels and variational strategies."""

import unittest

import gpytorch
import torch
from gpytorch.test import base_kernel_test_case, variational_test_case

from gpytorch_baker.kernels import (
    BaKerKernel,
    DeepBaKerKernel,
    ExpectedBaKerKernel,
    ModulatedBaKerKernel,
    WarpedBaKerKernel,
)
from gpytorch_baker.variational import CopulaUnwhitenedVariationalStrategy, CopulaVariationalStrategy

from ..helpers import perturb, single_draws

pytestmark = single_draws


class KernelContract(base_kernel_test_case.BaseKernelTestCase):
    seed = 0

    def build(self, num_dims, **kwargs):
        raise NotImplementedError

    def create_kernel_no_ard(self, **kwargs):
        # Two of the tests compare fresh kernels, on 4 and on 6 columns.
        num_dims = {"test_active_dims_list": 4, "test_active_dims_range": 6}.get(self._testMethodName, 2)
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            return self.build(num_dims, ard_num_dims=None, **kwargs)

    def create_kernel_ard(self, num_dims, **kwargs):
        kernel = self.build(num_dims, **kwargs)
        assert kernel.lengthscale.size(-1) == num_dims
        kernel.lengthscale = 0.5 + torch.rand_like(kernel.lengthscale)
        return kernel


class TestBaKerKernel(KernelContract, unittest.TestCase):
    def build(self, num_dims, **kwargs):
        return BaKerKernel(num_dims, num_pairs=8, **kwargs)


class TestDeepBaKerKernel(KernelContract, unittest.TestCase):
    def build(self, num_dims, **kwargs):
        return DeepBaKerKernel(num_dims, widths=(8, 4), **kwargs)


class TestExpectedBaKerKernel(KernelContract, unittest.TestCase):
    def build(self, num_dims, **kwargs):
        return perturb(ExpectedBaKerKernel(num_dims, spectrum="matern52", **kwargs))


class TestWarpedBaKerKernel(KernelContract, unittest.TestCase):
    def build(self, num_dims, **kwargs):
        return perturb(WarpedBaKerKernel(gpytorch.kernels.RBFKernel(), num_dims, **kwargs))


class TestModulatedBaKerKernel(KernelContract, unittest.TestCase):
    def build(self, num_dims, **kwargs):
        return perturb(ModulatedBaKerKernel(gpytorch.kernels.RBFKernel(), num_dims, **kwargs))


class StrategyContract(variational_test_case.VariationalTestCase):
    seed = 0
    batch_shape = torch.Size([])
    distribution_cls = gpytorch.variational.CholeskyVariationalDistribution
    mll_cls = gpytorch.mlls.VariationalELBO

    def _make_model_and_likelihood(self, *args, **kwargs):
        model, likelihood = super()._make_model_and_likelihood(*args, **kwargs)
        model.covar_module = gpytorch.kernels.ScaleKernel(BaKerKernel(2, num_pairs=32))
        model.covar_module.base_kernel.lengthscale = 0.5
        return model, likelihood


class TestCopulaVariationalStrategy(StrategyContract, unittest.TestCase):
    strategy_cls = CopulaVariationalStrategy


class TestCopulaVariationalStrategyPredictive(TestCopulaVariationalStrategy):
    mll_cls = gpytorch.mlls.PredictiveLogLikelihood


class TestCopulaUnwhitenedVariationalStrategy(StrategyContract, unittest.TestCase):
    strategy_cls = CopulaUnwhitenedVariationalStrategy
