"""A fitted model with all that turns its outputs into predictions in the user's units. It is what a pickle holds."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gpytorch.likelihoods import Likelihood
from linear_operator import LinearOperator
from linear_operator.operators import BlockInterleavedLinearOperator, DiagLinearOperator
from linear_operator.utils.cholesky import psd_safe_cholesky
from torch import Tensor, nn

from .._utils.host import replicate
from .._utils.parameters import state_fingerprint
from .._utils.precision import full_precision
from ..bridge import bridges
from ..draws import STATE_FORMAT, check_format
from ..linalg.kernel_matrices import dense_float64
from ..linalg.moments import Moments
from ..prediction import Frozen, Prediction, freeze
from .calibration import Correction, ValidationResult, calibrate_classes, calibrate_regression, widening
from .likelihoods import median_noise, noise_of, observations_of, outputs_last
from .rows import Rows
from .support import MAX_ROWS, Support
from .units import Units

MAX_CALIBRATION_ROWS = 512
MAX_LEFT_OUT_ROWS = 1024
MAX_NOISE_ROWS = 4096
SAMPLE_BLOCK = 2048
SAMPLE_JITTER = 1e-8  # a smooth function's covariance is singular up to rounding


@dataclass(eq=False)
class Predictor:
    """Freezes the model on first use. The factorizations are large and quick to redo, so they are never stored.

    :param likelihood: None for regression.
    :param inputs: None for inputs that the model takes as they are.
    :param targets: None for classes.
    :param noise: The noise variance of each standardized target. With a ``noise_model`` it is only a summary.
    :param correction: Its ``noise`` is added to the latent variance.
    :param noise_model: A likelihood whose noise differs from place to place.
    :param added_noise: What the calibration adds to the noise of ``noise_model``.
    :param uses_medians: Predict with the medians of the random weights, in the place of draws.
    :param support: For a model that does not widen by itself far from the training rows.
    """

    model: nn.Module
    likelihood: Likelihood | None
    num_draws: int | None
    seed: int
    inputs: Units | None
    targets: Units | None
    noise: Tensor | None = None
    correction: Correction = Correction()  # noqa: RUF009 (it is immutable)
    noise_model: Likelihood | None = None
    added_noise: Tensor | float = 0.0
    uses_medians: bool = False
    support: Support | None = None
    _frozen: Frozen | None = None
    _fingerprint: int | None = None  # of the model that was frozen

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_frozen": None, "format": STATE_FORMAT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format(state.pop("format"))
        if "smoothing" in state:  # release 0.2
            del state["is_batched"]
            state["correction"] = state["correction"]._replace(smoothing=state.pop("smoothing"))
        vars(self).update(state)

    def calibrate(self, validation: ValidationResult | None, rows: Rows, may_narrow: bool) -> None:
        """Set the correction. Its noise replaces one that all training ``rows`` share, and adds to a field's."""
        if rows.num_classes:
            self.correction = calibrate_classes(validation)
            return
        sample = rows.sample(MAX_CALIBRATION_ROWS)
        x = sample.x.to(next(self.model.parameters()).device)
        prediction = self.frozen.predict(x if self.inputs is None else x.double())
        if self.noise_model is not None:
            sample = sample._replace(noise=noise_of(prediction).mean(0))
        self.correction = calibrate_regression(validation, outputs_last(prediction), sample, rows.size, may_narrow)
        if self.noise_model is not None:
            self.added_noise, self.correction = self.correction.noise, self.correction._replace(noise=0.0)
            assert self.noise is not None
            self.noise = self.noise + self.added_noise
        elif rows.noise is None:
            self.noise, self.correction = torch.as_tensor(self.correction.noise), self.correction._replace(noise=0.0)

    @torch.no_grad()
    @full_precision()
    def widen(self, num_rows: int) -> None:
        """Set the correction of a nearest-neighbour GP, whose kernel was learned with fewer neighbours than it uses."""
        posteriors: Any = self.frozen.posteriors
        rows = torch.randperm(num_rows)[:MAX_LEFT_OUT_ROWS].to(posteriors[0].x.device)
        error, variance, noise = map(torch.stack, zip(*(each.leave_one_out(rows) for each in posteriors), strict=True))
        parts = error.mean(0), variance.mean(0) + error.var(0, correction=0), noise.mean(0)
        self.correction = widening(*(part.double().cpu() for part in parts))

    def find_support(self, rows: Rows) -> None:
        x = rows.x.double().unique(dim=0)
        if len(x) > 1:
            x = x[torch.randperm(len(x))[:MAX_ROWS]]
            values = outputs_last(self.frozen.predict(x.to(next(self.model.parameters()).device))).mean.mean(0)
            self.support = Support.of(x.numpy(), values.numpy())

    @torch.no_grad()
    def mean_noise(self, rows: Rows) -> Tensor:
        """Of the ``noise_model`` over a sample of the training ``rows``, for each target."""
        model: Any = self.noise_model
        x = rows.sample(MAX_NOISE_ROWS).x.to(model.noise.device)
        return median_noise(model, x).mean(-1).view(-1).double().cpu()

    def tensor(self, x: np.ndarray) -> Tensor:
        """The inputs as the model takes them."""
        like = next(self.model.parameters())
        if self.inputs is not None:
            return torch.tensor(self.inputs.standardize(x), device=like.device)
        return torch.tensor(
            np.ascontiguousarray(x), dtype=like.dtype if x.dtype.kind == "f" else None, device=like.device
        )

    @property
    def frozen(self) -> Frozen:
        """Tables go through it in float64, so that not even a row's rounding depends on the other rows."""
        fingerprint = state_fingerprint(self.model)
        if self._frozen is None or fingerprint != self._fingerprint:
            with torch.inference_mode(False):
                both: Any = nn.ModuleList([self.model, self.noise_model])  # type: ignore[list-item]
                both = both if self.inputs is None else replicate(both).double()
            for bridge in bridges(both) if self.uses_medians else ():
                bridge.collapse()
            self._frozen = freeze(*both, num_draws=self.num_draws, seed=self.seed)
            self._fingerprint = fingerprint
        return self._frozen

    def predict(self, x: np.ndarray, noise: np.ndarray | None = None) -> Prediction:
        """:param noise: The known noise variance, ``n x T``, in the units of the targets."""
        raw = self.frozen.predict(rows := self.tensor(x))
        latent = self.correction.apply(outputs_last(raw))
        if self.support is not None:
            latent = self.support.apply(latent, rows, is_regression=self.targets is not None)
        if self.targets is None:
            return Prediction(observations_of(self.likelihood, latent))
        center, scale = map(torch.tensor, self.targets[:2])
        latent = Moments(center + scale * latent.mean, scale**2 * latent.variance)
        return Prediction(observations_of(None, latent, self._noise(raw, noise)))

    def _noise(self, raw: Prediction, known: np.ndarray | None) -> Tensor:
        """In the units of the targets: ``n x T``, or ``K x n x T`` if it is part of the draw."""
        assert self.noise is not None and self.targets is not None
        if known is not None:
            return torch.tensor(known)
        noise = self.noise.expand(raw.latent.mean.size(-2), -1) if self.noise_model is None else noise_of(raw)
        return (noise + self.added_noise) * torch.tensor(self.targets.scale) ** 2

    @torch.no_grad()
    @full_precision()
    def sample(
        self, x: np.ndarray, count: int, observed: bool, noise: np.ndarray | None, generator: torch.Generator
    ) -> Tensor:
        """Joint samples of a regression, ``count x n x T``, under the draws of ``predict``."""
        assert self.targets is not None
        rows, frozen = self.tensor(x), self.frozen
        raw = outputs_last(prediction := frozen.predict(rows))
        latent, spread = self.correction.apply(raw), self.correction.spread
        draws = torch.randint(len(raw.mean), (count,), generator=generator)
        joint, independent = torch.randn(2, count, *raw.mean.shape[1:], dtype=torch.float64, generator=generator)
        for block, white in zip(rows.split(SAMPLE_BLOCK), joint.split(SAMPLE_BLOCK, 1), strict=True):
            used = draws.unique().tolist()
            for draw, covariance in zip(used, frozen.draw_covariances(block, used), strict=True):
                white[draws == draw] = _correlate(covariance, white[draws == draw])
        center, scale = map(torch.tensor, self.targets[:2])
        weights = torch.randn(count, len(raw.mean), dtype=torch.float64, generator=generator)
        deviations = (self.correction.smoothing / len(raw.mean)) ** 0.5 * (raw.mean - raw.mean.mean(0))
        joint += torch.tensordot(weights, deviations, 1)  # what the smoothing adds varies as the draws do
        far = 0 if self.support is None else self.support.added_variance(rows, latent.mean)
        variance = scale**2 * (self.correction.noise + far)
        variance = variance + (self._noise(prediction, noise).expand_as(raw.mean)[draws] if observed else 0)
        return center + scale * (latent.mean[draws] + spread * joint) + variance.sqrt() * independent


def _correlate(covariance: LinearOperator, white: Tensor) -> Tensor:
    """Give standard Normal values ``S x n x T`` the covariance of outputs that are independent of each other."""
    if isinstance(covariance, DiagLinearOperator):
        return white * covariance.diagonal().view(white.shape[1:]).to(white).sqrt()
    each = covariance.base_linear_op if isinstance(covariance, BlockInterleavedLinearOperator) else covariance
    matrices = dense_float64(each).cpu()
    factor = psd_safe_cholesky(matrices + SAMPLE_JITTER * torch.eye(white.size(1), dtype=torch.float64))
    return (factor @ white.permute(2, 1, 0)).permute(2, 1, 0)
