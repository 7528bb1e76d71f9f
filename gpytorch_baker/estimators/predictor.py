"""A fitted model with all that turns its outputs into predictions in the user's units. It is what a pickle holds."""

import functools
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gpytorch.likelihoods import Likelihood
from linear_operator import LinearOperator
from linear_operator.operators import BlockInterleavedLinearOperator, DiagLinearOperator
from linear_operator.utils.cholesky import psd_safe_cholesky
from torch import Tensor, nn

from .._utils.batches import map_tensors
from .._utils.host import LAZY_EVALUATION, is_traced, replicate
from .._utils.parameters import state_fingerprint
from .._utils.precision import full_precision
from .._utils.seeds import new_seed, seeded
from ..bridge import bridges
from ..draws import STATE_FORMAT, check_format
from ..kernels.random_features import NoFeaturesError
from ..likelihoods import ObservationModel
from ..likelihoods.transformed import LogNormal, Rescaled
from ..linalg.kernel_matrices import dense_float64
from ..linalg.moments import Moments
from ..prediction import Frozen, Prediction, freeze
from .calibration import Correction, ValidationResult, calibrate_classes, calibrate_regression, widening
from .encoding import Encoding
from .likelihoods import has_batch_of_outputs, median_noise, noise_of, observations_of, outputs_last
from .missing import Outputs, with_unknowns
from .new_rows import NewRows, as_sites
from .rows import Rows
from .stacked import StackedDraws
from .support import MAX_ROWS, Support
from .units import Units

MAX_CALIBRATION_ROWS = 512
MAX_LEFT_OUT_ROWS = 512
MAX_NOISE_ROWS = 4096
MAX_NEW_ROWS = 512
SAMPLE_BLOCK = 2048
SAMPLE_JITTER = 1e-8  # a smooth function's covariance is singular up to rounding


