"""A fitted model, with all that turns its outputs into predictions in the user's units.

Every prediction takes one path: :meth:`Predictor.features`, the frozen model, :meth:`Predictor.corrected`, the average
over unknown values, and :meth:`Predictor.observations`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .._utils.batches import map_tensors
from .._utils.host import is_traced, replicate
from .._utils.parameters import state_fingerprint
from .._utils.precision import full_precision
from ..bridge import bridges
from ..likelihoods import NoiseShape, ObservationModel, ShapedNoise
from ..likelihoods.named import DampedCounts
from ..likelihoods.transformed import Exponentiated, LogNormal, Rescaled, Reweighted
from ..linalg.moments import Moments
from ..prediction import Frozen, Prediction, freeze
from .calibration import Correction
from .encoding import Encoding
from .missing import with_unknowns
from .new_rows import NewRows, as_sites
from .outputs import Outputs, condition, each_output, model_rows, observations_of, outputs_last, outputs_of, with_noise
from .recipes import NO_EXPOSURE, Parts, has_counts
from .rows import Rows
from .support import Support
from .units import Units

MAX_NEW_ROWS = 512

Run = Callable[[Tensor], Outputs]


class Draws(NamedTuple):
    """The arguments of :func:`~gpytorch_baker.freeze`. ``at_medians`` collapses the learned random weights."""

    count: int | None  # type: ignore[assignment]
    seed: int
    stratified: bool = False
    at_medians: bool = False


@dataclass(eq=False)
class Predictor:
    """Freezes the model on first use. The factorizations are large and quick to redo, so they are never stored.

    :param inputs: None for inputs that the model takes as they are.
    :param targets: None for classes.
    :param noise: The variance of the Gaussian noise on each standardized target, beside that of a noise field.
    :param support: For a model that does not widen by itself far from the training rows.
    :param new_rows: Those that the frozen model is conditioned on beside the model's own.
    :param shape: That of a regression's errors, in the place of the Normal.
    :param class_factors: How many times as common each class is in the weighted data as the model has seen it.
    :param log_max_rate: The largest latent value that the counts in training suggest, or the logarithm of the
        largest target of a series.
    :param correlation: Of the errors of several targets that were fitted apart, ``T x T``.
    """

    parts: Parts
    draws: Draws
    inputs: Encoding | None
    targets: Units | None
    noise: Tensor | float = 0.0
    correction: Correction = Correction()  # noqa: RUF009 (it is immutable)
    support: Support | None = None
    new_rows: list[NewRows] = field(default_factory=list)
    shape: NoiseShape | None = None
    class_factors: Tensor | None = None
    log_max_rate: Tensor | None = None
    correlation: Tensor | None = None
    _frozen: tuple[int, Frozen] | None = field(default=None, init=False)  # with the fingerprint of its model

    def __post_init__(self) -> None:
        if not self.parts.is_gaussian:
            self.parts.likelihood.cpu()  # it meets the outputs there

    def new_frozen(self) -> Frozen:
        """For a table it is in float64, since in float32 a row's rounding would depend on the rest of its batch."""
        with torch.inference_mode(False):
            both: Any = nn.ModuleList([self.parts.model, self.parts.noise_field])  # type: ignore[list-item]
            both = both if self.inputs is None else replicate(both).double()
        for bridge in bridges(both) if self.draws.at_medians else ():
            bridge.collapse()
        frozen = freeze(*both, num_draws=self.draws.count, seed=self.draws.seed, stratified=self.draws.stratified)
        if self.new_rows:
            x, y, noise = zip(*self.new_rows, strict=True)
            condition(frozen, self.parts, torch.cat(x), torch.cat(y), torch.cat(noise, 1))
        return frozen

    @property
    def frozen(self) -> Frozen:
        fingerprint, kept = state_fingerprint(self.parts.model), self._frozen
        if kept is None or kept[0] != fingerprint:
            self._frozen = kept = fingerprint, self.new_frozen()
        return kept[1]

    def tensor(self, x: np.ndarray) -> Tensor:
        """A table's numbers on the CPU, or other inputs as the model takes them."""
        if self.inputs is not None:
            return torch.tensor(x, dtype=torch.float64)
        like = self.parts.like
        return torch.tensor(np.ascontiguousarray(x), dtype=like.dtype if x.dtype.kind == "f" else None).to(like.device)

    def features(self, x: Tensor) -> Tensor:
        """What the model is called with."""
        return x if self.inputs is None else self.inputs(x)

    def run(self, features: Any) -> Outputs:
        """The frozen model's own outputs."""
        rows = map_tensors(lambda part: part.to(self.parts.like.device), features)
        rows = rows if self.inputs is None else model_rows(rows.double(), self.parts)
        return outputs_of(self.frozen.predict(rows), self.parts)

    def corrected(self, raw: Outputs, features: Tensor) -> Outputs:
        latent = self.correction.apply(raw.latent)
        if self.support is not None:
            latent = self.support.apply(latent, features, is_regression=self.targets is not None)
        mean, noise = latent.mean, raw.noise + self.noise
        if self.shape is not None and not self.shape.is_centred:
            mean = mean + self.shape.shift(latent.variance, noise)
        return Outputs(mean, latent.variance, noise)

    def outputs(self, x: Tensor, run: Run | None = None, widens: bool = True) -> Outputs:
        """At the :meth:`tensor` of some inputs, in standard units.

        :param run: In the place of :meth:`run`.
        :param widens: False spares the work that would change only the variances.
        """

        def model(features: Tensor) -> Outputs:
            return self.corrected((run or self.run)(features), features)

        if self.inputs is None or not (self.inputs.has_gaps if is_traced(x) else self.inputs.is_unknown(x).any()):
            return model(self.features(x))
        return with_unknowns(model, self.inputs, x, self.features(x), widens and self.targets is not None)

    def observations(
        self, outputs: Outputs, known_noise: Tensor | None = None, exposure: Tensor | None = None
    ) -> ObservationModel:
        """In the user's units, as ``known_noise`` is: ``n x T``. Counts have an ``exposure``, ``n``, by default 1."""
        parts = self.parts
        if has_counts(parts.recipe["likelihood"]):
            return self._counts(outputs, exposure)
        if exposure is not None:
            raise ValueError(NO_EXPOSURE)
        if self.targets is None:
            classes = observations_of(parts.likelihood, outputs.latent)
            return classes if self.class_factors is None else Reweighted(classes, self.class_factors)
        center, scale = (torch.tensor(part).squeeze() for part in self.targets[:2])
        if not parts.is_gaussian:
            return Rescaled(observations_of(parts.likelihood, outputs.latent), center, scale)
        if self.shape is not None and known_noise is None:
            return Rescaled(ShapedNoise(self.shape, outputs.latent, outputs.noise, self.correlation), center, scale)
        learned = outputs.noise[0] if parts.noise_field is None else outputs.noise
        noise = learned if known_noise is None else known_noise / scale**2
        if self.targets.takes_log:
            noise = noise if known_noise is None else noise / (2 * (center + scale * outputs.mean.mean(0))).exp()
            return Exponentiated(Rescaled(with_noise(outputs.latent, noise), center, scale), self.log_max_rate)
        gaussian = Rescaled(with_noise(outputs.latent, noise), center, scale)
        return LogNormal(gaussian) if parts.recipe["likelihood"] == "lognormal" else gaussian

    def _counts(self, outputs: Outputs, exposure: Tensor | None) -> ObservationModel:
        assert self.targets is not None
        offset = -torch.tensor(self.targets.exposure, dtype=torch.float64).log()
        offset = offset if exposure is None else offset + exposure.cpu().double().log().unsqueeze(-1)
        latent = Moments(outputs.mean + offset, outputs.variance)
        if self.log_max_rate is None:
            return observations_of(self.parts.likelihood, latent)
        return DampedCounts(self.parts.likelihood, latent, self.log_max_rate + offset)

    @torch.no_grad()
    def mean(self, x: Tensor) -> Tensor:
        """A regression's ``observed_mean``. Where that does not depend on the variances, they are not computed."""
        assert self.targets is not None
        if self.parts.recipe["likelihood"] != "gaussian" or self.inputs is None or self.targets.takes_log:
            return Prediction(self.observations(self.outputs(x))).observed_mean

        def run(features: Tensor) -> Outputs:
            mean = outputs_last(self.frozen.predict_mean(model_rows(features, self.parts))[None], self.parts)
            return Outputs(mean, torch.zeros_like(mean), torch.zeros_like(mean))

        center, scale = map(torch.tensor, self.targets[:2])
        is_shifted = self.shape is not None and not self.shape.is_centred
        return (center + scale * self.outputs(x, None if is_shifted else run, widens=False).mean.mean(0)).squeeze(-1)

    @torch.no_grad()
    @full_precision()
    def add(self, rows: Rows, numbers: Tensor) -> float:
        """Condition on further rows, whose ``x`` are the features of these numbers. If this raises, nothing changes.

        What a row's unknown values would have explained counts as noise.

        :return: The sum of their squared standard scores before, each averaged over the outputs.
        """
        frozen, parts, added, surprise = self.frozen.snapshot(), self.parts, [], 0.0
        for index in torch.arange(rows.size).split(MAX_NEW_ROWS):
            chunk, x = rows.take(index), rows.x[index].to(parts.like.device)
            own, averaged = self.corrected(self.run(x), chunk.x), self.outputs(numbers[index])
            if parts.is_gaussian:
                y, noise = chunk.y, (own.noise if chunk.noise is None else chunk.noise) / chunk.weight.unsqueeze(-1)
            else:
                mean = outputs_last(frozen.predict_mean(x)[None], parts)[0].mT
                y, noise = as_sites(parts.likelihood, chunk, mean, each_output(frozen.covariance(x), len(x)).cpu())
            noise = noise + (averaged.total_variance - own.total_variance).clamp_min(0)
            y = y - (averaged.mean - own.mean).mean(0)
            added.append(NewRows(chunk.x, y, noise.expand(frozen.num_draws, *y.shape)))
            condition(frozen, parts, *added[-1])
            variance = own._replace(noise=added[-1].noise).total_variance
            surprise += ((y - own.mean.mean(0)).square() / variance).nanmean(-1).sum().item()
        if self.log_max_rate is not None:
            self.log_max_rate = self.log_max_rate.maximum(rows.log_max_rate())
        self._frozen, self.new_rows = (state_fingerprint(parts.model), frozen), [*self.new_rows, *added]
        return surprise
