"""Pictures of predictions, kernels and copulas. Each function draws on ``ax``, or on a new figure, and returns it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import gpytorch
import numpy as np
import torch
from gpytorch.distributions import MultitaskMultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import Likelihood
from gpytorch.models import ApproximateGP, ExactGP
from scipy import stats
from torch import Tensor, nn

from ._utils.checks import check_count, check_extra, check_option, check_tensor
from ._utils.host import is_interleaved
from ._utils.precision import full_precision
from ._utils.protocols import HasExtractor, declares
from ._utils.rows import as_inputs, row_dim
from ._utils.seeds import seeded
from .copulas import Copula
from .draws import DrawSet, held_copy, random_modules, stored_draws
from .estimators.arrays import Numbers
from .kernels.local import local_amplitude, local_lengthscale
from .kernels.spectral_kernel import SpectralKernel
from .prediction import Prediction, predict

check_extra("matplotlib", "plots")

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = [
    "plot_components",
    "plot_copula",
    "plot_covariance",
    "plot_field",
    "plot_frequencies",
    "plot_prediction",
    "plot_reliability",
]

COPULA_CELLS = 100
FIELD_POINTS = {1: 200, 2: 40}  # along each axis, for one column and for two
FIELD_LABELS = {"lengthscale": "local lengthscale", "amplitude": "prior deviation", "noise": "noise deviation"}


def plot_prediction(
    prediction: Prediction, x: Any, *, output: int | None = None, observed: bool = False, ax: "Axes | None" = None
) -> "Axes":
    r"""The mean of a prediction, with a band for each part of its variance.

    The inner band is :math:`\pm 2 \sqrt{\text{conditional\_variance}}`, and the outer one, which adds the draw
    variance, is :math:`\pm 2 \sqrt{\text{variance}}`.

    :param x: Where each row goes on the horizontal axis: ``n`` or ``n x 1``, in any order.
    :param output: Which output to show, if the moments are ``n x T``.
    :param observed: Also draw the 95% interval for a new observation, which needs a likelihood.

    >>> from gpytorch_baker import predict
    >>> x = torch.linspace(0, 1, 20).unsqueeze(-1)
    >>> plot_prediction(predict(torch.nn.Linear(1, 1), x), x).get_legend_handles_labels()[1]
    ['mean', 'conditional variance', '+ draw variance']
    """
    if not isinstance(prediction, Prediction):
        raise TypeError(f"Expected the Prediction that predict(model, x) gives, but got {type(prediction).__name__}.")
    x, shape = _array("x", x), tuple(prediction.mean.shape)
    if len(shape) > 2 or x.shape not in (shape[:1], (shape[0], 1)):
        raise ValueError(
            f"x has shape {x.shape} and the prediction {shape}. Pass one coordinate for each row, such as x[:, 0], "
            "and the prediction of a model without a batch shape."
        )
    if len(shape) == 2 and (output is None or check_count("output", output, minimum=0) >= shape[1]):
        raise ValueError(f"The prediction has {shape[1]} outputs. Choose one with output=, from 0 to {shape[1] - 1}.")
    if len(shape) == 1 and output not in (None, 0):
        raise ValueError(f"The prediction has one output, but output is {output}. Leave it out.")
    order = x.ravel().argsort()
    parts = [prediction.mean, 2 * prediction.conditional_variance.sqrt(), 2 * prediction.stddev]
    parts += prediction.interval(0.95) if observed else ()
    mean, inner, outer, *interval = (_array("prediction", p).reshape(len(x), -1)[order, output or 0] for p in parts)

    ax, x = _axes(ax), x.ravel()[order]
    ax.plot(x, mean, color="C0", label="mean")
    style: dict[str, Any] = {"alpha": 0.35, "linewidth": 0}
    ax.fill_between(x, mean - inner, mean + inner, color="C0", label="conditional variance", **style)
    ax.fill_between(x, mean + inner, mean + outer, color="C1", label="+ draw variance", **style)
    ax.fill_between(x, mean - outer, mean - inner, color="C1", **style)
    for end, label in zip(interval, ("95% of observations", None), strict=False):
        ax.plot(x, end, ":", color="0.3", linewidth=1, label=label)
    ax.legend(fontsize="small")
    return ax


def plot_components(estimator: Any, X: Any, level: float = 0.95) -> "np.ndarray":
    """The parts of a fit over time, with their intervals, one above the other. It returns the axes of a new figure.

    :param estimator: A fitted ``BaKerGPRegressor``, with one target.
    :param X: The rows of one series, which may reach into the future.

    >>> from gpytorch_baker.estimators import BaKerGPRegressor
    >>> days = np.arange("2024-01-01", "2024-02-01", dtype="datetime64[D]")[:, None]
    >>> estimator = BaKerGPRegressor(num_draws=2, random_state=0).fit(days, np.arange(31) % 7)
    >>> [ax.get_ylabel() for ax in plot_components(estimator, days)]
    ['trend', 'week']
    """
    from matplotlib import pyplot

    parts = estimator.predict_components(X, level)
    times = parts["trend"].time
    if parts["trend"].value.ndim > 1:
        raise ValueError("plot_components is for one target. Plot the columns of predict_components yourself.")
    order, size = times.argsort(), (7, 0.5 + 1.5 * len(parts))
    axes = pyplot.subplots(len(parts), sharex=True, squeeze=False, figsize=size, layout="constrained")[1][:, 0]
    for ax, (name, part) in zip(axes, parts.items(), strict=True):
        ax.plot(times[order], part.value[order], linewidth=1)
        ax.fill_between(times[order], part.lower[order], part.upper[order], alpha=0.35, linewidth=0)
        ax.set_ylabel(f"{name} (factor)" if part.is_factor else name)
    return axes


def plot_covariance(
    model: Kernel | ExactGP | ApproximateGP, x: Tensor, *, num_draws: int = 256, seed: int = 0, ax: "Axes | None" = None
) -> "Axes":
    r"""The prior covariance matrix of the mixture over draws. The model and the global generator stay as they are.

    .. math:: \mathrm{Cov}(f(x), f(y)) = E\, k(x, y) + \mathrm{Cov}(m(x), m(y))

    The second term is zero unless the mean depends on the draw. The axes show ``x`` if it has one column, and the row
    numbers if not. Several outputs get a block each.

    :param model: A kernel, or a GP, whose extractor then counts too. It must have no batch shape.
    :param x: ``n`` inputs of the model.
    :param num_draws: How many draws to average; at most the stored sets of batch-norm statistics.

    >>> from gpytorch_baker.kernels import BaKerKernel
    >>> plot_covariance(BaKerKernel(1), torch.linspace(-3, 3, 20), num_draws=8).collections[0].get_array().shape
    (20, 20)
    """
    if not isinstance(model, (Kernel, ExactGP, ApproximateGP)):
        raise TypeError(f"model must be a GPyTorch kernel, ExactGP or ApproximateGP, but got {type(model).__name__}.")
    (x,) = as_inputs(model, check_tensor("x", x), "x")
    if row_dim(model, x) != 0 or len(x) < 2:
        raise ValueError(f"x must be two or more rows with no batch shape, but has shape {tuple(x.shape)}.")
    is_line = x.shape[1:] == (1,)
    x = x.sort(0).values if is_line else x
    matrix = _array("The covariance", _mixture_covariance(model, x, check_count("num_draws", num_draws), seed))
    is_line = is_line and len(matrix) == len(x)
    ticks, name = (_array("x", x).ravel(), "x") if is_line else (np.arange(len(matrix)), "row")

    ax, limit = _axes(ax), np.abs(matrix).max()
    mesh = ax.pcolormesh(ticks, ticks, matrix, cmap="RdBu_r", vmin=-limit, vmax=limit, rasterized=True)
    ax.set(xlabel=name, ylabel=name, aspect="equal", ylim=sorted(ax.get_ylim(), reverse=True))
    _colorbar(ax, mesh, "covariance")
    return ax


def plot_field(
    model: Any,
    x: Any,
    quantity: str = "lengthscale",
    *,
    columns: Sequence[int] | None = None,
    likelihood: Likelihood | None = None,
    num_draws: int = 8,
    ax: "Axes | None" = None,
) -> "Axes":
    """How a GP differs from place to place, as a curve over one column or a map over two, on a logarithmic scale.

    :param model: A GP with one output and a ``covar_module``, or a fitted ``BaKerGPRegressor``, in the user's units.
    :param x: ``n x d`` inputs. The plot spans their range, and other columns stand at their medians. An estimator
        takes its frame, whose dates are plotted in seconds.
    :param quantity: ``"amplitude"`` is the prior standard deviation, and ``"noise"`` that of the noise.
        ``"lengthscale"`` is the distance at which the correlation falls to 0.61, as an RBF kernel's does at one
        lengthscale; for two columns it is the geometric mean of both.
    :param columns: One or two. Default: the first two.
    :param likelihood: For the noise of a model that does not hold it.

    >>> from gpytorch_baker.likelihoods import HeteroskedasticLikelihood
    >>> from gpytorch_baker.models import NearestNeighborGP
    >>> x = torch.randn(50, 1)
    >>> model = NearestNeighborGP(x, x[:, 0], HeteroskedasticLikelihood(1), gpytorch.kernels.RBFKernel())
    >>> plot_field(model, x, "noise").get_ylabel()
    'noise deviation'
    """
    label = FIELD_LABELS[check_option("quantity", quantity, FIELD_LABELS)]
    rows = model.numeric_inputs(x).numpy() if hasattr(model, "numeric_inputs") else _array("x", x)
    rows = rows[:, None] if rows.ndim == 1 else rows
    columns = list(range(min(rows.shape[-1], 2)) if columns is None else columns)
    if rows.ndim != 2 or len(set(columns)) not in FIELD_POINTS or not set(columns) <= set(range(rows.shape[1])):
        raise ValueError(f"x must be n x d, and columns one or two of its columns, but got {rows.shape} and {columns}.")
    ticks = [np.linspace(np.nanmin(rows[:, j]), np.nanmax(rows[:, j]), FIELD_POINTS[len(columns)]) for j in columns]
    points = np.tile(np.nanquantile(rows, 0.5, 0, method="lower"), (len(ticks[0]) ** len(columns), 1))
    points[:, columns] = np.stack(np.meshgrid(*ticks), -1).reshape(len(points), -1)
    values = _local_values(model, points, quantity, columns, likelihood, check_count("num_draws", num_draws))
    if values.shape != (len(points),):
        raise ValueError("plot_field is for a model with one output and no batch shape.")

    ax, names = _axes(ax), getattr(model, "feature_names_in_", [f"column {j}" for j in range(rows.shape[1])])
    if len(columns) == 1:
        ax.plot(ticks[0], values)
        ax.set(xlabel=names[columns[0]], ylabel=label, yscale="log")
    else:
        _colorbar(ax, ax.pcolormesh(*ticks, values.reshape(len(ticks[1]), -1), norm="log", rasterized=True), label)
        ax.set(xlabel=names[columns[0]], ylabel=names[columns[1]])
    return ax


def plot_frequencies(
    model: nn.Module, *, column: int = 0, num_samples: int = 32, seed: int = 0, ax: "Axes | None" = None
) -> "Axes":
    r"""Samples of each pair :math:`(\omega, \omega')`, larger and darker for a larger share of the variance.

    Frequencies are in radians per unit of the inputs. A stationary kernel has all its pairs on the diagonal.

    :param model: A ``BaKerKernel`` or an ``ExpectedBaKerKernel`` with no batch shape, or a module that holds just one.
    :param column: Which of the kernel's (active) input columns to show.

    >>> from gpytorch_baker.kernels import BaKerKernel
    >>> plot_frequencies(BaKerKernel(3, num_pairs=8), column=2, num_samples=10).collections[0].get_offsets().shape
    (80, 2)
    """
    kernels = [k for k in (model.modules() if isinstance(model, nn.Module) else ()) if isinstance(k, SpectralKernel)]
    if len(kernels) != 1:
        raise TypeError(
            f"Pass one BaKerKernel or ExpectedBaKerKernel, or a module that holds just one. This "
            f"{type(model).__name__} holds {len(kernels)}."
        )
    (kernel,) = kernels
    if kernel.batch_shape:
        raise ValueError(f"The kernel has batch shape {tuple(kernel.batch_shape)}. Pass one member: kernel[i].")
    if check_count("column", column, minimum=0) >= kernel.num_dims:
        raise ValueError(f"column must be below the kernel's num_dims, {kernel.num_dims}, but got {column}.")
    with seeded(check_count("seed", seed, minimum=0)):
        pairs = torch.stack(kernel.sample_frequencies(num_samples))
    shares, order = kernel.amplitudes.sort()  # the strongest on top
    first, second = _array("The frequencies", pairs[:, :, order, column].mT.flatten(1))
    colors = _array("The amplitudes", shares).repeat(num_samples)

    ax = _axes(ax)
    dots = ax.scatter(first, second, 3 + 100 * colors, colors, cmap="viridis_r", vmin=0, linewidths=0)
    ax.axline((first[0], first[0]), slope=1, color="0.7", linewidth=0.8, zorder=0)
    limits = (*ax.get_xlim(), *ax.get_ylim())
    ax.set(xlabel=r"$\omega$", ylabel=r"$\omega'$", aspect="equal")
    ax.set(xlim=(min(limits), max(limits)), ylim=(min(limits), max(limits)))
    _colorbar(ax, dots, "share of the variance")
    return ax


@torch.no_grad()
def plot_copula(
    copula: Copula, *, index: int | tuple[int, ...] | None = None, scores: bool = False, ax: "Axes | None" = None
) -> "Axes":
    r"""The density :math:`c(u, v)` of a copula. Every picture has the same colour scale, so they can be compared.

    :param index: Which member of a batch to show. For ``kernel.copula`` that is ``(pair, column)``.
    :param scores: Show the density under standard Normal marginals, :math:`c(\Phi(z), \Phi(z')) \phi(z) \phi(z')`,
        which is the shape of a pair of frequencies.

    >>> from gpytorch_baker.copulas import ClaytonCopula
    >>> plot_copula(ClaytonCopula(torch.tensor([0.5, 2.0])), index=1).get_xlim() == (0, 1)
    True
    """
    if not isinstance(copula, Copula):
        raise TypeError(f"Expected a copula, such as ClaytonCopula(2.0) or kernel.copula, not {type(copula).__name__}.")
    if index is not None and copula.batch_shape:
        copula = copula.from_raw(copula.to_raw()[index])
    if copula.batch_shape.numel() != 1:
        raise ValueError(f"The copula has batch shape {tuple(copula.batch_shape)}. Choose one member with index=.")
    edges = np.linspace(*((-3, 3) if scores else (0, 1)), COPULA_CELLS + 1)
    centres = (edges[1:] + edges[:-1]) / 2
    z = torch.as_tensor(centres if scores else stats.norm.ppf(centres), device=copula.kendall_tau().device)
    second, first = torch.cartesian_prod(z, z).view(-1, *[1] * len(copula.batch_shape), 2).unbind(-1)
    density = copula.log_prob_scores(first, second).exp().view(len(z), len(z)).numpy(force=True)
    if scores:
        density = density * np.outer(stats.norm.pdf(centres), stats.norm.pdf(centres))

    ax = _axes(ax)
    mesh = ax.pcolormesh(edges, edges, density, cmap="magma_r", vmin=0, vmax=0.3 if scores else 4, rasterized=True)
    ax.set(xlabel="z" if scores else "u", ylabel="z'" if scores else "v", aspect="equal")
    _colorbar(ax, mesh, "density", extend="max")
    return ax


def plot_reliability(
    probs: Any, labels: Any, *, num_bins: int = 10, label: str | None = None, ax: "Axes | None" = None
) -> "Axes":
    r"""How often the most probable class is right, against its probability. A calibrated model is on the diagonal.

    Rows go into bins of equal width by that probability, and a bar is the exact 95% interval of a bin's accuracy. The
    legend gives the expected calibration error, :math:`\sum_b n_b |\text{accuracy}_b - \text{confidence}_b| / n`.

    :param probs: ``n x C``, from ``Prediction.probs`` or ``predict_proba``.
    :param labels: ``n``: the column of each row's true class.
    :param label: A name for the legend, to compare several models on one ``ax``.

    >>> plot_reliability([[0.9, 0.1], [0.1, 0.9]], [0, 0]).get_legend_handles_labels()[1]
    ['ECE 0.400']
    """
    probs, labels = _array("probs", probs), np.asarray(labels.cpu() if isinstance(labels, Tensor) else labels)
    if probs.ndim != 2 or probs.shape[1] < 2 or labels.shape != probs.shape[:1] or not len(labels):
        raise ValueError(
            f"probs must be n x C and labels n, for n > 0, but they have shapes {probs.shape} and {labels.shape}. "
            "Give both columns for two classes."
        )
    if probs.min() < 0 or not np.allclose(probs.sum(1), 1, atol=0.01):
        raise ValueError("Each row of probs must be probabilities that sum to 1. Apply a softmax to logits.")
    if labels.dtype.kind not in "biuf" or not np.isin(labels, np.arange(probs.shape[1])).all():
        raise ValueError(
            f"labels must be column numbers, from 0 to {probs.shape[1] - 1}. For an estimator, pass "
            "np.searchsorted(estimator.classes_, y)."
        )
    confidences, is_right = probs.max(1), probs.argmax(1) == labels
    edges = np.linspace(0, 1, check_count("num_bins", num_bins) + 1)
    _, bins, counts = np.unique(np.searchsorted(edges[1:-1], confidences), return_inverse=True, return_counts=True)
    right = np.bincount(bins, is_right)
    confidence, accuracy = np.bincount(bins, confidences) / counts, right / counts
    intervals = np.array([stats.binomtest(int(k), int(n)).proportion_ci() for k, n in zip(right, counts, strict=True)])
    name = f"ECE {np.average(np.abs(accuracy - confidence), weights=counts):.3f}"

    ax = _axes(ax)
    ax.axline((0, 0), (1, 1), color="0.7", linewidth=0.8, zorder=0)
    bars, name = np.abs(intervals.T - accuracy), name if label is None else f"{label}, {name}"
    ax.errorbar(confidence, accuracy, bars, marker="o", markersize=4, elinewidth=0.7, label=name)
    ax.set(xlabel="confidence", ylabel="accuracy", xlim=(0, 1.02), ylim=(0, 1.02), aspect="equal")
    ax.legend(fontsize="small", loc="lower left")
    return ax


def _mixture_covariance(model: nn.Module, x: Tensor, num_draws: int, seed: int) -> Tensor:
    with torch.inference_mode(False), torch.no_grad(), full_precision():
        model = held_copy(model)
        num_draws = min(num_draws, stored_draws(model) or num_draws) if random_modules(model) else 1
        means, total = [], torch.zeros((), dtype=torch.float64, device=x.device)
        for replica in DrawSet(model, num_draws, seed).copies():
            mean, covariance = _prior(replica, x)
            means.append(mean.double())
            total = total + covariance
    return total / num_draws + torch.stack(means, -1).cov(correction=0)


@torch.no_grad()
def _local_values(
    model: Any, points: np.ndarray, quantity: str, columns: list[int], likelihood: Likelihood | None, num_draws: int
) -> np.ndarray:
    """The geometric mean over the draws; for the noise, the root of its mean variance."""
    is_estimator = hasattr(model, "model_inputs")
    gp = getattr(model, "model_", model)
    if not isinstance(getattr(gp, "covar_module", None), Kernel) or declares(gp, HasExtractor):
        raise TypeError("model must be a GP with a covar_module on its inputs, or a fitted BaKerGPRegressor.")

    def inputs(rows: np.ndarray) -> Tensor:
        flat = rows.reshape(-1, rows.shape[-1])
        features = model.model_inputs(Numbers(flat)) if is_estimator else next(gp.parameters()).new_tensor(flat)
        return features.view(*rows.shape[:-1], -1)

    if quantity == "noise" and is_estimator and model._predictor.shape is not None:  # which rescales the whole error
        return model.y_scale_ * _array("The noise", model._outputs(Numbers(points)).noise.mean(0)[:, 0]) ** 0.5
    if quantity == "noise":
        prediction = (
            model.predict_distribution(Numbers(points))
            if is_estimator
            else predict(gp, inputs(points), likelihood, num_draws=num_draws)
        )
        if ((prediction.observed_mean - prediction.mean).abs() > 1e-3 * prediction.observed_variance.sqrt()).any():
            raise ValueError(
                "This likelihood does not add a noise to the latent function, so there is none to plot. Plot the "
                "width of the predicted intervals instead."
            )
        return _array("The noise", prediction.observed_variance - prediction.variance) ** 0.5
    x, segments = inputs(points), []
    for column in columns if quantity == "lengthscale" else ():
        distances = np.ptp(points[:, column]) * np.logspace(-3.5, 1, 28)
        half = distances[:, None, None] / 2 * np.eye(points.shape[1])[column]
        segments.append((inputs(points - half), inputs(points + half), x.new_tensor(distances)))
    logs = []
    for kernel in DrawSet(held_copy(gp.covar_module), num_draws, seed=0).copies():
        if kernel.batch_shape:
            return np.empty(0)
        logs += [local_lengthscale(kernel, *each).log() for each in segments] or [local_amplitude(kernel, x).log()]
    unit = getattr(model, "y_scale_", 1.0) if quantity == "amplitude" else 1.0
    return unit * _array(f"The {quantity}", torch.stack(logs).mean(0).exp())


def _prior(model: nn.Module, x: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the covariance under the current draw, output by output."""
    is_point_by_point = True
    if isinstance(model, Kernel):
        covariance = model(x).to_dense()
        mean = covariance.new_zeros(covariance.size(-1))
    else:
        with gpytorch.settings.prior_mode(True):
            prior = model(x, prior=True) if isinstance(model, ApproximateGP) else model(x)
        mean, covariance = prior.loc, prior.lazy_covariance_matrix.to_dense()
        is_point_by_point = isinstance(prior, MultitaskMultivariateNormal) and is_interleaved(prior)
    if covariance.dim() > 2:
        raise ValueError(f"The model has batch shape {tuple(covariance.shape[:-2])}. Pass one member: kernel[i].")
    order = torch.arange(len(mean), device=x.device)
    order = order.view(len(x), -1).mT.flatten() if is_point_by_point else order
    return mean[order], covariance[order][:, order]


def _array(name: str, value: Any) -> np.ndarray:
    """Finite numbers in float64, from a tensor on any device or from anything that NumPy takes."""
    try:
        array = value.detach().cpu().double().numpy() if isinstance(value, Tensor) else np.array(value, np.float64)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be a tensor or an array of numbers. Encode anything else first.") from error
    if not np.isfinite(array).all():
        raise ValueError(f"{name} has NaN or infinite values. Drop them, or train again with a lower learning rate.")
    return array


def _axes(ax: "Axes | None") -> "Axes":
    from matplotlib import pyplot

    if ax is not None and not isinstance(ax, pyplot.Axes):
        raise TypeError(f"ax must be one matplotlib Axes, such as axes[0], but got {type(ax).__name__}.")
    return pyplot.subplots(layout="constrained")[1] if ax is None else ax


def _colorbar(ax: "Axes", artist: Any, label: str, **options: Any) -> None:
    """A colour bar that belongs to ``ax``, and so has its height."""
    ax.figure.colorbar(artist, cax=ax.inset_axes((1.04, 0, 0.05, 1)), label=label, **options)