@dataclass(eq=False)
class Predictor:
    """Freezes the model on first use. The factorizations are large and quick to redo, so they are never stored.

    :param likelihood: None for regression with Gaussian noise.
    :param inputs: None for inputs that the model takes as they are.
    :param targets: None for classes.
    :param noise: The noise variance of each standardized target. With a ``noise_model`` it is only a summary.
    :param correction: Its ``noise`` is added to the latent variance.
    :param noise_model: A likelihood whose noise differs from place to place.
    :param added_noise: What the calibration adds to the noise of ``noise_model``.
    :param uses_medians: Predict with the medians of the random weights, in the place of draws.
    :param support: For a model that does not widen by itself far from the training rows.
    :param takes_log: Whether the model was fitted to the logarithms of the targets.
    :param new_rows: Those that the frozen model is conditioned on beside the model's own.
    :param stratified: As for :func:`~gpytorch_baker.freeze`.
    """

    model: nn.Module
    likelihood: Likelihood | None
    num_draws: int | None
    seed: int
    inputs: Encoding | None
    targets: Units | None
    noise: Tensor | None = None
    correction: Correction = Correction()  # noqa: RUF009 (it is immutable)
    noise_model: Likelihood | None = None
    added_noise: Tensor | float = 0.0
    uses_medians: bool = False
    support: Support | None = None
    takes_log: bool = False
    new_rows: tuple[NewRows, ...] = ()
    stratified: bool = False
    _frozen: Frozen | None = None
    _fingerprint: int | None = None  # of the model that was frozen
    _stack: tuple[Frozen, StackedDraws | None] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_frozen": None, "_stack": None, "format": STATE_FORMAT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format(state.pop("format"))
        if "smoothing" in state:  # release 0.2
            del state["is_batched"]
            state["correction"] = state["correction"]._replace(smoothing=state.pop("smoothing"))
        if isinstance(state["inputs"], Units):
            state["inputs"] = Encoding.of_numbers(state["inputs"])
        vars(self).update(state)

    @property
    def _device(self) -> torch.device:
        return next(self.model.parameters()).device

    def calibrate(self, validation: ValidationResult | None, rows: Rows, may_narrow: bool) -> None:
        """Set the correction. Its noise replaces one that all training ``rows`` share, and adds to a field's."""
        if rows.num_classes:
            self.correction = calibrate_classes(validation)
            return
        sample = rows.sample(MAX_CALIBRATION_ROWS)
        x = map_tensors(lambda part: part.to(self._device), sample.x)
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
            values = outputs_last(self.run(x)).mean.mean(0)
            self.support = Support.of(x.numpy(), values.numpy())

    @torch.no_grad()
    def mean_noise(self, rows: Rows) -> Tensor:
        """Of the ``noise_model`` over a sample of the training ``rows``, for each target."""
        model: Any = self.noise_model
        x = rows.sample(MAX_NOISE_ROWS).x.to(model.noise.device)
        return median_noise(model, x).mean(-1).view(-1).double().cpu()

    def tensor(self, x: np.ndarray) -> Tensor:
        """A table's numbers on the CPU, or other inputs as the model takes them."""
        if self.inputs is not None:
            return torch.tensor(x, dtype=torch.float64)
        like = next(self.model.parameters())
        return torch.tensor(
            np.ascontiguousarray(x), dtype=like.dtype if x.dtype.kind == "f" else None, device=like.device
        )

    def features(self, x: Tensor) -> Tensor:
        """What the model is called with."""
        return x if self.inputs is None else self.inputs(x)

    def is_valid(self, x: Tensor) -> Tensor:
        """For each row, whether it can be predicted. A graph handles NaN only in columns that had some in training."""
        is_fine = x.double().isfinite()
        if self.inputs is not None:
            columns = torch.arange(x.size(-1))
            has_gaps = torch.isin(columns, torch.tensor(self.inputs.has_gaps, dtype=torch.long)) | (not is_traced(x))
            is_fine = is_fine | (x.isnan() & has_gaps) | ~torch.isin(columns, self.inputs.source)
        return is_fine.flatten(1).all(1).cpu()

    def new_frozen(self) -> Frozen:
        """For a table it is in float64, since in float32 a row's rounding would depend on the rest of its batch."""
        with torch.inference_mode(False):
            both: Any = nn.ModuleList([self.model, self.noise_model])  # type: ignore[list-item]
            both = both if self.inputs is None else replicate(both).double()
        for bridge in bridges(both) if self.uses_medians else ():
            bridge.collapse()
        frozen = freeze(*both, num_draws=self.num_draws, seed=self.seed, stratified=self.stratified)
        if self.new_rows:
            x, y, noise = zip(*self.new_rows, strict=True)
            NewRows(torch.cat(x), torch.cat(y), torch.cat(noise, 1)).add_to(frozen)
        return frozen

    @torch.no_grad()
    @full_precision()
    def add(self, rows: Rows) -> None:
        """Condition on further rows, whose ``x`` are features. If this raises, nothing has changed."""
        frozen, added = self.frozen.snapshot(), []
        for chunk in map(rows.take, torch.arange(rows.size).split(MAX_NEW_ROWS)):
            if self.likelihood is not None:
                added.append(as_sites(frozen, self.likelihood, chunk))
            else:
                noise: Any = self.noise if chunk.noise is None else chunk.noise
                if chunk.noise is None and self.noise_model is not None:
                    noise = noise_of(self.run(chunk.x))
                noise = (noise / chunk.weight.unsqueeze(-1)).expand(frozen.num_draws, *chunk.y.shape)
                added.append(NewRows(chunk.x, chunk.y, noise))
            added[-1].add_to(frozen)
        self._frozen, self.new_rows = frozen, (*self.new_rows, *added)

    @property
    def frozen(self) -> Frozen:
        fingerprint = state_fingerprint(self.model)
        if self._frozen is None or fingerprint != self._fingerprint:
            self._frozen, self._fingerprint = self.new_frozen(), fingerprint
        return self._frozen

    def run(self, features: Tensor) -> Prediction:
        """The frozen model's own prediction."""
        return self.frozen.predict(features.to(self._device))

    @property
    def stacked(self) -> StackedDraws | None:
        frozen, stack = self.frozen, self._stack
        if stack is None or stack[0] is not frozen:
            self._stack = stack = frozen, StackedDraws.of(frozen)
        return stack[1]

    def _read(self, prediction: Prediction) -> Outputs:
        latent = outputs_last(prediction)
        return Outputs(*latent[:2], torch.zeros(()) if self.noise_model is None else noise_of(prediction))

    def raw_outputs(self, features: Tensor) -> Outputs:
        """What :meth:`run` gives, under all draws at once where that is possible."""
        stacked = self.stacked
        return self._read(self.run(features)) if stacked is None else stacked(features)

    def outputs(self, run: Callable[[Tensor], Outputs], features: Tensor) -> Outputs:
        """Those of the model, corrected, in standard units."""
        raw = run(features)
        latent = self.correction.apply(Moments(raw.mean, raw.variance))
        if self.support is not None:
            latent = self.support.apply(latent, features, is_regression=self.targets is not None)
        noise = raw.noise if self.noise_model is not None else 0.0 if self.noise is None else self.noise
        return Outputs(latent.mean, latent.variance, torch.zeros_like(latent.mean) + noise + self.added_noise)

    def _outputs_at(self, run: Callable[[Tensor], Outputs], x: Tensor, features: Tensor) -> Outputs:
        model = functools.partial(self.outputs, run)
        if self.inputs is None or not (self.inputs.has_gaps if is_traced(x) else x.isnan().any()):
            return model(features)
        return with_unknowns(model, self.inputs, x, features, widens=self.targets is not None)

    def distribution(self, run: Callable[[Tensor], Prediction], x: Tensor) -> Prediction:
        outputs = self._outputs_at(lambda rows: self._read(run(rows)), x, self.features(x))
        return Prediction(self._observations(outputs, None))

    def _observations(self, outputs: Outputs, known: Tensor | None) -> ObservationModel:
        latent = Moments(outputs.mean, outputs.variance)
        if self.targets is None:
            return observations_of(self.likelihood, latent)
        if self.likelihood is not None:
            return Rescaled(observations_of(self.likelihood, latent), *(part.item() for part in self.targets[:2]))
        center, scale = map(torch.tensor, self.targets[:2])
        noise = scale**2 * (outputs.noise[0] if self.noise_model is None else outputs.noise) if known is None else known
        gaussian = observations_of(None, Moments(center + scale * latent.mean, scale**2 * latent.variance), noise)
        return LogNormal(gaussian) if self.takes_log else gaussian

    @torch.no_grad()
    def predict(
        self, batches: Iterable[np.ndarray], known_noise: Callable[[int], Tensor | None] = lambda _: None
    ) -> Prediction:
        """:param known_noise: From the number of rows to their noise variances, ``n x T``, in the targets' units."""
        pieces = [self._outputs_at(self.raw_outputs, x, self.features(x)) for x in map(self.tensor, batches)]
        outputs = Outputs(*(torch.cat(parts, 1) for parts in zip(*pieces, strict=True)))
        return Prediction(self._observations(outputs, known_noise(outputs.mean.size(1))))

    @torch.no_grad()
    def mean(self, x: np.ndarray) -> Tensor:
        """A regression's ``observed_mean``. Where that does not depend on the variances, they are not computed."""
        is_latent = self.likelihood is None and not self.takes_log and self.inputs is not None
        if not is_latent or (stacked := self.stacked) is None:
            return self.predict([x]).observed_mean
        assert self.targets is not None and self.inputs is not None

        def means_only(features: Tensor) -> Outputs:
            mean = stacked.mean(features).unsqueeze(0)
            return Outputs(mean, torch.zeros_like(mean), torch.zeros_like(mean))

        features, (center, scale) = self.features(values := self.tensor(x)), map(torch.tensor, self.targets[:2])
        outputs = with_unknowns(means_only, self.inputs, values, features, widens=False)
        return (center + scale * outputs.mean[0]).squeeze(-1)

    @torch.no_grad()
    def covariance(self, x: np.ndarray) -> Tensor:
        """``T x n x n``. What the calibration or a gap adds to a row's variance is independent of the other rows."""
        assert self.targets is not None
        features = self.features(self.tensor(x)).to(self._device)
        joint = self.frozen.covariance(features).double().cpu()
        if not has_batch_of_outputs(self.frozen, features):
            joint = joint.unflatten(1, (len(x), -1)).unflatten(0, (len(x), -1)).diagonal(dim1=1, dim2=3).movedim(-1, 0)
        joint = joint * (torch.tensor(self.targets.scale) * self.correction.spread).square().view(-1, 1, 1)
        variance = self.predict([x]).variance.view(len(x), -1).mT
        shares = (variance / joint.diagonal(dim1=1, dim2=2).clamp_min(1e-300)).clamp_max(1).sqrt().unsqueeze(-1)
        return (shares * joint * shares.mT).diagonal_scatter(variance, dim1=1, dim2=2)

    @torch.no_grad()
    def expected_values(self, prediction: Prediction, f: Tensor) -> Tensor:
        """The mean of an observation, given latent values ``S x n x T`` in the units of the ``prediction``'s."""
        observations: Any = prediction.observations
        if self.takes_log:
            return (
                f + observations.inner.noise.diagonal(dim1=-1, dim2=-2).expand_as(prediction.latent.mean).mean(0) / 2
            ).exp()
        if self.likelihood is None:
            return f
        center, scale = observations.center, observations.scale
        return center + scale * observations_of(self.likelihood, Moments((f - center) / scale, 0 * f)).moments()[0]

    @torch.no_grad()
    @full_precision()
    def sample(
        self, x: np.ndarray, count: int, observed: bool, noise: Tensor | None, generator: torch.Generator
    ) -> Tensor:
        """Joint samples of a regression, ``count x n x T``, under the draws of ``predict``."""
        assert self.targets is not None
        features, frozen = self.features(values := self.tensor(x)), self.frozen
        raw = outputs_last(own := self.run(features))
        outputs = self._outputs_at(
            lambda rows: self._read(own if rows is features else self.run(rows)), values, features
        )
        draws, joint = _joint_deviations(frozen, features.to(self._device), raw, count, generator)
        independent = torch.randn(joint.shape, dtype=torch.float64, generator=generator)
        weights = torch.randn(count, len(raw.mean), dtype=torch.float64, generator=generator)
        deviations = (self.correction.smoothing / len(raw.mean)) ** 0.5 * (raw.mean - raw.mean.mean(0))
        joint += torch.tensordot(weights, deviations, 1)  # the smoothing has the covariance of the draws' means
        correlated = self.correction._replace(noise=0.0).apply(raw).variance  # the rest is independent between rows
        shares = (outputs.variance / correlated.clamp_min(1e-300)).clamp_max(1)[draws].sqrt()
        f = outputs.mean[draws] + self.correction.spread * shares * joint
        variance = (outputs.variance - correlated).clamp_min(0)[draws]

        prediction = Prediction(self._observations(outputs, noise))
        center, scale = map(torch.tensor, self.targets[:2])
        if observed and self.likelihood is None:
            noises = scale**2 * outputs.noise[draws] if noise is None else noise
            y = center + scale * f + (scale**2 * variance + noises).sqrt() * independent
            return y.exp() if self.takes_log else y
        f = center + scale * (f + variance.sqrt() * independent)
        if not observed:
            return self.expected_values(prediction, f)
        with seeded(new_seed(generator)):  # torch's distributions take no generator
            return prediction.observations.sample(f).unsqueeze(-1).double()


