"""The dense and the neighbour route: a ``NearestNeighborGP``, trained by :func:`~gpytorch_baker.fit`."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from gpytorch.likelihoods import Likelihood
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor

from .._utils.host import replicate
from ..likelihoods import GaussianSites
from ..likelihoods.gaussian import fixed_noise
from ..models import NearestNeighborGP
from ..models.field_gp import default_sizes
from ..training import fit
from ..training.descent import PERIOD
from .learner import Learner
from .rows import Rows
from .training import Checkpoint, Training


def observed(rows: Rows, likelihood: Likelihood | None) -> tuple[Tensor, Any, Tensor | None]:
    """The targets, the likelihood and the weights of a model on these rows.

    :param likelihood: For Gaussian noise, one that learns it. It is not used if the noise is known.
    """
    if rows.num_classes or rows.likelihood is not None:
        assert likelihood is not None
        options: Any = {"weights": rows.weight, "num_classes": rows.num_classes, "dtype": rows.x.dtype}
        sites = GaussianSites(likelihood, rows.y.flatten(), **options)
        return sites.targets, sites, None
    noise = likelihood if rows.noise is None else fixed_noise(rows.noise.mT.squeeze(0))
    return rows.y.mT.squeeze(0), noise, None if (rows.weight == 1).all() else rows.weight


def as_neighbor_gp(model: Any) -> NearestNeighborGP:
    """A fitted exact GP that can also predict from neighbours. Formats 1 and 2 have other classes for it."""
    if isinstance(model, NearestNeighborGP):
        return model
    x, y = model.train_inputs[0], model.train_targets
    sizes = default_sizes(x.size(-1), y.shape[:-1].numel())
    return NearestNeighborGP(x, y, model.likelihood, model.covar_module, mean=model.mean_module, **sizes)


class BlockLearner(Learner):
    """The settings of ``fit`` for a model. None leaves one to that function.

    :param likelihood: What predictions use: for sites, the one that they stand for.
    :param is_started: Whether to go on from the model's parameters.
    """

    learning_rate: Any = None
    batch_size: Any = None
    max_steps: Any = None

    def __init__(self, model: NearestNeighborGP, likelihood: Any, num_draws: int, is_started: bool) -> None:
        super().__init__(model, likelihood)
        self.route, self.is_started = "dense" if model.max_exact_rows else "neighbors", is_started
        self.num_draws, self.uses_medians = num_draws or None, not num_draws

    def on(self, rows: Rows) -> "BlockLearner":
        """A copy whose model has these rows."""
        learner: Any = replicate(self)
        rows, model = rows.to(self.device), learner.model
        y, model.likelihood, model.weights = observed(rows, learner.likelihood)
        model.set_train_data(rows.x, y, strict=False)
        return learner

    def fit(self, callback: Callable[[int, Tensor], None] | None = None, **options: Any) -> None:
        """The fitted model is a plain regression, also on sites."""
        model, cap = self.model, self.max_steps and 2 * self.max_steps  # for each half of the schedule
        options |= {"learning_rate": self.learning_rate, "batch_size": self.batch_size, "max_steps": cap}
        try:
            fit(model, **options, start=not self.is_started, callback=callback)
        finally:
            self.is_started = True
            if isinstance(model.likelihood, GaussianSites):
                model.likelihood = fixed_noise(model.likelihood.noise)


class BlockTraining(Training):
    """Fits once for each KL weight that is tried on held-out rows, and then on all rows."""

    learner: Any

    def _converge(self, rows: Rows, held: Rows | None, weight: float, is_first: bool) -> Checkpoint:
        return self.best if held is None else self._fitted(self.best.state.on(rows), weight)

    def _anneal(self) -> None:
        learner = self.best.state if self._held is None else self.best.state.on(self.rows)
        self.best = self.best._replace(state=self._fitted(learner, self.best.kl_weight).state)

    def _fitted(self, learner: Any, weight: float) -> Checkpoint:
        losses: list[Tensor] = []

        def note(_: int, loss: Tensor) -> None:
            losses.append(loss)
            self._bar.update()

        self.learner = learner
        self._bar.set_description(f"kl_weight {weight:.3g}", refresh=False)
        learner.set_kl_weight(weight)
        try:
            learner.fit(note)
        finally:
            self.steps += len(losses)
            self.losses += [torch.stack(losses[i : i + PERIOD]).mean().item() for i in range(0, len(losses), PERIOD)]
        if learner.max_steps is not None and len(losses) >= 2 * learner.max_steps:
            message = f"Training was cut short after {len(losses)} steps. Raise max_steps for a better fit."
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return Checkpoint(learner, weight, len(losses))

    def _state(self, changes: dict[str, Tensor] | None = None) -> Any:
        return self.learner

    def _ready(self, checkpoint: Checkpoint, rows: Rows) -> Learner:
        learner: Any = checkpoint.state
        if len(learner.model.train_inputs[0]) != rows.size:  # the search was interrupted
            (learner := learner.on(rows)).fit(num_steps=0)
        return learner.eval()
