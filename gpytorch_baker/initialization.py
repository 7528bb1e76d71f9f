"""A start for any model that fits the scale of its data."""

import copy
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import gpytorch
import numpy as np
import torch
from gpytorch import kernels
from gpytorch.likelihoods import GaussianLikelihood, Likelihood, MultitaskGaussianLikelihood
from gpytorch.models import ApproximateGP, ExactGP
from sklearn.cluster import kmeans_plusplus
from torch import Tensor, nn
from torch.utils.data import DataLoader, SequentialSampler

from ._checks import check_columns, check_tensor, dtype_of
from ._data import (
    Inputs,
    as_inputs,
    batch_inputs,
    evaluate,
    fit_to,
    full_precision,
    location_and_spread,
    restoring_modes,
    row_dim,
    set_constrained,
)
from ._host import GaussianLikelihoodBase, VariationalStrategyBase, clear_caches, reset_variational_distribution
from ._rows import sample_arrays
from ._structure import starting_lengthscale
from .draws import new_seed, random_modules
from .kernels.bridged_kernel import BridgedKernel
from .models import DKLBN, LowRankGP, start
from .nn import BatchNormExtractor
from .nn.statistics import warn_of_inducing_points

MAX_ROWS = 2048
MIN_ROWS, MAX_ENTRIES = 256, 2**23  # fewer rows of large images, whose activations must fit in memory
DISTANCE_KERNELS = (
    kernels.RBFKernel,
    kernels.MaternKernel,
    kernels.RQKernel,
    kernels.RFFKernel,
    kernels.PiecewisePolynomialKernel,
)


def initialize_from_data(
    model: nn.Module,
    train_x: Inputs | Iterable[Any],
    train_y: Tensor | None = None,
    *,
    likelihood: Likelihood | None = None,
) -> None:
    """Set a model's centres, scales, frequencies and inducing points from its training data. Call it before training.

    At most 2,048 random rows go through the model once, and each part is set from what reaches it:

    - this package's kernels and networks centre and scale their inputs, and draw new frequencies; for regression,
      a kernel also gives a pair of frequencies to each sharp peak of the periodogram;
    - RBF, Matern, RQ, RFF and piecewise polynomial kernels get lengthscales from the spread of their inputs, shorter
      if regression targets vary faster than that;
    - a variational strategy's inducing points are spread over its inputs (k-means++), and q(u) is set to the prior;
    - for regression, a ``ConstantMean`` gets the targets' mean, a ``ScaleKernel`` their variance, and a
      Gaussian likelihood a tenth of it (half, for a plain network);
    - a ``DKLBN`` gets a q(u) fitted to the targets, and for class labels a variance that allows confident logits.

    Hyperparameters with ``requires_grad=False`` stay. If anything raises, the model is left as it was.

    :param train_x: The inputs, or a tuple of them for a model that takes several; or a ``DataLoader`` of inputs, or
        of inputs and targets. One that goes through its data in order is read to the end, and only the sample is kept.
        A ``LowRankGP`` also takes the NumPy arrays that it streams.
    :param train_y: The targets: ``n``, or ``n x T``. They count as class labels if they are integers, or all lie in
        {-1, 0, 1}, unless the likelihood says otherwise.
    :param likelihood: The likelihood, if the model does not hold it.

    >>> from gpytorch_baker.kernels import BaKerKernel
    >>> kernel = BaKerKernel(1)
    >>> initialize_from_data(kernel, torch.arange(1958.0, 2003.0))
    >>> kernel.center.item()
    1980.0
    """
    modules = random_modules(model)
    if isinstance(train_x, DataLoader):
        if train_y is not None:
            raise ValueError("train_y cannot be matched to a DataLoader's rows. Let the loader give (x, y) batches.")
        train_x, train_y = _sample_loader(model, train_x)
    elif isinstance(train_x, np.ndarray) and isinstance(model, LowRankGP):
        train_x, train_y = sample_arrays(train_x, train_y, MAX_ROWS, next(model.parameters()).device)
    inputs, y = _sample_rows(model, as_inputs(model, train_x, "train_x"), train_y)  # type: ignore[arg-type]
    likelihood = likelihood or next((module for module in model.modules() if isinstance(module, Likelihood)), None)
    targets, labels = (y, None) if y is None or _is_regression(y, likelihood) else (None, y)
    if targets is not None and not targets.is_floating_point():
        targets = targets.to(dtype_of(model) or torch.float64)
    if targets is not None and hasattr(model, "outcome_transform"):  # a BoTorch model is a GP on what this gives
        targets, _ = copy.deepcopy(model.get_submodule("outcome_transform")).eval()(targets, X=inputs[0])

    saved = copy.deepcopy(model.state_dict())
    try:
        with torch.no_grad(), full_precision(), restoring_modes(model):
            if not model.training:
                model.train()
            _initialize_from_inputs(model, inputs, targets)
            if targets is not None:
                _initialize_from_targets(model, likelihood, targets)
            for module in modules:
                module.redraw(new_seed(), index=0)
            clear_caches(model)
            for strategy in _inducing_strategies(model):
                reset_variational_distribution(strategy)
            if labels is not None and isinstance(model, DKLBN):
                _initialize_from_labels(model, likelihood, inputs[0], labels)
            elif targets is not None and isinstance(model, DKLBN) and targets.shape[1:] == (model.num_outputs,):
                _fit_head(model, inputs[0], targets.double(), location_and_spread(targets)[1].squeeze().square())
    except BaseException:
        model.load_state_dict(saved)
        raise
    finally:
        clear_caches(model)


