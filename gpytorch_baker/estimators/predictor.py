"""A fitted model with all that turns its outputs into predictions in the user's units. It is what a pickle holds."""

import warnings
from dataclasses import dataclass
from typing import Any

import gpytorch
import numpy as np
import torch
from gpytorch.likelihoods import BernoulliLikelihood, Likelihood
from linear_operator.utils.warnings import NumericalWarning
from torch import Tensor, nn

from .._data import full_precision
from .._host import replicate
from ..draws import STATE_FORMAT, check_format, hold
from ..prediction import Frozen, Prediction, freeze
from ..prediction.frozen import under_draw
from ..prediction.observations import OneAgainstRest, observations_of
from ..prediction.posteriors import Moments
from .calibration import Correction, moments_of
from .rows import Rows, Units

SAMPLE_BLOCK = 2048


@dataclass(eq=False)
class Predictor:
    """Freezes the model on first use. The factorizations are large and quick to redo, so they are never stored.

    :param is_batched: Whether several targets are the model's batch.
    :param inputs: None for inputs that the model takes as they are.
    :param targets: None for classes.
    :param noise: The noise variance of each standardized target.
    :param correction: Its ``noise`` is added to the latent variance.
    :param smoothing: The share of the draws' variance that is moved into each draw. The mixture keeps its moments, and
        has no gaps where the draws are narrow and far apart.
    """

    model: nn.Module
    likelihood: Likelihood | None
    num_draws: int | None
    seed: int
    is_batched: bool
    inputs: Units | None
    targets: Units | None
    noise: Tensor | None = None
    correction: Correction = Correction()  # noqa: RUF009 (it is immutable)
    smoothing: float = 0.0
    _frozen: Frozen | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_frozen": None, "format": STATE_FORMAT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format(state.pop("format"))
        vars(self).update(state)

    def _copy(self, x: Tensor) -> nn.Module:
        """Tables go through the model in float64, so that not even a row's rounding depends on the other rows."""
        with torch.inference_mode(False):
            return replicate(self.model).double() if x.dtype == torch.float64 else replicate(self.model)

    def tensor(self, x: np.ndarray) -> Tensor:
        """The inputs as the model takes them."""
        like = next(self.model.parameters())
        if self.inputs is not None:
            return torch.tensor(self.inputs.standardize(x), device=like.device)
        return torch.tensor(x, dtype=like.dtype if x.dtype.kind == "f" else None, device=like.device)

    def _freeze(self, x: Tensor) -> Frozen:
        if self._frozen is None:
            self._frozen = freeze(self._copy(x), num_draws=self.num_draws, seed=self.seed)
        return self._frozen

    def latent(self, rows: Tensor) -> Moments:
        """The calibrated latent moments under each draw, in standard units."""
        mean, variance, _ = moments_of(self._freeze(rows).predict(rows), self.is_batched)
        sharpness, spread, misfit = self.correction
        centre = mean.mean(0)
        variance = variance + self.smoothing * mean.var(0, correction=0)
        mean = centre + spread * (1 - self.smoothing) ** 0.5 * (mean - centre)
        return Moments(sharpness * mean, spread**2 * variance + misfit)

    def widen(self, rows: Rows, optimism: float) -> None:
        """Scale a regression's variances up if these training rows' squared errors, times ``optimism``, exceed them."""
        assert self.noise is not None
        x = rows.x.to(next(self.model.parameters()).device)
        mean, variance, _ = self.latent(x if self.inputs is None else x.double())
        total = variance.mean(0) + mean.var(0, correction=0) + self.noise
        weight = rows.weight.double().clamp_max(rows.weight.median())  # a heavy row is fitted all too well
        excess = weight @ ((rows.y - mean.mean(0)).square() / total) / weight.sum()
        factor = (optimism * excess).clamp_min(1)
        self.noise = factor * self.noise
        self.correction = self.correction._replace(spread=factor.sqrt() * self.correction.spread)

    def predict(self, x: np.ndarray, noise: np.ndarray | None = None) -> Prediction:
        """:param noise: The known noise variance, ``n x T``, in the units of the targets."""
        latent = self.latent(self.tensor(x))
        if isinstance(self.likelihood, BernoulliLikelihood) and latent.mean.size(-1) > 1:
            return Prediction(OneAgainstRest(latent))
        if self.targets is None:
            return Prediction(observations_of(self.likelihood, latent, None, None))
        center, scale = map(torch.tensor, self.targets[:2])
        latent = Moments(center + scale * latent.mean, scale**2 * latent.variance)
        return Prediction(observations_of(None, latent, None, self._noise(len(x), noise).squeeze(-1)))

    def _noise(self, num_rows: int, known: np.ndarray | None) -> Tensor:
        assert self.noise is not None and self.targets is not None
        return (
            (self.noise * torch.tensor(self.targets.scale) ** 2).expand(num_rows, -1)
            if known is None
            else torch.tensor(known)
        )

    @torch.no_grad()
    @full_precision()
    def sample(self, x: np.ndarray, count: int, observed: bool, noise: np.ndarray | None) -> Tensor:
        """Joint samples of a regression, ``count x n x T``, from the global generator and the draws of ``predict``."""
        assert self.targets is not None
        rows = self.tensor(x)
        model, num_draws = self._copy(rows), self._freeze(rows).num_draws
        hold(model)
        owners, generator = torch.randint(num_draws, (count,)), torch.Generator().manual_seed(self.seed)
        samples = torch.empty(count, len(x), len(self.targets.scale), dtype=torch.float64)
        for index in range(num_draws):
            drawn, is_own = under_draw(model.eval(), index, generator), owners == index
            if is_own.any():
                blocks = [self._paths(drawn, block, int(is_own.sum())) for block in rows.split(SAMPLE_BLOCK)]
                samples[is_own] = torch.cat(blocks, 1).to(samples)
        center, scale = map(torch.tensor, self.targets[:2])
        samples = torch.lerp(self.latent(rows).mean.mean(0), samples, self.correction.spread)
        variance = scale**2 * self.correction.noise + (self._noise(len(x), noise) if observed else 0)
        return center + scale * samples + variance.sqrt() * torch.randn_like(samples)

    def _paths(self, model: nn.Module, x: Tensor, count: int) -> Tensor:
        with (
            gpytorch.settings.fast_computations(False, False, False),
            gpytorch.settings.fast_pred_var(False),
            gpytorch.settings.debug(False),
            gpytorch.settings.lazily_evaluate_kernels(not self.is_batched),  # no kernel's own way to predict
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore", NumericalWarning)  # a smooth function's covariance needs jitter
            output = model(x)
            paths = output.expand(count, -1, -1) if isinstance(output, Tensor) else output.sample(torch.Size([count]))
        return paths.unsqueeze(-1) if paths.dim() == 2 else paths.mT if self.is_batched else paths
