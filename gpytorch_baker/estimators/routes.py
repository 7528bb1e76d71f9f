"""The routes of a GP estimator: for each, which model it builds, how that is trained, and how it predicts."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.optim import NGD
from torch import Tensor
from torch.optim import Optimizer

from .._utils.checks import check_option
from .._utils.chunks import Chunk
from .._utils.host import replicate
from .._utils.seeds import PassingGenerator
from ..initialization import initialize_from_data
from ..kernels.priors import equalize_lengthscales
from ..likelihoods import GaussianSites
from ..likelihoods.gaussian import fixed_noise, power_term
from ..linalg.kernel_matrices import features_of
from ..mlls import StreamingMarginalLogLikelihood
from ..models import LowRankGP
from ..models.field_gp import MAX_DRAWS, default_draws, default_sizes
from ..training import fit
from ..training.descent import Callback, Descent, Schedule
from .outputs import is_long, long_rows
from .recipes import Parts, Recipe
from .rows import Rows
from .training import Checkpoint, Options, Training, negative_elbo, warn_of_max_steps

CLASS_DRAWS = 4  # only the frequencies of the warp are random in the kernel for classes, so its draws differ little
LEARNING_RATE, NATURAL_STEP, BATCH_SIZE, STREAMING_STEPS = 0.1, 0.3, 512, 100


def _on_blocks(parts: Parts, rows: Rows, options: Options, start: bool, callback: Callback) -> None:
    """The fitted model is a plain regression, also on sites."""
    model, rows = parts.model, as_modelled(rows, is_long(parts)).to(parts.like.device)
    if rows.is_gaussian:
        y, noise, model.weights = rows.gaussian_observations()
        model.likelihood = parts.likelihood if noise is None else fixed_noise(noise)
    else:
        sites: Any = {"weights": rows.weight, "offset": rows.offset, "num_classes": rows.num_classes}
        model.likelihood = GaussianSites(parts.likelihood, rows.y.flatten(), dtype=rows.x.dtype, **sites)
        y, model.weights = model.likelihood.targets, None
    model.set_train_data(rows.x, y, strict=False)
    steps: Any = {"num_steps": 0} if options.max_steps == 0 else {"max_steps": options.max_steps}
    try:
        rate, size = options.learning_rate, options.batch_size
        fit(model, learning_rate=rate, batch_size=size, start=start, callback=callback, **steps)
    finally:
        if isinstance(model.likelihood, GaussianSites):
            model.likelihood = fixed_noise(model.likelihood.noise)


class _ScaledNoiseGP(LowRankGP):
    """Its fixed noise is multiplied by that of a second likelihood, which is learned."""

    factor: GaussianLikelihood

    def terms(self, chunk: Chunk) -> tuple[Tensor, Tensor, Tensor]:
        features, residual, noise = super().terms(chunk)
        return features, residual, noise * self.factor.noise


def streaming_objective(parts: Parts, rows: Rows) -> Callable[[], Tensor]:
    """Minus the exact marginal likelihood of weighted rows, for each unit of weight."""
    kind, noise = (_ScaledNoiseGP, 1) if rows.noise is None else (LowRankGP, rows.noise[:, 0])
    kernel, mean = parts.model.covar_module, parts.model.mean_module
    model = kind(rows.x, rows.y[:, 0], fixed_noise(noise / rows.weight), kernel, mean=mean)
    model.factor = parts.likelihood
    mll = StreamingMarginalLogLikelihood(model.likelihood, model)
    return lambda: -(mll() + power_term(parts.noise, rows.weight).mean() * (rows.noise is None)) / rows.weight.mean()


def _streaming(parts: Parts, rows: Rows, options: Options, start: bool, callback: Callback) -> None:
    if start:
        _start(parts, rows)
    rows, schedule = rows.to(parts.like.device), _schedule(STREAMING_STEPS, options)
    try:
        descent = Descent(parts, streaming_objective(parts, rows), lambda: [_adam(parts.parameters(), schedule)])
        descent.follow(schedule, callback=callback)
    finally:
        parts.model.set_train_data(rows.x, rows.y[:, 0], strict=False)
        parts.model.likelihood = fixed_noise((parts.noise if rows.noise is None else rows.noise[:, 0]) / rows.weight)


def _variational(parts: Parts, rows: Rows, options: Options, start: bool, callback: Callback) -> None:
    """The ELBO on minibatches. q(u) takes natural-gradient steps, so that it keeps up with the kernel."""
    if start:
        _start(parts, rows)
    batches = rows.batches(options.batch_size or BATCH_SIZE)
    schedule = _schedule(round(40 * rows.size ** (1 / 3)), options)

    def optimizers() -> list[Optimizer]:
        named = dict(parts.model.named_parameters())
        points = [named.pop(name) for name in list(named) if name.endswith("inducing_points")]
        natural = [named.pop(name) for name in list(named) if "natural_" in name]
        groups = [{"params": named.values()}, {"params": points, "lr": 0.1 * schedule.learning_rate}]
        return [_adam(groups, schedule), NGD(natural, rows.weight.sum().item(), NATURAL_STEP)]

    Descent(parts, lambda: negative_elbo(parts, next(batches), rows), optimizers).follow(schedule, callback=callback)


def _start(parts: Parts, rows: Rows) -> None:
    x, y = rows.x.to(parts.like), None if rows.num_classes else rows.latent_values().mT.to(parts.like).squeeze(-1)
    with PassingGenerator():
        initialize_from_data(
            parts.model, x, y, likelihood=parts.likelihood if rows.is_gaussian else GaussianLikelihood()
        )
    if parts.recipe["kernel"] is None:
        equalize_lengthscales(parts.model.covar_module)


def _schedule(num_steps: int, options: Options) -> Schedule:
    count = num_steps if options.max_steps is None else min(num_steps, options.max_steps)
    return Schedule(count, options.learning_rate or LEARNING_RATE)


def _adam(parameters: Any, schedule: Schedule) -> Optimizer:
    return torch.optim.Adam(parameters, schedule.learning_rate, betas=(0.8, 0.95))


def _exact_draws(rows: Rows, is_default: bool) -> int:
    most = CLASS_DRAWS if rows.num_classes else MAX_DRAWS
    return min(default_draws(rows.modelled_shape[1]), most) if is_default else MAX_DRAWS


class Route(NamedTuple):
    """One way to fit a GP.

    :param kind: Of its recipe.
    :param train: Gives the model these rows, starts it if asked to, and trains it.
    :param draws: How many a prediction averages, given whether the kernel is the default. 0 takes the medians.
    :param leaves_out: Whether it can predict each training row from the others, which calibrates it.
    """

    kind: str
    train: Callable[[Parts, Rows, Options, bool, Callback], None]
    draws: Callable[[Rows, bool], int]
    leaves_out: bool = False


ROUTES = {
    "dense": Route("neighbor_gp", _on_blocks, _exact_draws, True),  # predicts from all rows
    "neighbors": Route("neighbor_gp", _on_blocks, lambda *_: 0, True),  # from near rows
    "streaming": Route("low_rank_gp", _streaming, lambda *_: 16),  # from the weights of the features
    "variational": Route("sparse_gp", _variational, lambda *_: 16),  # from inducing points
}
GROUP_ROUTES = ("auto", "dense", "neighbors")  # whose default regression model takes groups and missing targets


def choose_route(option: Any, rows: Rows, kernel: Kernel | None) -> str:
    """:param kernel: The user's."""
    route = check_option("route", option, ("auto", *ROUTES))
    if rows.has_missing_targets and not (kernel is None and rows.noise is None and route in GROUP_ROUTES):
        raise ValueError(
            "y contains NaN, which needs the default kernel, no noise=, and the dense or the neighbours route. Leave "
            "those options out, or drop the rows with a missing target."
        )
    count, size = rows.modelled_shape
    with torch.no_grad():
        has_features = route == "streaming" if kernel is None else features_of(kernel(rows.x[:2])) is not None
    can_stream = has_features and rows.is_gaussian and rows.num_outputs == 1
    if route == "streaming" and not can_stream:
        raise ValueError(
            'route="streaming" is for regression on one target with Gaussian noise, and a kernel that has finitely '
            'many features, such as BaKerKernel. Use route="auto".'
        )
    if route != "auto":
        return route
    if size <= default_sizes(1, count)["max_exact_rows"]:
        return "dense"
    return "streaming" if can_stream else "neighbors"


