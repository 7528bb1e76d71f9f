"""A GP on fixed embeddings, in closed form. :mod:`.embedding_fit` fits it."""

from collections.abc import Callable
from typing import Any

import torch
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from linear_operator import LinearOperator
from linear_operator.operators import BlockInterleavedLinearOperator, DenseLinearOperator
from torch import Tensor, nn

from ..linalg.moments import Moments
from ..nn.backbone import about_unit_length
from ..posteriors import Posterior


def log_kernel(first: Tensor, second: Tensor, lengthscale: Tensor | float) -> Tensor:
    """Of the RBF kernel, ``... x n x m``."""
    squares = (first * first).sum(-1, keepdim=True) + (second * second).sum(-1) - 2 * first @ second.mT
    return squares / (-2 * lengthscale**2)


class EmbeddingGP(nn.Module):
    r"""An RBF GP whose outputs share their kernel, on embeddings that are brought to about unit length, :math:`z`.

    .. math:: \mu(z) = m + k(z, Z) \, A, \qquad \sigma^2(z) = s^2 (1 - \|k(z, Z) R\|^2)

    Beyond the ``radius`` within which the training embeddings lie, the excess is one more coordinate of :math:`z`. So
    far embeddings get the prior. A classifier's outputs are logits, and have no variance.

    :class:`EmbeddingFit` makes a fitted one. The constructor takes only the sizes, to load a ``state_dict`` into.

    :param num_points: The rows of :math:`Z`.
    :param has_variance: False for a classifier.

    >>> EmbeddingGP(8, 3, 2, has_variance=False)(torch.randn(5, 3)).shape
    torch.Size([5, 2])
    """

    center: Tensor
    scale: Tensor
    lengthscale: Tensor
    points: Tensor
    offset: Tensor
    root: Tensor | None
    outputscale: Tensor
    radius: Tensor

    def __init__(self, num_points: int, num_dims: int, num_outputs: int, has_variance: bool = True) -> None:
        super().__init__()
        self.num_outputs = num_outputs
        self.weights = nn.Parameter(torch.zeros(num_points, num_outputs), requires_grad=False)
        shapes = {"center": [num_dims], "scale": [], "lengthscale": [], "radius": [], "points": [num_points, num_dims]}
        for name, shape in (shapes | {"offset": [num_outputs], "outputscale": [num_outputs]}).items():
            self.register_buffer(name, torch.ones(shape))
        self.register_buffer("root", torch.zeros(num_points, num_points) if has_variance else None)

    def input_embedder(self) -> Callable[[Any], Tensor]:
        return lambda x: x.to(self.points)

    def build_posterior(self) -> Posterior:
        return EmbeddingPosterior(self)

    def normalized(self, x: Tensor) -> Tensor:
        """:math:`z`, for embeddings ``n x d``."""
        return about_unit_length(x.to(self.center) - self.center, self.scale)

    def _excess(self, x: Tensor) -> Tensor:
        return ((x.to(self.center) - self.center).norm(dim=-1, keepdim=True) - self.radius).clamp_min(0) / self.scale

    def _cross(self, x: Tensor) -> Tensor:
        logs = log_kernel(self.normalized(x), self.points, self.lengthscale)
        return (logs - (self._excess(x) / self.lengthscale).square() / 2).exp()

    def moments(self, x: Tensor) -> Moments:
        """``n x T``"""
        cross = self._cross(x)
        return self._with_variance(self.offset + cross @ self.weights, cross)

    def _with_variance(self, mean: Tensor, cross: Tensor) -> Moments:
        if self.root is None:
            return Moments(mean, torch.zeros_like(mean))
        share = (1 - (cross @ self.root).square().sum(-1, keepdim=True)).clamp_min(0)
        return Moments(mean, (self.outputscale * share).expand_as(mean))

    def covariances(self, x: Tensor) -> Tensor:
        """``T x n x n``"""
        z = torch.cat([self.normalized(x), self._excess(x)], -1)
        if self.root is None:
            return z.new_zeros(self.num_outputs, len(z), len(z))
        explained = self._cross(x) @ self.root
        return self.outputscale.view(-1, 1, 1) * (log_kernel(z, z, self.lengthscale).exp() - explained @ explained.mT)

    def forward(self, x: Tensor) -> Tensor | MultivariateNormal:
        """A classifier's logits, or a regression's posterior."""
        mean = self.moments(x).mean
        if self.root is None:
            return mean
        each = MultivariateNormal(mean.mT, DenseLinearOperator(self.covariances(x)))
        return each[0] if self.num_outputs == 1 else MultitaskMultivariateNormal.from_batch_mvn(each)


class EmbeddingPosterior(Posterior):
    def forward(self, x: Tensor) -> Moments:  # type: ignore[override]
        return self.model.moments(x)

    def covariance(self, x: Tensor) -> LinearOperator:  # type: ignore[override]
        return BlockInterleavedLinearOperator(DenseLinearOperator(self.model.covariances(x)))
