r"""Features :math:`\Phi` with :math:`E \, \Phi(x)^T \Phi(y) = k(x, y)`, from which sample paths of a prior are made."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gpytorch import kernels
from gpytorch.kernels import Kernel
from scipy import stats
from torch import Tensor

from .._utils.protocols import inherits
from .._utils.seeds import generator_for, new_seed
from ..linalg.dense import join
from ..linalg.fourier import fourier_features, waves
from ..linalg.kernel_matrices import active_columns, evaluate_kernel, features_of
from .expected_baker_kernel import ExpectedBaKerKernel
from .groups import GroupKernel
from .structural import CycleKernel, IncrementKernel
from .wrapper_kernel import is_wrapper

NUM_FREQUENCIES = 512
SMALLEST_TAIL = 1e-10
CODE_LENGTHSCALE = 1e-4
INCREMENT_FREQUENCIES = (1e-6, 1e6)


class NoFeaturesError(TypeError):
    """A model has no sample paths."""


class RandomFeatures:
    """Maps what ``kernel.forward`` takes, ``... x n x d``, to ``... x n x F``, under the kernel's current draw.

    A kernel with finitely many features gives those. The random numbers are drawn at the first call, and then stay.

    >>> kernel, x = kernels.RBFKernel() + kernels.LinearKernel(), torch.randn(3, 2)
    >>> features = RandomFeatures(kernel, seed=0)(x)
    >>> torch.allclose(features @ features.mT, kernel(x).to_dense(), atol=0.2)
    True
    """

    def __init__(self, kernel: Kernel, seed: int) -> None:
        self.kernel, self.seed = kernel, seed
        generator = generator_for(seed)
        self.parts = [RandomFeatures(part, new_seed(generator)) for part in _parts(kernel)]
        self._drawn: tuple[Tensor, ...] | None = None

    def called(self, x: Tensor) -> Tensor:
        """For what ``kernel(x)`` takes, of which it selects its ``active_dims``."""
        return self(active_columns(self.kernel, x))

    def _once(self, draw: Callable[[np.random.Generator], tuple[Any, ...]], like: Tensor) -> list[Tensor]:
        if self._drawn is None:  # threads that get here together draw equal ones
            with torch.inference_mode(False):
                self._drawn = tuple(map(torch.tensor, draw(np.random.default_rng(self.seed))))
        return [part.to(like) for part in self._drawn]

    def __call__(self, x: Tensor) -> Tensor:
        kernel: Any = self.kernel
        base = self.parts[0] if self.parts else self
        if inherits(kernel, kernels.ScaleKernel, "forward"):
            return base(x) * kernel.outputscale.sqrt()[..., None, None]
        if inherits(kernel, kernels.AdditiveKernel, "forward"):
            return join([part.called(x) for part in self.parts], -1)
        if inherits(kernel, kernels.ProductKernel, "forward"):
            return self._product([part.called(x) for part in self.parts])
        if inherits(kernel, kernels.MultitaskKernel, "forward"):
            root = torch.linalg.cholesky(kernel.task_covar_module.covar_matrix.to_dense())
            return (base(x)[..., None, :, None] * root[..., None, :, None, :]).flatten(-2).flatten(-3, -2)
        if is_wrapper(kernel):
            inputs, log_amplitude, constant = kernel.decompose(x)
            features = base.called(inputs)
            if constant:
                features = join([features, torch.full_like(features[..., :1], constant**0.5)], -1)
            if log_amplitude is None:
                return features
            return features * log_amplitude.exp().repeat_interleave(kernel.num_outputs_per_input(x, x), -2)
        if inherits(kernel, ExpectedBaKerKernel, "forward"):
            return self._expected(kernel._centered(x))
        if isinstance(kernel, IncrementKernel):
            return self._increments(kernel.scaled(x.double())).to(x.dtype)
        return self._stationary(x)

    def _stationary(self, x: Tensor) -> Tensor:
        kernel: Any = self.kernel
        if inherits(kernel, kernels.ConstantKernel, "forward"):
            return kernel.constant.sqrt().unsqueeze(-1) * torch.ones_like(x[..., :1])
        if inherits(kernel, GroupKernel, "forward"):  # waves so short that any two codes are unrelated
            return self._isotropic(x.double() / CODE_LENGTHSCALE, math.inf).to(x.dtype)
        if inherits(kernel, CycleKernel, "forward"):  # a Matern kernel on the circle, less its mean there
            circle = kernel.stationary_inputs(torch.linspace(0, kernel.period, NUM_FREQUENCIES + 1).to(x)[1:, None])
            own, each = (
                self._isotropic(u / (2 * kernel.smoothness), 0.5) for u in (kernel.stationary_inputs(x), circle)
            )
            return (own - each.mean(0)) / (1 - kernel.offset) ** 0.5
        if inherits(kernel, kernels.CosineKernel, "forward") and x.size(-1) == 1:
            return waves(math.pi * x / kernel.period_length, 1.0)
        if inherits(kernel, kernels.PeriodicKernel, "forward"):  # an RBF kernel on a circle for each column
            return self._isotropic(waves(2 * math.pi * x / kernel.period_length, kernel.lengthscale.rsqrt()), math.inf)
        if inherits(kernel, kernels.SpectralMixtureKernel, "forward"):
            return self._mixture(x)
        if inherits(kernel, kernels.RBFKernel, "forward"):
            return self._isotropic(x / kernel.lengthscale, math.inf)
        if isinstance(kernel, kernels.MaternKernel) and kernel.num_outputs_per_input(x, x) == 1:
            return self._isotropic(x / kernel.lengthscale, kernel.nu)
        if inherits(kernel, kernels.RQKernel, "forward"):  # a Gamma mixture of RBF kernels
            alpha = kernel.alpha.numpy(force=True)[..., None]
            return self._isotropic(x / kernel.lengthscale, math.inf, lambda p: stats.gamma.ppf(p, alpha) / alpha)
        if (features := features_of(evaluate_kernel(kernel, x, x))) is None:
            raise NoFeaturesError(
                f"A {type(kernel).__name__} has no random features, so there are no sample paths. Sample from the "
                "joint covariance at the points that you need."
            )
        return features

    def _isotropic(self, x: Tensor, nu: float, precisions: Callable[[np.ndarray], np.ndarray] | None = None) -> Tensor:
        """Of a Matern kernel with lengthscale 1, or for an infinite ``nu`` of the RBF kernel.

        Close to the data, a posterior's variance comes from frequencies that are rare in the prior. So half of them
        have a tail probability that is uniform in its logarithm, and importance weights make up for that.
        """
        num_dims, count = x.size(-1), NUM_FREQUENCIES // 2

        def draw(generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
            strata = (np.arange(count) + 1 - generator.random((2, count))) / count
            tails = np.concatenate([strata[0], SMALLEST_TAIL ** strata[1]])
            density = 1 + (tails >= SMALLEST_TAIL) / (-math.log(SMALLEST_TAIL) * tails)
            if math.isinf(nu):
                squares = stats.chi2.isf(tails, num_dims)
            else:  # num_dims times an F distribution, whose own isf is too rough so far out
                squares = 2 * nu * (1 / stats.beta.ppf(tails, nu, num_dims / 2) - 1)
            squares = squares if precisions is None else squares * precisions(generator.random(len(tails)))
            directions = generator.normal(size=(num_dims, len(tails)))
            return directions / np.linalg.norm(directions, axis=0) * squares**0.5, (count * density) ** -0.5

        frequencies, weights = self._once(draw, x)
        return waves(x @ frequencies, weights)

    def _increments(self, t: Tensor) -> Tensor:
        """Waves less their values at the origin, with frequencies that are uniform in their logarithm."""
        low, high = np.log(INCREMENT_FREQUENCIES)
        (strata,) = self._once(lambda g: (np.arange(NUM_FREQUENCIES) + g.random(NUM_FREQUENCIES),), t)
        frequencies = (low + (width := (high - low) / NUM_FREQUENCIES) * strata).exp()
        weights = (self.kernel.spectral_density(frequencies) * frequencies * width).sqrt()  # type: ignore[operator]
        return waves(t * frequencies, weights) - waves(0 * frequencies, weights)

    def _mixture(self, x: Tensor) -> Tensor:
        """GPyTorch's spectral mixture is a product over the columns, so each column takes a component of its own."""
        kernel: Any = self.kernel
        shape = (NUM_FREQUENCIES, x.size(-1))
        levels, signs, noise = self._once(
            lambda g: (g.random(shape), g.choice([-1.0, 1.0], shape), g.normal(size=shape)), x
        )
        total = kernel.mixture_weights.sum(-1, keepdim=True)
        bounds = (kernel.mixture_weights.cumsum(-1) / total)[..., :-1, None, None]
        chosen = (levels > bounds).sum(-3, keepdim=True)
        each = (signs * kernel.mixture_means + noise * kernel.mixture_scales).take_along_dim(chosen, -3).squeeze(-3)
        return waves(2 * math.pi * x @ each.mT, (total.unsqueeze(-1) ** x.size(-1) / NUM_FREQUENCIES).sqrt())

    def _expected(self, x: Tensor) -> Tensor:
        """The expected kernel is a mean over draws, so it gets the features of many."""
        kernel: Any = self.kernel
        count = max(NUM_FREQUENCIES // kernel.num_pairs, 1)
        location, scale = kernel._prior()
        mean, stddev, rho = kernel.bridge.moments(scale)
        first, other = self._once(lambda g: g.normal(size=(2, count, *rho.shape)), x)  # type: ignore[arg-type,return-value]
        noise = torch.stack([first, rho * first + (1 - rho.square()).clamp_min(0).sqrt() * other][: mean.size(-3)], -3)
        frequencies = (location + mean + stddev * noise).movedim(0, -2).flatten(-3, -2)
        weights = (kernel.amplitudes.repeat_interleave(count, -1) / count).sqrt().unsqueeze(-2)
        return fourier_features(x, frequencies, weights)

    def _product(self, factors: list[Tensor]) -> Tensor:
        """Each feature is a product of independent sample paths, one of each factor."""
        shapes = [(factor.size(-1), NUM_FREQUENCIES) for factor in factors]
        weights = self._once(lambda generator: tuple(generator.normal(size=shape) for shape in shapes), factors[0])
        return functools.reduce(torch.mul, map(torch.matmul, factors, weights)) / NUM_FREQUENCIES**0.5


def _parts(kernel: Any) -> list[Kernel]:
    if isinstance(kernel, (kernels.AdditiveKernel, kernels.ProductKernel)):
        return list(kernel.kernels)
    return [getattr(kernel, name) for name in ("base_kernel", "data_covar_module") if hasattr(kernel, name)]
