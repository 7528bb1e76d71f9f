"""Function samples for Thompson sampling, through BoTorch's ``draw_matheron_paths``."""

from typing import Any

import torch
from botorch.exceptions import UnsupportedError
from botorch.sampling.pathwise import SamplePath, draw_kernel_feature_paths, gaussian_update, gen_kernel_features
from botorch.sampling.pathwise.features import FeatureMap
from botorch.sampling.pathwise.features.generators import GenKernelFeatures
from botorch.sampling.pathwise.posterior_samplers import DrawMatheronPaths
from torch import Tensor, nn

from ..bridge import bridges
from ..kernels import ExpectedBaKerKernel, WarpedBaKerKernel
from ..kernels.bridged_kernel import BridgedKernel
from ..kernels.feature_kernel import FeatureKernel, fourier_features
from .algebra import expand
from .mixture import MixtureGP

NUM_FEATURES = 1024  # as in BoTorch


class Features(FeatureMap):
    """Features whose inner product is, or approximates, one of this package's kernels under its current draw."""

    def __init__(self, kernel: BridgedKernel, num_outputs: int) -> None:
        super().__init__()
        self.kernel, self.num_outputs, self.batch_shape = kernel, num_outputs, kernel.batch_shape
        self.input_transform, self.output_transform = nn.Identity(), nn.Identity()  # a ScaleKernel chains its own on
        for bridge in bridges(kernel):
            bridge.refresh()
        self.draws = [bridge.noise for bridge in bridges(kernel)]

    def forward(self, x: Tensor) -> Tensor:
        pairs = zip(bridges(self.kernel), self.draws, strict=True)
        if not all(torch.equal(bridge.noise, draw.to(bridge.noise)) for bridge, draw in pairs):
            raise RuntimeError(
                "The kernel has been redrawn since these paths were sampled, so they no longer fit the data. Sample "
                "them from a copy: draw_matheron_paths(copy.deepcopy(model).eval(), ...)."
            )
        return self.features(x)

    def features(self, x: Tensor) -> Tensor:
        return self.kernel.features(x)


class WarpedFeatures(Features):
    def __init__(self, kernel: WarpedBaKerKernel, num_outputs: int) -> None:
        base = gen_kernel_features(kernel.base_kernel, kernel.num_dims, num_outputs)
        super().__init__(kernel, base.num_outputs)
        self.base = base

    def features(self, x: Tensor) -> Tensor:
        return self.base(self.kernel.warp(x))


class ExpectedFeatures(Features):
    """The expected kernel is a mean over draws, so it gets the features of many."""

    frequencies: Tensor

    def __init__(self, kernel: ExpectedBaKerKernel, num_outputs: int) -> None:
        self.count = max(num_outputs // (2 * kernel.num_pairs), 1)
        super().__init__(kernel, 2 * kernel.num_pairs * self.count)
        pairs = torch.stack(kernel.sample_frequencies(self.count), -3)
        self.register_buffer("frequencies", pairs.movedim(0, -2).flatten(-3, -2))

    def features(self, x: Tensor) -> Tensor:
        kernel = self.kernel
        weights = (kernel.amplitudes.repeat_interleave(self.count, -1) / self.count).sqrt().unsqueeze(-2)
        x = x if kernel.active_dims is None else x.index_select(-1, kernel.active_dims)
        return fourier_features(x - kernel.center, self.frequencies, weights)


@GenKernelFeatures.register(FeatureKernel)
def _exact_features(kernel: FeatureKernel, *, num_inputs: int, num_outputs: int) -> Features:
    num_columns = kernel.num_dims if kernel.active_dims is None else int(kernel.active_dims.max()) + 1
    with torch.no_grad():
        return Features(kernel, kernel.features(kernel.center.new_zeros(1, num_columns)).size(-1))


@GenKernelFeatures.register(WarpedBaKerKernel)
def _warped_features(kernel: WarpedBaKerKernel, *, num_inputs: int, num_outputs: int) -> Features:
    return WarpedFeatures(kernel, num_outputs)


@GenKernelFeatures.register(ExpectedBaKerKernel)
def _expected_features(kernel: ExpectedBaKerKernel, *, num_inputs: int, num_outputs: int) -> Features:
    return ExpectedFeatures(kernel, num_outputs)


class MixturePaths(SamplePath):
    r"""Samples of the posterior under each draw, by Matheron's rule. Later changes to the model do not reach them.

    .. math:: f(x) = g(x) + k(x, X) (K + \Sigma)^{-1} (y - g(X) - \epsilon), \qquad g = \mu + \Phi w

    They map ``... x n x d`` to ``sample_shape x batch_shape x (m) x n``; ``batch_shape`` ends in the draws.
    """

    def __init__(self, model: MixtureGP, sample_shape: torch.Size) -> None:
        super().__init__()
        self.conditional = conditional = model.conditional()
        self.model, self.points = conditional.prior.model, conditional.points
        if "covar_module" in conditional.prior.in_turn:
            raise UnsupportedError("Paths know the draws of BaKer kernels only. Sample the model's posterior instead.")
        self.features = gen_kernel_features(self.model.covar_module, self.points.size(-1), NUM_FEATURES)
        residual = conditional.residual.expand(*sample_shape, *conditional.residual.shape)
        self.weights = torch.randn_like(residual.new_empty(*residual.shape[:-1], self.features.num_outputs))
        error = residual - self._prior(self.points) - conditional.noise.sqrt() * torch.randn_like(residual)
        self.white = conditional.whiten(error.unsqueeze(-2))
        self.ensemble_as_batch = False

    def set_ensemble_as_batch(self, ensemble_as_batch: bool) -> None:
        self.ensemble_as_batch = ensemble_as_batch

    def _prior(self, z: Tensor) -> Tensor:
        return torch.einsum("...nf,...f->...n", self.features(z), self.weights)

    def forward(self, x: Tensor) -> Tensor:
        model, conditional = self.model, self.conditional
        has_outputs = model.num_outputs > 1
        if has_outputs and x.dim() > 2:
            if x.size(-3) != 1:
                raise ValueError(f"Dimension -3 is that of the outputs, and must be 1, but x has shape {x.shape}.")
            x = x.squeeze(-3)
        X = model.transform_inputs(model._draws_first(expand(x, (1,)) if self.ensemble_as_batch else x.unsqueeze(-3)))
        z = conditional.prior.embed(model._as_inputs(X))
        update = torch.einsum("...nk,...k->...n", conditional.project(z), self.white.squeeze(-2)).to(z)
        values = conditional.prior.mean(z) + self._prior(z) + update
        Y = values.mT if has_outputs else values.unsqueeze(-1)
        if hasattr(model, "outcome_transform"):
            Y, _ = model.outcome_transform.untransform(Y, X=X)
        return model._as_targets(Y.movedim(has_outputs - len(conditional.prior.batch_shape) - 2, -3))


@DrawMatheronPaths.register(MixtureGP)
def _mixture_paths(model: MixtureGP, *, sample_shape: torch.Size, prior_sampler: Any, update_strategy: Any) -> Any:
    if (prior_sampler, update_strategy) != (draw_kernel_feature_paths, gaussian_update):
        raise UnsupportedError(f"{type(model).__name__} has its own prior_sampler and update_strategy. Leave them out.")
    return MixturePaths(model, sample_shape)
