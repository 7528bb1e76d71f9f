"""A regressor's joint covariance and joint samples.

What the calibration or a gap adds to a row's variance is independent of the other rows, but that the rows of one new
level share it. Targets that were fitted apart are mixed by the root of their errors' correlation.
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
from ..likelihoods.transformed import Exponentiated, LogNormal, Rescaled
from ..linalg.kernel_matrices import dense_float64
from ..linalg.moments import Moments, symmetric_root
from ..prediction import Prediction
from .outputs import each_output, is_long, model_rows, observations_of, outputs_last
from .predictor import Predictor
from .recipes import is_structural

SAMPLE_BLOCK = 2048
SAMPLE_JITTER = 1e-8  # a smooth function's covariance is singular up to rounding


@torch.no_grad()
def covariance(predictor: Predictor, x: Tensor, across_targets: bool) -> Tensor:
    """Of the latent function, in the user's units: ``n x n``, ``T x n x n``, or across targets ``n x T x n x T``."""
    assert predictor.targets is not None
    parts, units = predictor.parts, torch.tensor(predictor.targets.scale)
    joint = predictor.frozen.covariance(model_rows(predictor.features(x), parts)).double().cpu()
    each, identity = each_output(joint, len(x)), torch.eye(len(units), dtype=torch.float64)
    own = each.diagonal(dim1=1, dim2=2).clamp_min(1e-300).mT
    variance = Prediction(predictor.observations(predictor.outputs(x))).variance.view(len(x), -1)
    shared = (
        variance if predictor.targets.takes_log else variance.minimum(own * (units * predictor.correction.spread) ** 2)
    )
    root = identity if predictor.correlation is None else symmetric_root(predictor.correlation)
    correlations, ids = each / (own.mT.unsqueeze(-1) * own.mT.unsqueeze(-2)).sqrt(), _new_level_ids(predictor, x)
    stddev, rest, is_same = shared.sqrt(), (variance - shared).sqrt(), (ids.unsqueeze(-1) == ids).double()
    if not across_targets:
        mixed = torch.einsum("ts,sij,it,jt->tij", root.square(), correlations, stddev, stddev)
        return (mixed + torch.einsum("ij,it,jt->tij", is_same, rest, rest)).squeeze(0)
    if is_long(parts):
        mixed = joint.view(*own.shape, *own.shape) / (own[..., None, None] * own).sqrt()
    else:
        mixed = torch.einsum("ts,us,sij->itju", root, root, correlations)
    independent = torch.einsum("ij,tu,it,ju->itju", is_same, root @ root, rest, rest)
    return mixed * stddev[..., None, None] * stddev + independent


def _new_level_ids(predictor: Predictor, x: Tensor) -> Tensor:
    """A number for each row. Rows share it if the levels that they have no features for are the same."""
    if predictor.inputs is None:
        return torch.arange(len(x))
    is_new = predictor.inputs.known(x).isnan() & ~x.isnan()
    own = torch.arange(len(x)).where(~is_new.any(1), -1).unsqueeze(-1)
    return torch.cat([x.where(is_new, -1), own], 1).unique(dim=0, return_inverse=True)[1]


@torch.no_grad()
def expected_values(predictor: Predictor, observations: Any, f: Tensor) -> Tensor:
    """The mean of each of these ``observations``, given its latent values ``S x n x T`` in the user's units."""
    if isinstance(observations, LogNormal):
        variances = observations.inner.moments()[1]
        return (f + (variances - observations.latent.variance).mean(0) / 2).exp()
    if isinstance(observations, Exponentiated):
        return observations.expected(f)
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
    draws, joint = _deviations(predictor, model_rows(features, predictor.parts), raw.mean, count)
    spread = (correction.smoothing / len(raw.mean)) ** 0.5 * (raw.mean - raw.mean.mean(0))
    joint += torch.tensordot(normal_like(spread.new_empty(count, len(spread))), spread, 1)  # as the draws' means vary
    correlated = correction._replace(noise=0.0).apply(raw.latent).variance
    shares = (outputs.variance / correlated.clamp_min(1e-300)).clamp_max(1)[draws].sqrt()
    white = normal_like(joint)[:, _new_level_ids(predictor, x)]
    if predictor.correlation is not None:
        root, stddev = symmetric_root(predictor.correlation), raw.variance[draws].clamp_min(1e-300).sqrt()
        joint, white = (joint / stddev) @ root * stddev, white @ root
    independent = (outputs.variance - correlated).clamp_min(0)[draws].sqrt() * white
    observations = predictor.observations(outputs, noise, exposure)
    scale = (observations.latent.variance / outputs.variance.clamp_min(1e-300)).sqrt()[draws]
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
    if len(x) > SAMPLE_BLOCK or not is_structural(predictor.parts.recipe):  # whose many terms make paths slow
        with suppress(NoFeaturesError), LAZY_EVALUATION:  # paths need a lazy kernel matrix
            paths = frozen.sample_paths(count, seed=new_seed())
            return paths.draws, outputs_last(paths(x), predictor.parts) - means[paths.draws]
    with PassingGenerator():
        draws = torch.randint(len(means), (count,))
    joint = normal_like(means.new_empty(count, *means.shape[1:]))
    values = joint.view(count, len(x), -1)  # in the long layout, with a row for each output
    for block, white in zip(x.split(SAMPLE_BLOCK), values.split(SAMPLE_BLOCK, 1), strict=True):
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