def as_modelled(rows: Rows, is_long: bool) -> Rows:
    """In the long layout there is a row for each value that was observed."""
    if not is_long:
        return rows
    known = ~rows.y.isnan()
    each = rows.take(known.nonzero()[:, 0])
    return each._replace(x=long_rows(rows.x, rows.num_outputs)[known.flatten()], y=rows.y[known].unsqueeze(-1))


def sizes_of(rows: Rows, route: str) -> dict[str, int]:
    """The keywords of a ``NearestNeighborGP``."""
    (count, size), num_dims = rows.modelled_shape, rows.x.size(-1) + rows.has_missing_targets
    return default_sizes(num_dims, count) | {"max_exact_rows": size * (route == "dense")}


def parts_on(recipe: Recipe, rows: Rows) -> Parts:
    """Observations that are not Gaussian become sites in training. Until then, others stand in for those."""
    rows = as_modelled(rows, bool(recipe.get("is_long")))
    if rows.is_gaussian:
        y, noise, weights = rows.gaussian_observations()
    else:
        y = (rows.x.new_zeros(rows.num_outputs, rows.size) if rows.num_classes else rows.latent_values()).squeeze(0)
        noise, weights = torch.ones_like(y), None
    return Parts(recipe, x=rows.x, y=y, noise=noise, weights=weights).double()


