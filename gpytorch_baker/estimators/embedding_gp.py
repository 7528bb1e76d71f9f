"""A GP on fixed embeddings, in closed form. :mod:`.embedding_learner` fits it."""

from collections.abc import Callable
from typing import Any

import torch
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from linear_operator import LinearOperator
from linear_operator.operators import BlockInterleavedLinearOperator, DenseLinearOperator
from torch import Tensor, nn

from ..linalg.moments import Moments
from ..nn.backbone_extractor import BackboneExtractor
from ..posteriors import Posterior


def log_kernel(first: Tensor, second: Tensor, lengthscale: float) -> Tensor:
    """Of the RBF kernel, ``... x n x m``."""
    squares = (first * first).sum(-1, keepdim=True) + (second * second).sum(-1) - 2 * first @ second.mT
    return squares / (-2 * lengthscale**2)


class EmbeddingGP(nn.Module):
    r"""An RBF GP whose outputs share their kernel, on the :math:`z` of a :class:`BackboneExtractor`.

    .. math:: \mu_k(x) = m + k(z + W^T (\mathrm{BN}_k(W z) - W z), Z) \, A, \qquad
        \sigma^2(x) = s^2 (1 - \|k(z, Z) R\|^2)

    A draw moves the leading principal components :math:`W z` and leaves the others, so most of the kernel is computed
    once. A classifier's outputs are logits, and have no variance beyond that of the draws.

    :param points: :math:`Z`, ``M x d``
    :param weights: :math:`A`, ``M x T``
    :param offset: :math:`m`, ``T``
    :param root: :math:`R`, ``M x M``; None for a classifier.
    :param outputscale: :math:`s^2`, ``T``; None for a classifier.
    """

    points: Tensor
    weights: Tensor
    offset: Tensor
    root: Tensor | None
    outputscale: Tensor

    def __init__(
        self,
        extractor: BackboneExtractor,
        lengthscale: float,
        points: Tensor,
        weights: Tensor,
        offset: Tensor,
        root: Tensor | None = None,
        outputscale: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.extractor, self.lengthscale, self.num_outputs = extractor, lengthscale, len(offset)
        tensors = {"points": points, "weights": weights, "offset": offset, "root": root, "outputscale": outputscale}
        for name, value in tensors.items():
            self.register_buffer(name, value)

    def input_embedder(self) -> Callable[[Any], Tensor]:
        return self.extractor.embed

    def build_posterior(self) -> Posterior:
        return EmbeddingPosterior(self)

    def draw_moments(self, x: Tensor, num_draws: int) -> Moments:
        return self.moments(x, self.extractor.first_draws(x, num_draws))

    def moments(self, x: Tensor, features: Tensor) -> Moments:
        """``K x n x T``, from the extractor's ``features`` under ``K`` draws."""
        z, project = self.extractor.normalized(x), self.extractor.network[0]
        logs, own, theirs = log_kernel(z, self.points, self.lengthscale), project(z), project(self.points)
        moves = (features - own) / self.lengthscale**2
        factors = (-(moves * (features + own)).sum(-1, keepdim=True) / 2).exp()
        sums = [torch.addmm(logs, move, theirs.mT).exp_() @ self.weights for move in moves.unbind()]
        mean = self.offset + factors * torch.stack(sums)
        if self.root is None:
            return Moments(mean, torch.zeros_like(mean))
        share = (1 - (logs.exp() @ self.root).square().sum(-1, keepdim=True)).clamp_min(0)
        return Moments(mean, (self.outputscale * share).expand_as(mean))

    def covariances(self, x: Tensor) -> Tensor:
        """``T x n x n``, the same under every draw."""
        z = self.extractor.normalized(x)
        if self.root is None:
            return z.new_zeros(self.num_outputs, len(z), len(z))
        explained = log_kernel(z, self.points, self.lengthscale).exp() @ self.root
        return self.outputscale.view(-1, 1, 1) * (log_kernel(z, z, self.lengthscale).exp() - explained @ explained.mT)

    def forward(self, x: Tensor) -> Tensor | MultivariateNormal:
        """Under the current draw: a classifier's logits, or a regression's posterior."""
        mean = self.moments(x, self.extractor(x).unsqueeze(0)).mean[0]
        if self.root is None:
            return mean
        each = MultivariateNormal(mean.mT, DenseLinearOperator(self.covariances(x)))
        return each[0] if self.num_outputs == 1 else MultitaskMultivariateNormal.from_batch_mvn(each)


class EmbeddingPosterior(Posterior):
    def forward(self, x: Tensor) -> Moments:  # type: ignore[override]
        mean, variance, _ = self.model.moments(x, self.model.extractor(x).unsqueeze(0))
        return Moments(mean[0], variance[0])

    def covariance(self, x: Tensor) -> LinearOperator:  # type: ignore[override]
        return BlockInterleavedLinearOperator(DenseLinearOperator(self.model.covariances(x)))
