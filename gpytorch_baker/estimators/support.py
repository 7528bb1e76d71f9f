"""How far an input is from the training rows, for a network whose own variance does not grow with that distance."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from .._utils.host import is_traced
from ..linalg.moments import Moments

MAX_ROWS = 2048
USUAL_SHARE = 0.99  # of the training rows lie within the radius of another


class Support(NamedTuple):
    r"""Beyond the training rows, the prediction reverts to the prior, over the fitted function's own lengthscale.

    .. math:: w(x) = 1 - \exp\big(-(s \max(0, d(x) - r))^2\big)

    :math:`w` is the prior's share, and :math:`d` the distance to the nearest of ``points``.

    :param points: Some training rows, in standard units.
    :param radius: :math:`r`, the distance at which even a training row may lie from the others.
    :param slope: :math:`s`, the function's change between neighbours for each unit of distance, in its own deviations.
    """

    points: np.ndarray
    radius: float
    slope: float

    @classmethod
    def of(cls, points: np.ndarray, values: np.ndarray) -> "Support":
        """:param values: The fitted function at two or more distinct ``points``, ``n x T``."""
        distances, nearest = (part[:, 0] for part in KDTree(points).query(points, [2]))
        change = np.square(values - values[nearest]).sum() / max(values.var(0).sum(), np.finfo(float).tiny)
        slope = max(change / np.square(distances).sum(), 1 / points.shape[1]) ** 0.5  # at least a linear function's
        return cls(points, float(np.quantile(distances, USUAL_SHARE)), slope)

    def prior_share(self, x: Tensor) -> Tensor:
        """:math:`w`, ``n x 1``."""
        points, chunks = torch.tensor(self.points), [x] if is_traced(x) else x.cpu().split(MAX_ROWS)
        distances = torch.cat([torch.cdist(chunk.double(), points, p=2).amin(-1, keepdim=True) for chunk in chunks])
        return 1 - (-(self.slope * (distances - self.radius).clamp_min(0)).square()).exp()

    def added_variance(self, x: Tensor, mean: Tensor) -> Tensor:
        """For standardized targets: that share of the squared error, if they follow a standard Normal."""
        return self.prior_share(x) * (1 + mean.mean(0).square())

    def apply(self, latent: Moments, x: Tensor, is_regression: bool) -> Moments:
        """A regression keeps its mean and widens, and logits shrink towards equal probabilities."""
        if is_regression:
            return Moments(latent.mean, latent.variance + self.added_variance(x, latent.mean))
        return Moments((1 - self.prior_share(x)) * latent.mean, latent.variance)