class GPTraining(Training):
    """Trains by its route: once for each KL weight that is tried, and then on all rows. A state is a ``Parts``.

    The default kernels can shrink an unused output to zero at no cost in KL, so a lower weight gains nothing for them.

    :param is_started: Whether to go on from the model's parameters.
    """

    price = 1.0  # the AIC's penalty for one more parameter

    def __init__(self, parts: Parts, rows: Rows, options: Options, route: str, is_started: bool) -> None:
        is_tuned = route == "streaming" or (parts.recipe.get("kernel") is not None and route != "neighbors")
        cap = options.max_steps and 2 * options.max_steps  # it counts for each half of a schedule
        super().__init__(parts, rows, options._replace(max_steps=cap), is_tuned and rows.is_gaussian)
        self.route, self.is_started, self.best = route, is_started, self.best._replace(state=self.parts)
        self.rows_of_best: Rows | None = None

    def needs_calibration(self, kl_weight: float) -> bool:
        """If it tempers the KL or most rows' likelihood, or sets each class against the rest."""
        if not (self.rows.is_gaussian or self.rows.num_classes) or is_long(self.parts):  # these have no correction
            return False
        is_against_rest = self.route == "variational" and self.rows.num_classes > 2
        return kl_weight < 1 or bool(self.rows.weight.median() < 0.5) or is_against_rest

    def attempt(self, kl_weight: float) -> Checkpoint:
        parts = replicate(self.best.state) if self.kl_scores else self.best.state
        return self._train(Checkpoint(parts, kl_weight), self.rest, self.options)

    def finish(self) -> None:
        self.rows_of_best = self.rows
        self._train(self.best, self.rows, self.options)

    def _train(self, checkpoint: Checkpoint, rows: Rows, options: Options) -> Checkpoint:
        parts, start, before = checkpoint.state, not self.is_started, len(self.losses)
        parts.to(options.device).train().set_kl_weight(checkpoint.kl_weight)
        self.is_started = True
        ROUTES[self.route].train(parts, rows, options, start, self.note)
        if options.max_steps and len(self.losses) - before >= options.max_steps:
            warn_of_max_steps(options.max_steps)
        return checkpoint

    def ready(self, checkpoint: Checkpoint, rows: Rows) -> Parts:
        return checkpoint.state.eval()

    def result(self) -> Parts:
        if self.rows_of_best is None:  # the search was interrupted
            self._train(self.best, self.rows, self.options._replace(max_steps=0))
        return super().result()
