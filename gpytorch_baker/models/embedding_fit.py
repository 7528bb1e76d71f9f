r"""Fits an :class:`EmbeddingGP`. Leaving each row out in turn gives its hyperparameters and its calibration.

Classes are regressed on as indicators, and a softmax is fitted to the left-out predictions: probabilistic least-squares
classification (Rasmussen and Williams, 2006, section 6.5). An augmented row has ``V`` views, which share its weight and
are left out together.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from .._utils.checks import check_tensor
from .._utils.seeds import permutation
from ..linalg.moments import Moments
from ..nn.backbone import about_unit_length, center_and_scale
from .embedding_gp import EmbeddingGP, log_kernel
from .field_gp import MIN_NOISE

MAX_POINTS, MAX_SEARCH_POINTS, MAX_LEFT_OUT = 2048, 768, 4096
CHUNK_ROWS = 1024
JITTER = 1e-8
LENGTHSCALES = [2 ** (k / 2) for k in range(-4, 3)]
NOISES = [10 ** (k / 2) for k in range(-8, 3)]  # as shares of the variance between two orthogonal unit vectors
# The means and deviations of Normal priors. Those of positive numbers are on their logarithms.
LENGTHSCALE_PRIOR, NOISE_PRIOR = (0.0, 0.5), (0.0, 1.5)
SOFTMAX_PRIORS = (2.5, 0.5), (0.0, 0.5), (1.0, 1.0)  # of a, g and b


class Views(NamedTuple):
    """Training rows, each with ``V`` views.

    :param z: The normalized embeddings, ``n x V x d``.
    :param y: Centred targets or indicators, ``n x 1 x T``.
    :param weight: Of each view, ``n x 1 x 1``.
    """

    z: Tensor
    y: Tensor
    weight: Tensor


class Regression:
    r"""The GP regression on the span of ``points``, for any noise, in the basis that makes its posterior diagonal.

    .. math:: \phi(z) = k(z, Z) B, \qquad B^T k(Z, Z) B = I, \qquad \sum_i w_i \phi(z_i)^T \phi(z_i) = \Lambda

    It is exact if the points are all the rows, and otherwise the projected process approximation.
    """

    def __init__(self, views: Views, max_points: int, lengthscale: float) -> None:
        points = views.z.flatten(0, 1).unique(dim=0)
        self.points, self.lengthscale = points[permutation(len(points))[:max_points]], lengthscale
        identity = torch.eye(len(self.points)).to(points)
        factor = torch.linalg.cholesky(log_kernel(self.points, self.points, lengthscale).exp() + JITTER * identity)
        self.basis = torch.linalg.solve_triangular(factor, identity, upper=False).mT
        gram, cross = 0 * identity, identity.new_zeros(len(identity), views.y.size(-1))
        for z, y, weight in zip(*(part.split(CHUNK_ROWS) for part in views), strict=True):
            features = weight.sqrt() * self.features(z)
            gram += features.flatten(0, 1).mT @ features.flatten(0, 1)
            cross += features.sum(1).mT @ (weight.sqrt() * y).squeeze(1)
        values, vectors = torch.linalg.eigh(gram)
        self.values, self.basis, self.cross = values.clamp_min(0), self.basis @ vectors, vectors.mT @ cross

    def features(self, z: Tensor) -> Tensor:
        return log_kernel(z, self.points, self.lengthscale).exp() @ self.basis

    def coefficients(self, noise: float) -> Tensor:
        return self.cross / (self.values + noise).unsqueeze(-1)

    def left_out(self, features: Tensor, views: Views, noise: float) -> Moments:
        r"""The latent means ``n x V x T`` and variances ``n x V x 1`` of training rows, each given the others.

        With a row's block :math:`H` of the hat matrix, its residuals grow by :math:`(I - H)^{-1}`.
        """
        hat = views.weight * (features / (self.values + noise)) @ features.mT
        growth = torch.linalg.inv(torch.eye(hat.size(-1)).to(hat) - hat)
        mean = views.y - growth @ (views.y - features @ self.coefficients(noise))
        outside = (1 - features.square().sum(-1, keepdim=True)).clamp_min(0)
        return Moments(mean, outside + noise / views.weight * (growth.diagonal(dim1=1, dim2=2).unsqueeze(-1) - 1))


class Candidate(NamedTuple):
    """A fit at one lengthscale and one noise.

    :param loss: The negative log of the left-out likelihood times the prior.
    :param scale: For each of the ``T`` outputs, a classifier's inverse temperature or a regression's prior variance.
    :param offset: What is added to the ``T`` outputs.
    """

    loss: float
    regression: Regression
    noise: float
    scale: Tensor
    offset: Tensor


class EmbeddingFit:
    """Fits an :class:`EmbeddingGP` in closed form: exact up to 2,048 rows, and beyond with that many inducing points.

    :param embeddings: ``n x d``; or ``n x V x d``, with ``V`` augmented views of each row.
    :param y: Standardized targets ``n x T``; ``n`` class labels, from 0; or for several labels to a row, integers
        ``n x L`` that are 0 or 1.
    :param weights: How often each row was observed, ``n``.
    :ivar model: In float64. A classifier's goes with a softmax.
    :ivar noise: A regression's noise variances, ``T``.
    :ivar loss: The negative log of the left-out likelihood times the prior.

    >>> x = torch.randn(60, 8)
    >>> EmbeddingFit(x, (x[:, 0] > 0).long()).model(2 * torch.eye(8)[:1]).argmax(-1)
    tensor([1])
    """

    def __init__(self, embeddings: Tensor, y: Tensor, weights: Tensor | None = None) -> None:
        x, self.y = check_tensor("embeddings", embeddings), check_tensor("y", y)
        self.x, self.has_classes = x.unsqueeze(1) if x.dim() == 2 else x, not y.is_floating_point()
        if self.x.dim() != 3 or y.dim() not in (2, 2 - self.has_classes) or len(y) != len(x):
            raise ValueError(
                f"embeddings must be n x d, and y either n x T targets or n integer labels, but they are "
                f"{tuple(x.shape)} and {tuple(y.shape)}. Give one target as a column."
            )
        self.targets = (one_hot(y) if y.dim() == 1 else y).double()
        self.weights = torch.ones_like(self.targets[:, 0]) if weights is None else weights.double()
        self.offset = self.weights @ self.targets / self.weights.sum()
        self.center, self.scale = center_and_scale(self.x[permutation(len(x))[:MAX_POINTS]].flatten(0, 1).double())

        sample = permutation(len(x))[: MAX_SEARCH_POINTS // self.x.size(1)]
        best = min((self._best(sample, each) for each in LENGTHSCALES), key=lambda candidate: candidate.loss)
        self.best = best if len(sample) == len(x) else self._best(permutation(len(x)), best.regression.lengthscale)
        self.loss, self.noise, self.model = self.best.loss, self.best.noise * self.best.scale, self._model()

    def _model(self) -> EmbeddingGP:
        _, regression, noise, scale, offset = self.best
        points, weights = regression.points, regression.basis @ regression.coefficients(noise)
        state = {"center": self.center, "scale": self.scale, "lengthscale": points.new_tensor(regression.lengthscale)}
        state |= {"points": points, "weights": scale * weights if self.has_classes else weights, "offset": offset}
        state["outputscale"] = scale
        state["radius"] = max((chunk.double() - self.center).norm(dim=-1).max() for chunk in self.x.split(CHUNK_ROWS))
        if not self.has_classes:
            state["root"] = regression.basis * (regression.values / (regression.values + noise)).sqrt()
        model = EmbeddingGP(len(points), points.size(1), len(offset), not self.has_classes).to(points)
        model.load_state_dict(state)
        return model.eval()

    def _views(self, rows: Tensor) -> Views:
        z = about_unit_length(self.x[rows].double() - self.center, self.scale)
        return Views(z, (self.targets[rows] - self.offset).unsqueeze(1), self.weights[rows].view(-1, 1, 1) / z.size(1))

    def _best(self, rows: Tensor, lengthscale: float) -> Candidate:
        """:param rows: In random order."""
        regression = Regression(self._views(rows), MAX_POINTS, lengthscale)
        views = self._views(rows := rows[: MAX_LEFT_OUT // self.x.size(1)])
        features, labels, candidates = regression.features(views.z), self.y[rows], []
        # What each view counts for. Together they make Kish's effective number of rows.
        counts = views.weight / views.weight.square().sum() * views.weight.sum() / views.z.size(1)
        if labels.dim() == 1:  # the only row of its class says nothing of how well that class is predicted
            counts = counts * (labels.bincount()[labels] > 1).to(counts).view(-1, 1, 1)
        for share in NOISES:
            noise = share * (1 - math.exp(-(lengthscale**-2)))
            latent = regression.left_out(features, views, noise)
            if self.has_classes:
                loss, scale, offset = _fit_logits(latent.mean, labels, counts, self.offset)
            else:
                loss, scale, offset = *_fit_scales(latent, views, counts, noise), self.offset
            loss += _penalty(math.log(share), NOISE_PRIOR) + _penalty(math.log(lengthscale), LENGTHSCALE_PRIOR)
            candidates.append(Candidate(loss, regression, noise, scale, offset))
        return min(candidates, key=lambda candidate: candidate.loss)

    def left_out(self, rows: Tensor) -> Moments:
        """The outputs at the first view of these ``m`` training rows, each given the others: ``m x T``."""
        (_, regression, noise, scale, offset), views = self.best, self._views(rows)
        mean, variance = (part[:, 0] for part in regression.left_out(regression.features(views.z), views, noise)[:2])
        if self.has_classes:
            return Moments(offset + scale * mean, torch.zeros_like(mean))
        return Moments(offset + mean, scale * variance)

    def losses(self, rows: Tensor) -> Tensor:
        """The weighted negative log likelihood of each of these training rows, given the others."""
        (mean, variance, _), y = self.left_out(rows), self.y[rows]
        if self.has_classes:
            losses = -_label_log_probs(mean, y)
        else:
            losses = -torch.distributions.Normal(mean, (variance + self.noise).sqrt()).log_prob(y).sum(-1)
        return losses * self.weights[rows] / self.weights[rows].mean()


def _penalty(value: float, prior: tuple[float, float]) -> float:
    return ((value - prior[0]) / prior[1]) ** 2 / 2


def _fit_scales(latent: Moments, views: Views, counts: Tensor, noise: float) -> tuple[float, Tensor]:
    """The loss, and the output scales that give the left-out errors a mean square of 1."""
    variance = latent.variance + noise / (views.weight * views.z.size(1))
    total = counts.expand_as(variance).sum()
    scale = ((counts * (views.y - latent.mean).square() / variance).sum((0, 1)) / total).clamp_min(MIN_NOISE)
    return (counts * (scale * variance).log()).sum().item() / 2, scale


def _label_log_probs(logits: Tensor, labels: Tensor) -> Tensor:
    """For logits ``... x n x C``: under a softmax, or for labels ``n x C`` under a probit for each. ``... x n``."""
    if labels.dim() > 1:
        return torch.special.log_ndtr(logits * (2 * labels - 1)).sum(-1)
    return (logits.log_softmax(-1) * one_hot(labels, logits.size(-1))).sum(-1)


@torch.enable_grad()
def _fit_logits(means: Tensor, labels: Tensor, counts: Tensor, shares: Tensor) -> tuple[float, Tensor, Tensor]:
    r"""The loss, and the factors and offsets of the logits :math:`e^a (C p)^{-g} \mu + b \log p`.

    :param shares: :math:`p`, those of the :math:`C` classes. The regression shrinks the rare ones most. For
        several labels to a row, :math:`4 p (1 - p)` takes the place of :math:`C p`, and the probit that of the log.
    """
    sizes, baseline = len(shares) * shares, shares.log()
    if labels.dim() > 1:
        shares = (shares * len(labels) + 0.5) / (len(labels) + 1)
        sizes, baseline = 4 * shares * (1 - shares), torch.special.ndtri(shares)
    prior_mean, prior_stddev = means.new_tensor(SOFTMAX_PRIORS).unbind(-1)
    raw = prior_mean.clone().requires_grad_()
    optimizer = torch.optim.LBFGS([raw], tolerance_change=1e-3, line_search_fn="strong_wolfe")

    def factors() -> Tensor:
        return raw[0].exp() * sizes ** -raw[1]

    def loss() -> Tensor:
        log_probs = _label_log_probs((factors() * means + raw[2] * baseline).transpose(0, 1), labels)
        value = ((raw - prior_mean) / prior_stddev).square().sum() / 2
        value = value - (counts.flatten() * log_probs).sum()
        (raw.grad,) = torch.autograd.grad(value, raw)
        return value.detach()

    optimizer.step(loss)
    return loss().item(), factors().detach(), raw[2].detach() * baseline
