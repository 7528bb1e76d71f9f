"""The interface of a posterior: a model under one draw, conditioned on its data."""

from collections.abc import Callable
from typing import Any

import torch
from linear_operator import LinearOperator
from linear_operator.operators import BlockDiagLinearOperator, DenseLinearOperator, DiagLinearOperator
from torch import Tensor, nn

from ..kernels.random_features import NoFeaturesError
from ..linalg.moments import Moments


class Posterior(nn.Module):
    """A model under one draw, conditioned on its data. Prediction, export and the estimators use only this.

    A subclass needs :meth:`forward`. It must change nothing while it runs, since threads may share it. A model chooses
    its own with a method ``build_posterior()``.

    :param model: A private copy in eval mode, whose weights will not change.
    :ivar num_bytes: The size of what it keeps that grows with the square of the training rows. If that is too much for
        all draws together, each is built anew for each prediction.
    """

    num_bytes = 0

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model: Any = model

    def forward(self, *inputs: Tensor) -> Moments:
        """The latent moments at each row."""
        raise NotImplementedError

    def covariance(self, *inputs: Tensor) -> LinearOperator:
        """The joint latent covariance, ``... x nT x nT``, with the ``T`` outputs of a row next to each other."""
        raise TypeError(f"A {type(self).__name__} has no joint covariance. Give that class a covariance method.")

    def updated(self, inputs: tuple[Tensor, ...], y: Tensor, noise: Tensor) -> "Posterior":
        """A posterior that has seen further rows. This one stays as it is.

        :param y: ``... x n x T``
        :param noise: The covariance of the noise in each row, ``... x n x T x T``.
        """
        raise TypeError("Only an exact GP or a variational one can be updated. Train on all rows, and freeze again.")

    def sample_paths(self, count: int, generator: torch.Generator) -> Callable[..., Tensor]:
        """A function from inputs to the values of ``count`` fixed samples of the latent one, ``... x nT x count``."""
        raise NoFeaturesError(
            "Only a variational GP, or an exact one with a Cholesky factor or a feature kernel, has sample paths. "
            "Sample from the joint covariance at the points that you need."
        )


def noise_operator(blocks: Tensor) -> LinearOperator:
    """The covariance of all the noise, from that of each row: ``... x n x T x T``."""
    return (
        DiagLinearOperator(blocks[..., 0, 0])
        if blocks.size(-1) == 1
        else BlockDiagLinearOperator(DenseLinearOperator(blocks))
    )