def _sample_size(x: Tensor, dim: int) -> int:
    return min(MAX_ROWS, max(MIN_ROWS, MAX_ENTRIES // max(math.prod(x.shape[dim + 1 :]), 1)))


def _sample_loader(model: nn.Module, loader: DataLoader) -> tuple[Tensor, Tensor | None]:
    """A sample of a loader's inputs and targets: the rows that drew the smallest random keys so far."""
    kept: list[Tensor] = []
    for batch in loader:
        x = batch_inputs(batch)
        y = batch[1:2] if isinstance(batch, (tuple, list)) else ()
        if any(not isinstance(part, Tensor) or part.shape[:1] != x.shape[:1] for part in y):
            raise ValueError("The second part of a DataLoader's batch must be a tensor with a target for each row.")
        parts = [torch.rand(len(x), device="cpu"), x, *y]
        parts = [torch.cat(pair) for pair in zip(kept, parts, strict=True)] if kept else parts
        size = _sample_size(x, 0)
        rows = parts[0].argsort()[:size]
        kept = [part[rows] for part in parts]
        if len(rows) == size and not isinstance(loader.sampler, SequentialSampler):
            break  # it shuffles, or it is a stream that may never end
    if not kept:
        raise ValueError("The DataLoader gave no batch. Pass one over the training data.")
    device = next(model.parameters(), kept[1]).device
    return kept[1].to(device), kept[2].to(device) if len(kept) > 2 else None


def _sample_rows(
    model: nn.Module, inputs: tuple[Tensor, ...], y: Tensor | None
) -> tuple[tuple[Tensor, ...], Tensor | None]:
    """At most ``MAX_ROWS`` rows of the inputs, and of the targets as ``... x n x T``."""
    dim = row_dim(model, inputs[0])
    num_rows = inputs[0].size(dim)
    if num_rows == 0:
        raise ValueError("train_x has no rows. Pass the training inputs.")
    if y is not None:
        if gpytorch.settings.observation_nan_policy.value() != "ignore" and isinstance(y, Tensor):
            y = torch.where(y.isnan(), y.nanmean(), y) if y.is_floating_point() else y
        shape = check_tensor("train_y", y).shape
        if num_rows not in shape[-2:]:
            raise ValueError(
                f"train_x has {num_rows} rows, but train_y has shape {tuple(shape)}. Give each row a target."
            )
        y = y if (len(shape) == dim + 2 and shape[-2] == num_rows) or shape[-1] != num_rows else y.unsqueeze(-1)
    size = _sample_size(inputs[0], dim)
    if num_rows > size:
        rows = torch.randperm(num_rows, device=inputs[0].device)[:size]
        inputs = tuple(part.index_select(dim, rows) for part in inputs)
        y = None if y is None else y.index_select(-2, rows)
    return inputs, y


def _is_regression(y: Tensor, likelihood: nn.Module | None) -> bool:
    if likelihood is not None:
        location_scale = (gpytorch.likelihoods.StudentTLikelihood, gpytorch.likelihoods.LaplaceLikelihood)
        if isinstance(likelihood, gpytorch.likelihoods.DirichletClassificationLikelihood):
            return y.is_floating_point()  # its transformed targets
        return isinstance(likelihood, (GaussianLikelihoodBase, *location_scale))
    return y.is_floating_point() and not ((y == 0) | (y.abs() == 1)).all()


def _inducing_strategies(model: nn.Module) -> list[VariationalStrategyBase]:
    own = (gpytorch.variational.VariationalStrategy, gpytorch.variational.UnwhitenedVariationalStrategy)
    return [module for module in model.modules() if isinstance(module, own)]


def _initialize_from_inputs(model: nn.Module, inputs: tuple[Tensor, ...], y: Tensor | None) -> None:
    """Run the model once, setting each part from its inputs just before it first uses them."""
    targets = [y]  # emptied once a network has run: how y varies along untrained features says nothing
    with ExitStack() as stack:
        for module in model.modules():
            if not isinstance(module, gpytorch.Module) and list(module.parameters(recurse=False)):
                stack.enter_context(module.register_forward_hook(lambda *_: targets.clear()))
            if hasattr(module, "initialize_from_inputs"):
                stack.enter_context(_before_forward(module, functools.partial(_initialize_own, module, targets)))
            elif isinstance(module, DISTANCE_KERNELS):
                stack.enter_context(
                    _before_forward(module, functools.partial(_initialize_lengthscale, module, targets))
                )
            elif isinstance(module, kernels.InducingPointKernel):
                stack.enter_context(_before_forward(module, functools.partial(_initialize_sparse_kernel, module)))
            elif isinstance(module, BatchNormExtractor):
                stack.enter_context(_before_forward(module, lambda _: warn_of_inducing_points(model)))
            elif isinstance(module, DKLBN) and module.inducing_space == "input":
                stack.enter_context(_before_forward(module.extractor, functools.partial(_initialize_inputs, module)))
        for strategy in _inducing_strategies(model):
            strategy.variational_params_initialized.fill_(1)  # or it would run the prior on the old points first
            stack.enter_context(_before_forward(strategy, functools.partial(_initialize_strategy, strategy)))
        if isinstance(model, kernels.Kernel):
            model(*inputs).diagonal(dim1=-1, dim2=-2)
        else:
            evaluate(model.forward(*inputs) if isinstance(model, ExactGP) else model(*inputs))


@contextmanager
def _before_forward(module: nn.Module, action: Callable[[Tensor], None]) -> Iterator[None]:
    """Call ``action`` on the first input of ``module``. Hooks would not do: GPyTorch's modules skip them."""
    forward, own = module.forward, vars(module).get("forward")
    pending = [action]

    def intercept(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if pending:
            pending.pop()(x)
        return forward(x, *args, **kwargs)

    vars(module)["forward"] = intercept
    try:
        yield
    finally:
        del vars(module)["forward"]
        if own is not None:
            vars(module)["forward"] = own


def _initialize_own(module: Any, targets: list[Tensor | None], x: Tensor) -> None:
    module.initialize_from_inputs(x, targets[0] if targets else None)


def _initialize_lengthscale(kernel: kernels.Kernel, targets: list[Tensor | None], x: Tensor) -> None:
    spread = location_and_spread(x)[1]
    if kernel.ard_num_dims is None:
        variance = x.double().var(-2, correction=0, keepdim=True).mean(-1, keepdim=True)
        spread = variance.masked_fill(variance == 0, 1.0).sqrt()
    # A network's features drift as it trains, and must not outrun the inducing points: they get twice the reach.
    lengthscale = starting_lengthscale(x, targets[0], spread) if targets else starting_lengthscale(x, None, 2 * spread)
    set_constrained(kernel, "lengthscale", lengthscale)


def _initialize_strategy(strategy: VariationalStrategyBase, x: Tensor) -> None:
    if getattr(strategy.model, "inducing_space", None) != "input":
        _spread_points(strategy.inducing_points, x)
    evaluate(strategy.model.forward(x))  # so that the kernel meets the data before it meets the inducing points


def _initialize_inputs(model: DKLBN, x: Tensor) -> None:
    _spread_points(model.base_strategy.inducing_points, x.flatten(len(model.extractor.leading_shape(x))))


def _initialize_sparse_kernel(kernel: kernels.InducingPointKernel, x: Tensor) -> None:
    _spread_points(kernel.inducing_points, x)
    kernel.base_kernel(x, diag=True)


def _spread_points(points: Tensor, x: Tensor) -> None:
    """Move ``points`` (``... x m x d``) onto rows of ``x`` that lie far apart, or near them if there are too few."""
    check_columns(x, points.size(-1), "With these inducing points, the model")
    if not points.requires_grad:
        return
    members = x.reshape(-1, *x.shape[-2:])
    is_batched = x.shape[:-2] == points.shape[:-2] and not (members == members[0]).all()
    chosen = [_spread_rows(rows, points.size(-2)) for rows in (members if is_batched else [members.flatten(0, 1)])]
    points.data = torch.stack(chosen).view(points.shape) if is_batched else chosen[0].expand_as(points).clone()


def _spread_rows(x: Tensor, count: int) -> Tensor:
    rows = x.unique(dim=0)
    location, spread = location_and_spread(rows)
    if len(rows) < count:
        copies = rows[torch.randint(len(rows), (count - len(rows),), device=x.device)]
        return torch.cat([rows, copies + 0.1 * spread * torch.randn_like(copies)])
    standardized = ((rows - location) / spread).double().cpu().numpy()
    return rows[kmeans_plusplus(standardized, count, random_state=new_seed() % 2**32)[1]]


def _initialize_from_targets(model: nn.Module, likelihood: nn.Module | None, y: Tensor) -> None:
    location, spread = (value.squeeze(-2) for value in location_and_spread(y))  # ... x T
    variance = spread.square()
    noise_models = set(likelihood.modules()) if likelihood is not None else set()
    gps = [module for module in set(model.modules()) - noise_models if isinstance(module, (ExactGP, ApproximateGP))]
    noise = variance * (0.1 if gps else 0.5)  # a network's small learning rate would leave a low start overconfident
    if isinstance(likelihood, GaussianLikelihood):
        set_constrained(likelihood.noise_covar, "noise", noise)
    elif isinstance(likelihood, MultitaskGaussianLikelihood):
        if likelihood.has_global_noise:
            set_constrained(likelihood, "noise", 0.5 * noise.amin(-1, keepdim=True))
        if likelihood.has_task_noise and likelihood.rank == 0:
            set_constrained(likelihood, "task_noises", 0.5 * noise)

    if len(gps) != 1:
        return  # in a deep GP the targets say nothing of the hidden layers
    if y.size(-1) == 1:
        location, variance = location.squeeze(-1), variance.squeeze(-1)
    if isinstance(getattr(gps[0], "variational_strategy", None), gpytorch.variational.LMCVariationalStrategy):
        return  # its latent functions are not the targets
    for child in gps[0].children():
        if isinstance(child, gpytorch.means.ConstantMean):
            set_constrained(child, "constant", location)
        elif isinstance(child, gpytorch.means.MultitaskMean):
            for task, mean in enumerate(child.base_means):
                if isinstance(mean, gpytorch.means.ConstantMean):
                    set_constrained(mean, "constant", location[..., task])
        elif isinstance(child, kernels.Kernel):
            _set_variance(child, variance)


def _initialize_from_labels(model: DKLBN, likelihood: nn.Module | None, x: Tensor, labels: Tensor) -> None:
    targets = start.latent_targets(labels, model.num_outputs, likelihood)
    if targets is None or model.row_dim(x) != 0:
        return
    if _set_variance(model.covar_module, targets.new_tensor(start.OUTPUTSCALE)):
        for kernel in model.covar_module.modules():
            if isinstance(kernel, (*DISTANCE_KERNELS, BridgedKernel)) and kernel.has_lengthscale:
                set_constrained(kernel, "lengthscale", start.REACH * kernel.lengthscale)
    _fit_head(model, x, targets, targets.new_tensor(start.NOISE))


def _fit_head(model: DKLBN, x: Tensor, targets: Tensor, noise: Tensor) -> None:
    if model.row_dim(x) != 0:
        return
    strategy = model.base_strategy
    if model.inducing_space == "input":
        features, points = model.extractor(x, strategy.inducing_points)
    else:
        features, points = model.extractor(x), strategy.inducing_points
    reset_variational_distribution(strategy, start.fitted_distribution(strategy, points, features, targets, noise))


def _set_variance(kernel: nn.Module, variance: Tensor) -> bool:
    """Share ``variance`` among the outermost ``ScaleKernel``s of a composite kernel. Return whether there was one."""
    if isinstance(kernel, kernels.ScaleKernel):
        set_constrained(kernel, "outputscale", fit_to(variance, kernel.raw_outputscale))
        return True
    if isinstance(kernel, kernels.AdditiveKernel):
        return sum(_set_variance(term, variance / len(kernel.kernels)) for term in kernel.kernels) > 0
    parts = kernel.kernels if isinstance(kernel, kernels.ProductKernel) else kernel.children()
    return any(_set_variance(part, variance) for part in parts if isinstance(part, kernels.Kernel))
