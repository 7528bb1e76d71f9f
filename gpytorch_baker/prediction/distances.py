"""How far an embedding lies from those of the training inputs."""

from typing import Any

import torch
from sklearn.covariance import ledoit_wolf_shrinkage
from torch import Tensor, nn

from .._utils.upgrades import Upgradable

MIN_SHRINKAGE = 1e-3
MIN_LENGTH_SPREAD = 0.05  # of the log length, for embeddings that come normalized
TINY = 1e-30


class Distances(Upgradable, nn.Module):
    r"""Two distances of :math:`z = e / \|e\|`: to the nearest class, and to the nearest training row.

    .. math:: \log \Big( \min_c (z - \mu_c)^T \Sigma^{-1} (z - \mu_c) + s^2 \Big), \qquad \min_i \|z - z_i\|

    The first is Mahalanobis++ (Mueller and Hein, 2025), with Ledoit and Wolf's shrinkage of the covariance within the
    classes. :math:`s` is the standard score of :math:`\log \|e\|`, so that an input of another scale is far too. The
    second is that of Sun et al. (2022). Where :math:`e` itself is :math:`r > 1` times as far from the nearest
    training embedding as any of those is, the first gains :math:`2 \log r`.

    :param embeddings: Of the training inputs, ``n x d``.
    :param labels: Their classes, ``n``. With None they are one class.
    :ivar left_out: The distances of each of them from the others, ``n x 2``.
    :ivar is_typical: False for the only row of a class. Left out, it is of an unknown class.

    >>> distances = Distances(torch.tensor([[1.0, 0.0], [1.0, 0.1], [1.0, -0.1]]), None)
    >>> distances(torch.tensor([[0.0, 1.0]])) > distances.left_out.amax(0)
    tensor([[True, True]])
    """

    points: Tensor
    whitening: Tensor
    centers: Tensor
    length: Tensor
    left_out: Tensor
    reach: Tensor

    def __init__(self, embeddings: Tensor, labels: Tensor | None) -> None:
        super().__init__()
        distinct, inverse = embeddings.double().unique(dim=0, return_inverse=True)
        classes = torch.zeros(len(distinct), dtype=torch.long, device=inverse.device)
        if labels is not None and len(labels.unique()) < len(distinct):  # a covariance needs two rows of a class
            classes = classes.scatter_reduce(0, inverse, labels.unique(return_inverse=True)[1].to(classes), "amax")
        _, classes, counts = classes.unique(return_inverse=True, return_counts=True)
        z = nn.functional.normalize(distinct, dim=-1)
        means = z.new_zeros(len(counts), z.size(-1)).index_add(0, classes, z) / counts.unsqueeze(-1)
        residuals, count = z - means[classes], len(z)

        shrinkage = ledoit_wolf_shrinkage(residuals.numpy(force=True), assume_centered=True) if count > 1 else 1.0
        shrinkage = min(max(float(shrinkage), MIN_SHRINKAGE), 1)
        covariance, identity = residuals.mT @ residuals / count, torch.eye(z.size(-1)).to(z)
        shrunk = (1 - shrinkage) * covariance + shrinkage * covariance.diagonal().mean().clamp_min(1e-12) * identity
        whitening = torch.linalg.solve_triangular(torch.linalg.cholesky(shrunk), identity, upper=False)
        spread, usual = torch.std_mean(_log_lengths(distinct), correction=0)
        self.register_buffer("points", z.float())
        self.register_buffer("whitening", whitening)
        self.register_buffer("centers", means @ whitening.mT)
        self.register_buffer("length", torch.stack([usual, spread.clamp_min(MIN_LENGTH_SPREAD)]))

        # Without row i, its class's mean moves away, and the covariance loses a term: Sherman and Morrison's formula.
        white, own = z @ whitening.mT, residuals @ whitening.mT
        growth = (counts / (counts - 1).clamp_min(1))[classes].unsqueeze(-1).to(z)
        is_own = nn.functional.one_hot(classes, len(counts)).bool()
        factor = torch.where(is_own, growth, 1)
        squares = (factor * torch.cdist(white, self.centers)).square()
        products = factor * ((white * own).sum(-1, keepdim=True) - own @ self.centers.mT)
        share = (1 - shrinkage) * growth / count
        squares += share * products.square() / (1 - share * own.square().sum(-1, keepdim=True)).clamp_min(1e-12)
        squares.masked_fill_(is_own & (counts == 1) & (count > 1), torch.inf)
        nearest = torch.cdist(z, z).fill_diagonal_(torch.inf if count > 1 else 0)
        self.register_buffer("left_out", self._least(squares, nearest, distinct)[inverse])
        reach = torch.cdist(distinct, distinct).fill_diagonal_(torch.inf).amin(-1).max()
        self.register_buffer("reach", torch.cat([reach.view(1), distinct.norm(dim=-1)]))  # then each point's length
        self.is_typical = ((counts > 1) | (counts.max() == 1))[classes][inverse]

    def forward(self, embeddings: Tensor) -> Tensor:
        """``n x 2``"""
        embeddings, points = embeddings.double(), self.points.double()
        z = embeddings / _log_lengths(embeddings).exp().unsqueeze(-1)
        squares = torch.cdist(z @ self.whitening.double().mT, self.centers.double(), p=2).square()
        first, second = self._least(squares, torch.cdist(z, points, p=2), embeddings).unbind(-1)
        if len(self.reach):
            nearest = torch.cdist(embeddings, points * self.reach[1:, None].double(), p=2).amin(-1)
            first = first + 2 * (nearest / self.reach[0]).clamp_min(1).log()
        return torch.stack([first, second], -1)

    def _least(self, squares: Tensor, distances: Tensor, embeddings: Tensor) -> Tensor:
        score = (_log_lengths(embeddings) - self.length[0]) / self.length[1]
        return torch.stack([(squares.amin(-1) + score.square()).clamp_min(TINY).log(), distances.amin(-1)], -1)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:  # type: ignore[override]
        for name in ("points", "centers", "left_out", "reach"):  # which have as many rows as the training data gave
            if (stored := state.get(prefix + name)) is not None:
                setattr(self, name, getattr(self, name).new_empty(len(stored), *getattr(self, name).shape[1:]))
        super()._load_from_state_dict(state, prefix, *args)


def _log_lengths(embeddings: Tensor) -> Tensor:
    return (embeddings * embeddings).sum(-1).clamp_min(TINY).log() / 2
