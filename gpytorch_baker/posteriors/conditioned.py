"""Further rows for a posterior that has no factorization of its own to extend."""

import torch
from linear_operator import LinearOperator
from linear_operator.operators import DenseLinearOperator
from torch import Tensor

from .._utils.host import is_traced
from ..linalg.dense import Conditional, join
from ..linalg.moments import Moments, diagonal_blocks, symmetric_root
from .paths import Paths, standard_normal
from .posterior import Posterior, noise_operator


class ConditionedPosterior(Posterior):
    """Takes the Gaussian ``base`` for a prior, and conditions it on rows. See :meth:`Posterior.updated` for those."""

    y: Tensor
    noise: Tensor
    factor: Tensor
    white: Tensor

    def __init__(self, base: Posterior, inputs: tuple[Tensor, ...], y: Tensor, noise: Tensor) -> None:
        super().__init__(base.model)
        self.base, self.num_inputs = base, len(inputs)
        total = base.covariance(*inputs).to_dense().double() + noise_operator(noise).to_dense()
        conditional = Conditional.given(total, (y - base(*inputs).mean).flatten(-2))
        tensors = {"y": y, "noise": noise, "factor": conditional.factor, "white": conditional.white}
        for name, value in (tensors | {f"x{i}": x for i, x in enumerate(inputs)}).items():
            self.register_buffer(name, value)

    @property
    def inputs(self) -> list[Tensor]:
        return [self.get_buffer(f"x{i}") for i in range(self.num_inputs)]

    def _joint(self, inputs: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        """The base's covariance with the further rows, and its own."""
        if is_traced(inputs[0]):
            raise TypeError("After an update only a GP with a factorization can be exported. Train on all rows.")
        size = self.factor.size(-1)
        joint = self.base.covariance(*map(join, zip(self.inputs, inputs, strict=True))).to_dense()
        return joint[..., :size, size:], joint[..., size:, size:]

    def _moments(self, inputs: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        (cross, covariance), conditional = self._joint(inputs), Conditional(self.factor, self.white)
        whitened = conditional.whiten(cross)
        return conditional.mean_shift(whitened).to(cross), (covariance - whitened.mT @ whitened).to(cross)

    def forward(self, *inputs: Tensor) -> Moments:
        (shift, covariance), mean = self._moments(inputs), self.base(*inputs).mean
        blocks = diagonal_blocks(covariance, mean.size(-1))
        variance = blocks.diagonal(dim1=-1, dim2=-2).clamp_min(0)
        mean, variance = torch.broadcast_tensors(mean + shift.unflatten(-1, mean.shape[-2:]), variance)
        return Moments(mean, variance, None if mean.size(-1) == 1 else blocks)

    def covariance(self, *inputs: Tensor) -> LinearOperator:
        return DenseLinearOperator(self._moments(inputs)[1])

    def updated(self, inputs: tuple[Tensor, ...], y: Tensor, noise: Tensor) -> Posterior:
        rows = tuple(map(join, zip(self.inputs, inputs, strict=True)))
        return ConditionedPosterior(self.base, rows, join([self.y, y]), torch.cat([self.noise, noise], -3))

    def sample_paths(self, count: int, generator: torch.Generator) -> Paths:
        paths = self.base.sample_paths(count, generator)
        noise = symmetric_root(self.noise) @ standard_normal((*self.noise.shape[:-1], count), self.noise, generator)
        deviations = paths(*self.inputs) + (noise - self.base(*self.inputs).mean.unsqueeze(-1)).flatten(-3, -2)
        return _ConditionedPaths(self, paths, Conditional(self.factor, self.white).path_weights(deviations))


class _ConditionedPaths:
    def __init__(self, posterior: ConditionedPosterior, paths: Paths, weights: Tensor) -> None:
        self.posterior, self.paths, self.weights = posterior, paths, weights

    def __call__(self, *inputs: Tensor) -> Tensor:
        cross = self.posterior._joint(inputs)[0]
        return self.paths(*inputs) + (cross.mT.double() @ self.weights).to(cross)
