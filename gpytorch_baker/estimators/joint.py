"""A regressor's joint covariance and joint samples.

What the calibration or a gap adds to a row's variance is independent of the other rows.
"""

from contextlib import suppress
from typing import Any

import torch
from linear_operator import LinearOperator
from linear_operator.operators import BlockInterleavedLinearOperator, DiagLinearOperator
from linear_operator.utils.cholesky import psd_safe_cholesky
from torch import Tensor

from .._utils.host import LAZY_EVALUATION
from .._utils.precision import full_precision
from .._utils.seeds import PassingGenerator, new_seed, normal_like
from ..kernels.random_features import NoFeaturesError
from ..likelihoods.transformed import LogNormal, Rescaled
from ..linalg.kernel_matrices import dense_float64
from ..linalg.moments import Moments
from ..prediction import Prediction
from .outputs import each_output, observations_of, outputs_last
from .predictor import Predictor

SAMPLE_BLOCK = 2048
SAMPLE_JITTER = 1e-8  # a smooth function's covariance is singular up to rounding


@torch.no_grad()
def covariance(predictor: Predictor, x: Tensor) -> Tensor:
    """Of the latent function, in the user's units: ``T x n x n``."""
    assert predictor.targets is not None
    features = predictor.features(x).to(predictor.parts.like.device)
    joint = each_output(predictor.frozen.covariance(features).double().cpu(), len(x))
    joint = joint * (torch.tensor(predictor.targets.scale) * predictor.correction.spread).square().view(-1, 1, 1)
    variance = Prediction(predictor.observations(predictor.outputs(x))).variance.view(len(x), -1).mT
    shares = (variance / joint.diagonal(dim1=1, dim2=2).clamp_min(1e-300)).clamp_max(1).sqrt().unsqueeze(-1)
    return (shares * joint * shares.mT).diagonal_scatter(variance, dim1=1, dim2=2)


@torch.no_grad()
def expected_values(predictor: Predictor, observations: Any, f: Tensor) -> Tensor:
    """The mean of each of these ``observations``, given its latent values ``S x n x T`` in the user's units."""
    if isinstance(observations, LogNormal):
        variances = observations.inner.moments()[1]
        return (f + (variances - observations.latent.variance).mean(0) / 2).exp()
    if predictor.parts.is_gaussian:
        return f
    if not isinstance(observations, Rescaled):
        return observations.conditional(f).mean.unsqueeze(-1)
    center, scale = observations.center, observations.scale
    return (
        center + scale * observations_of(predictor.parts.likelihood, Moments((f - center) / scale, 0 * f)).moments()[0]
    )


@torch.no_grad()
@full_precision()
def sample(
    predictor: Predictor, x: Tensor, count: int, observed: bool, noise: Tensor | None, exposure: Tensor | None
) -> Tensor:
    """``count x n x T``, under the draws of a prediction. Call it within ``private_generator``."""
    assert predictor.targets is not None
    features, correction = predictor.features(x), predictor.correction
    raw, outputs = predictor.run(features), predictor.outputs(x)
    draws, joint = _deviations(predictor, features.to(predictor.parts.like.device), raw.mean, count)
    spread = (correction.smoothing / len(raw.mean)) ** 0.5 * (raw.mean - raw.mean.mean(0))
    joint += torch.tensordot(normal_like(spread.new_empty(count, len(spread))), spread, 1)  # as the draws' means vary
    correlated = correction._replace(noise=0.0).apply(raw.latent).variance
    shares = (outputs.variance / correlated.clamp_min(1e-300)).clamp_max(1)[draws].sqrt()
    independent = (outputs.variance - correlated).clamp_min(0)[draws].sqrt() * normal_like(joint)
    observations, scale = predictor.observations(outputs, noise, exposure), torch.tensor(predictor.targets.scale)
    f = observations.latent.mean[draws] + scale * (correction.spread * shares * joint + independent)
    if not observed:
        return expected_values(predictor, observations, f)
    with PassingGenerator():
        return observations.under(draws).sample(f).view_as(f).double()


def _deviations(predictor: Predictor, x: Tensor, means: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The draws of ``count`` samples, and their deviations from those draws' ``means``, ``count x n x T``.

    They are sample paths. For a model that has none, they are joint within blocks of rows.
    """
    frozen = predictor.frozen
    with suppress(NoFeaturesError), LAZY_EVALUATION:  # paths need a lazy kernel matrix
        paths = frozen.sample_paths(count, seed=new_seed())
        return paths.draws, outputs_last(paths(x), predictor.parts) - means[paths.draws]
    with PassingGenerator():
        draws = torch.randint(len(means), (count,))
    joint = normal_like(means.new_empty(count, *means.shape[1:]))
    for block, white in zip(x.split(SAMPLE_BLOCK), joint.split(SAMPLE_BLOCK, 1), strict=True):
        used = draws.unique().tolist()
        for draw, matrix in zip(used, frozen.draw_covariances(block, used), strict=True):
            white[draws == draw] = _correlate(matrix, white[draws == draw])
    return draws, joint


def _correlate(matrix: LinearOperator, white: Tensor) -> Tensor:
    """Give standard Normal values ``S x n x T`` the covariance of outputs that are independent of each other."""
    if isinstance(matrix, DiagLinearOperator):
        return white * matrix.diagonal().view(white.shape[1:]).to(white).sqrt()
    each = matrix.base_linear_op if isinstance(matrix, BlockInterleavedLinearOperator) else matrix
    matrices = dense_float64(each).cpu()
    factor = psd_safe_cholesky(matrices + SAMPLE_JITTER * torch.eye(white.size(1), dtype=torch.float64))
    return (factor @ white.permute(2, 1, 0)).permute(2, 1, 0)