def _joint_deviations(
    frozen: Frozen, x: Tensor, latent: Moments, count: int, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """The draws of ``count`` samples, and their deviations from those draws' means, ``count x n x T``.

    They are sample paths. For a model that has none, they are joint within blocks of rows.
    """
    # Paths need a lazy kernel matrix, and GPyTorch switches that off for all threads while it evaluates one. So this
    # takes turns with fits, which run in a seeded block, and with predictions that evaluate one.
    with suppress(NoFeaturesError), seeded(0), LAZY_EVALUATION:
        paths = frozen.sample_paths(count, seed=new_seed(generator))
        values = paths(x).double().cpu()
        values = values.mT if has_batch_of_outputs(frozen, x) else values.view(count, len(x), -1)
        return paths.draws, values - latent.mean[paths.draws]
    draws = torch.randint(len(latent.mean), (count,), generator=generator)
    joint = torch.randn(count, *latent.mean.shape[1:], dtype=torch.float64, generator=generator)
    for block, white in zip(x.split(SAMPLE_BLOCK), joint.split(SAMPLE_BLOCK, 1), strict=True):
        used = draws.unique().tolist()
        for draw, covariance in zip(used, frozen.draw_covariances(block, used), strict=True):
            white[draws == draw] = _correlate(covariance, white[draws == draw])
    return draws, joint


def _correlate(covariance: LinearOperator, white: Tensor) -> Tensor:
    """Give standard Normal values ``S x n x T`` the covariance of outputs that are independent of each other."""
    if isinstance(covariance, DiagLinearOperator):
        return white * covariance.diagonal().view(white.shape[1:]).to(white).sqrt()
    each = covariance.base_linear_op if isinstance(covariance, BlockInterleavedLinearOperator) else covariance
    matrices = dense_float64(each).cpu()
    factor = psd_safe_cholesky(matrices + SAMPLE_JITTER * torch.eye(white.size(1), dtype=torch.float64))
    return (factor @ white.permute(2, 1, 0)).permute(2, 1, 0)
