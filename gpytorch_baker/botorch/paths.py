"""Function samples for Thompson sampling, through BoTorch's ``draw_matheron_paths``."""

from typing import Any

import torch
from botorch.exceptions import UnsupportedError
from botorch.sampling.pathwise import SamplePath, draw_kernel_feature_paths, gaussian_update
from botorch.sampling.pathwise.features import FeatureMap
from botorch.sampling.pathwise.features.generators import GenKernelFeatures
from botorch.sampling.pathwise.posterior_samplers import DrawMatheronPaths
from gpytorch.kernels import Kernel
from torch import Tensor, nn

from .._utils.seeds import new_seed
from ..bridge import bridges
from ..kernels.bridged_kernel import BridgedKernel
from ..kernels.random_features import RandomFeatures
from ..posteriors.batched import expand
from .mixture import MixtureGP


class Features(FeatureMap):
    """The :class:`RandomFeatures` of a kernel under its current draw, as BoTorch takes them."""

    def __init__(self, kernel: Kernel, num_inputs: int) -> None:
        super().__init__()
        self.kernel, self.batch_shape, self.features = kernel, kernel.batch_shape, RandomFeatures(kernel, new_seed())
        self.input_transform, self.output_transform = nn.Identity(), nn.Identity()  # a ScaleKernel chains its own on
        with torch.no_grad():
            width = num_inputs if kernel.active_dims is None else int(kernel.active_dims.max()) + 1
            example = torch.zeros(1, width, dtype=kernel.dtype, device=kernel.device)
            self.num_outputs = self.features.called(example).size(-1)
        self.draws = [bridge.noise for bridge in bridges(kernel)]

    def forward(self, x: Tensor) -> Tensor:
        pairs = zip(bridges(self.kernel), self.draws, strict=True)
        if not all(torch.equal(bridge.noise, draw.to(bridge.noise)) for bridge, draw in pairs):
            raise RuntimeError(
                "The kernel has been redrawn since these paths were sampled, so they no longer fit the data. Sample "
                "them from a copy: draw_matheron_paths(copy.deepcopy(model).eval(), ...)."
            )
        return self.features.called(x)


@GenKernelFeatures.register(BridgedKernel)
def _features(kernel: BridgedKernel, *, num_inputs: int, num_outputs: int) -> Features:
    return Features(kernel, num_inputs)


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
        self.features = RandomFeatures(self.model.covar_module, new_seed())
        residual = conditional.residual.expand(*sample_shape, *conditional.residual.shape)
        count = self.features.called(self.points[..., :1, :]).size(-1)
        self.weights = torch.randn_like(residual.new_empty(*residual.shape[:-1], count))
        error = residual - self._prior(self.points) - conditional.noise.sqrt() * torch.randn_like(residual)
        self.white = conditional.whiten(error.unsqueeze(-2))
        self.ensemble_as_batch = False

    def set_ensemble_as_batch(self, ensemble_as_batch: bool) -> None:
        self.ensemble_as_batch = ensemble_as_batch

    def _prior(self, z: Tensor) -> Tensor:
        return torch.einsum("...nf,...f->...n", self.features.called(z), self.weights)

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
