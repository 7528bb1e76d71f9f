r"""Fits an :class:`EmbeddingGP`. Leaving each row out in turn gives its hyperparameters and its calibration.

Classes are regressed on as indicators, and a softmax is fitted to the left-out predictions: probabilistic least-squares
classification (Rasmussen and Williams, 2006, section 6.5). An augmented row has ``V`` views, which share its weight and
are left out together.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot

from ..linalg.moments import Moments
from ..nn import collect_statistics
from ..nn.backbone import Embeddings
from ..nn.backbone_extractor import BackboneExtractor
from .embedding_gp import EmbeddingGP, log_kernel
from .learner import Learner
from .likelihoods import likelihood_for
from .rows import MIN_NOISE, Rows

MAX_POINTS, MAX_SEARCH_POINTS, MAX_LEFT_OUT = 2048, 768, 4096
CHUNK_ROWS = 1024
JITTER = 1e-8
MAX_DRAW_SHARE, NUM_CHECKED_ROWS, MAX_HALVINGS = 0.05, 256, 20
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
        self.points, self.lengthscale = points[torch.randperm(len(points))[:max_points]], lengthscale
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


class EmbeddingLearner(Learner):
    """Its model is fitted when it is made.

    :param extractor: One whose backbone passes the embeddings on.
    :param rows: With embeddings ``n x d``, or ``n x V x d``.
    """

    model: EmbeddingGP
    route = "dense"
    batch_size = 256
    has_closed_form = True

    def __init__(self, extractor: BackboneExtractor, rows: Rows, device: torch.device) -> None:
        super().__init__(extractor, likelihood_for(rows, 1.0)[0])
        self.to(device, torch.float64)
        extractor.initialize_from_inputs(rows.sample(MAX_POINTS).x.flatten(0, -2), None)
        targets, weight = self._targets(rows), rows.weight.to(device, torch.float64)
        self._center = weight @ targets / weight.sum()

        num_views = rows.x.shape[1:-1].numel()
        sample = rows.sample(MAX_SEARCH_POINTS // num_views)
        best = min((self._best(sample, each) for each in LENGTHSCALES), key=lambda candidate: candidate.loss)
        self._fit = best if sample.size == rows.size else self._best(rows, best.regression.lengthscale)
        _, regression, noise, scale, offset = self._fit
        weights, parts = regression.basis @ regression.coefficients(noise), (regression.lengthscale, regression.points)
        if rows.num_classes:
            self.model = EmbeddingGP(extractor, *parts, scale * weights, offset)
        else:
            root = regression.basis * (regression.values / (regression.values + noise)).sqrt()
            self.model = EmbeddingGP(extractor, *parts, weights, offset, root, scale)

    @property
    def noise(self) -> Tensor:
        return self._fit.noise * self._fit.scale

    @property
    def loss(self) -> float:
        """See :class:`Candidate`."""
        return self._fit.loss

    def _targets(self, rows: Rows) -> Tensor:
        return (one_hot(rows.y, rows.num_classes) if rows.num_classes else rows.y).to(self.device, torch.float64)

    def _views(self, rows: Rows) -> Views:
        extractor = self.model if isinstance(self.model, BackboneExtractor) else self.model.extractor
        z = extractor.normalized(rows.x.as_subclass(Embeddings)).view(rows.size, -1, rows.x.size(-1))
        weight = rows.weight.to(z).view(-1, 1, 1) / z.size(1)
        return Views(z, (self._targets(rows) - self._center).unsqueeze(1), weight)

    def _best(self, rows: Rows, lengthscale: float) -> Candidate:
        regression = Regression(self._views(rows), MAX_POINTS, lengthscale)
        views = self._views(rows := rows.sample(MAX_LEFT_OUT // rows.x.shape[1:-1].numel()))
        features, candidates = regression.features(views.z), []
        # What each view counts for. Together they make Kish's effective number of rows.
        counts = views.weight / views.weight.square().sum() * views.weight.sum() / views.z.size(1)
        if rows.num_classes:  # the only row of its class says nothing of how well that class is predicted
            counts = counts * (rows.y.bincount()[rows.y] > 1).to(counts).view(-1, 1, 1)
        for share in NOISES:
            noise = share * (1 - math.exp(-(lengthscale**-2)))
            latent = regression.left_out(features, views, noise)
            if rows.num_classes:
                loss, scale, offset = _fit_softmax(latent.mean, rows.y.to(self.device), counts, self._center)
            else:
                loss, scale, offset = *_fit_scales(latent, views, counts, noise), self._center
            loss += _penalty(math.log(share), NOISE_PRIOR) + _penalty(math.log(lengthscale), LENGTHSCALE_PRIOR)
            candidates.append(Candidate(loss, regression, noise, scale, offset))
        return min(candidates, key=lambda candidate: candidate.loss)

    def left_out(self, rows: Rows) -> Moments:
        """The outputs at the first view of some training ``rows``, each given the others: ``n x T``."""
        (_, regression, noise, scale, offset), views = self._fit, self._views(rows)
        mean, variance = (part[:, 0] for part in regression.left_out(regression.features(views.z), views, noise)[:2])
        if rows.num_classes:
            return Moments(offset + scale * mean, torch.zeros_like(mean))
        return Moments(offset + mean, scale * variance)

    def losses(self, rows: Rows) -> Tensor:
        """The weighted negative log likelihood of each of some training ``rows``, given the others."""
        (mean, variance, _), y = self.left_out(rows), rows.y.to(self.device)
        if rows.num_classes:
            losses = cross_entropy(mean, y, reduction="none")
        else:
            losses = -torch.distributions.Normal(mean, (variance + self.noise).sqrt()).log_prob(y).sum(-1)
        return losses.cpu() * rows.weight / rows.weight.mean()

    def condition(self, rows: Rows) -> None:
        """Collect the draws, and halve their spread, as four times the batch size would, until they are small enough.

        The hyperparameters were chosen without draws, so these may add only ``MAX_DRAW_SHARE`` to the squared error.
        """
        extractor, sample = self.model.extractor, rows.sample(NUM_CHECKED_ROWS)
        collect_statistics(extractor, rows.first_views().input_loader(self.batch_size))
        (_, regression, noise, scale, _), views = self._fit, self._views(sample)
        errors = regression.left_out(regression.features(views.z), views, noise).mean - views.y
        limit = MAX_DRAW_SHARE * (errors * scale if rows.num_classes else errors).square().mean()

        x, (project, norm) = sample.first_views().x.as_subclass(Embeddings), extractor.network
        components, usual = project(extractor.normalized(x)), (norm.bias, norm.weight.square() - norm.eps)
        plain, statistics = self.model.moments(x, components.unsqueeze(0)).mean, (extractor.means, extractor.variances)
        for _ in range(MAX_HALVINGS):
            features = (components - statistics[0].unsqueeze(1)) / (statistics[1].unsqueeze(1) + norm.eps).sqrt()
            if (self.model.moments(x, norm.bias + norm.weight * features).mean - plain).square().mean() <= limit:
                break
            statistics = (statistics[0] + usual[0]) / 2, (statistics[1] + usual[1]) / 2
        extractor.store_statistics(*statistics)


def _penalty(value: float, prior: tuple[float, float]) -> float:
    return ((value - prior[0]) / prior[1]) ** 2 / 2


def _fit_scales(latent: Moments, views: Views, counts: Tensor, noise: float) -> tuple[float, Tensor]:
    """The loss, and the output scales that give the left-out errors a mean square of 1."""
    variance = latent.variance + noise / (views.weight * views.z.size(1))
    total = counts.expand_as(variance).sum()
    scale = ((counts * (views.y - latent.mean).square() / variance).sum((0, 1)) / total).clamp_min(MIN_NOISE)
    return (counts * (scale * variance).log()).sum().item() / 2, scale


@torch.enable_grad()
def _fit_softmax(means: Tensor, labels: Tensor, counts: Tensor, shares: Tensor) -> tuple[float, Tensor, Tensor]:
    r"""The loss, and the factors and offsets of the logits :math:`e^a (C p)^{-g} \mu + b \log p`.

    :param shares: :math:`p`, those of the :math:`C` classes. The regression shrinks the rare ones most.
    """
    prior_mean, prior_stddev = means.new_tensor(SOFTMAX_PRIORS).unbind(-1)
    raw = prior_mean.clone().requires_grad_()
    optimizer = torch.optim.LBFGS([raw], tolerance_change=1e-3, line_search_fn="strong_wolfe")

    def factors() -> Tensor:
        return raw[0].exp() * (len(shares) * shares) ** -raw[1]

    def loss() -> Tensor:
        log_probs = (factors() * means + raw[2] * shares.log()).log_softmax(-1)
        value = ((raw - prior_mean) / prior_stddev).square().sum() / 2
        value = value - (counts * log_probs.take_along_dim(labels.view(-1, 1, 1), -1)).sum()
        (raw.grad,) = torch.autograd.grad(value, raw)
        return value.detach()

    optimizer.step(loss)
    return loss().item(), factors().detach(), raw[2].detach() * shares.log()
