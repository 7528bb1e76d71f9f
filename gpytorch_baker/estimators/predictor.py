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
from ..likelihoods import ObservationModel
from ..likelihoods.transformed import LogNormal, Rescaled
from ..prediction import Frozen, Prediction, freeze
from .calibration import Correction
from .encoding import Encoding
from .missing import with_unknowns
from .new_rows import NewRows, as_sites
from .outputs import Outputs, condition, each_output, observations_of, outputs_last, outputs_of, with_noise
from .recipes import Parts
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
    """

    parts: Parts
    draws: Draws
    inputs: Encoding | None
    targets: Units | None
    noise: Tensor | float = 0.0
    correction: Correction = Correction()  # noqa: RUF009 (it is immutable)
    support: Support | None = None
    new_rows: list[NewRows] = field(default_factory=list)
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
        return outputs_of(self.frozen.predict(rows if self.inputs is None else rows.double()), self.parts)

    def corrected(self, raw: Outputs, features: Tensor) -> Outputs:
        latent = self.correction.apply(raw.latent)
        if self.support is not None:
            latent = self.support.apply(latent, features, is_regression=self.targets is not None)
        return Outputs(latent.mean, latent.variance, raw.noise + self.noise)

    def outputs(self, x: Tensor, run: Run | None = None, widens: bool = True) -> Outputs:
        """At the :meth:`tensor` of some inputs, in standard units.

        :param run: In the place of :meth:`run`.
        :param widens: False spares the work that would change only the variances.
        """

        def model(features: Tensor) -> Outputs:
            return self.corrected((run or self.run)(features), features)

        if self.inputs is None or not (self.inputs.has_gaps if is_traced(x) else x.isnan().any()):
            return model(self.features(x))
        return with_unknowns(model, self.inputs, x, self.features(x), widens and self.targets is not None)

    def observations(self, outputs: Outputs, known_noise: Tensor | None = None) -> ObservationModel:
        """In the user's units, as ``known_noise`` is: ``n x T``."""
        parts = self.parts
        if self.targets is None:
            return observations_of(parts.likelihood, outputs.latent)
        center, scale = (torch.tensor(part).squeeze() for part in self.targets[:2])
        if not parts.is_gaussian:
            return Rescaled(observations_of(parts.likelihood, outputs.latent), center, scale)
        learned = outputs.noise[0] if parts.noise_field is None else outputs.noise
        noise = learned if known_noise is None else known_noise / scale**2
        gaussian = Rescaled(with_noise(outputs.latent, noise), center, scale)
        return LogNormal(gaussian) if parts.recipe["likelihood"] == "lognormal" else gaussian

    @torch.no_grad()
    def mean(self, x: Tensor) -> Tensor:
        """A regression's ``observed_mean``. Where that does not depend on the variances, they are not computed."""
        if self.parts.recipe["likelihood"] != "gaussian" or self.inputs is None:
            return Prediction(self.observations(self.outputs(x))).observed_mean

        def run(features: Tensor) -> Outputs:
            mean = outputs_last(self.frozen.predict_mean(features.to(self.parts.like.device))[None], self.parts)
            return Outputs(mean, torch.zeros_like(mean), torch.zeros_like(mean))

        return self.observations(self.outputs(x, run, widens=False)).latent.mean[0].squeeze(-1)

    @torch.no_grad()
    @full_precision()
    def add(self, rows: Rows) -> None:
        """Condition on further rows, whose ``x`` are features. If this raises, nothing has changed."""
        frozen, parts, added = self.frozen.snapshot(), self.parts, []
        for chunk in map(rows.take, torch.arange(rows.size).split(MAX_NEW_ROWS)):
            x = chunk.x.to(parts.like.device)
            if parts.is_gaussian:
                noise = self.run(x).noise + self.noise if chunk.noise is None else chunk.noise
                y, noise = chunk.y, noise / chunk.weight.unsqueeze(-1)
            else:
                mean = outputs_last(frozen.predict_mean(x)[None], parts)[0].mT
                y, noise = as_sites(parts.likelihood, chunk, mean, each_output(frozen.covariance(x), len(x)).cpu())
            added.append(NewRows(chunk.x, y, noise.expand(frozen.num_draws, *y.shape)))
            condition(frozen, parts, *added[-1])
        self._frozen, self.new_rows = (state_fingerprint(parts.model), frozen), [*self.new_rows, *added]
