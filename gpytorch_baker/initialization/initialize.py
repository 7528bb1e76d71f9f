"""The steps of a start, in their order."""

import copy
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.likelihoods import BernoulliLikelihood, Likelihood, SoftmaxLikelihood
from gpytorch.models import IndependentModelList
from torch import Tensor, nn
from torch.utils.data import DataLoader

from .._utils.checks import dtype_of
from .._utils.chunks import ChunkedGP, sample_arrays
from .._utils.host import LAZY_EVALUATION, clear_caches, reset_variational_distribution
from .._utils.precision import full_precision
from .._utils.protocols import FinishesStart, HasStart, StartsFromInputs, declares
from .._utils.rounding import precision_of, warn_if_rounded
from .._utils.rows import Inputs, as_inputs
from .._utils.seeds import new_seed
from ..draws import random_modules
from ..likelihoods.observations import observation_model_type
from .inputs import inducing_strategies, initialize_parts, restoring_modes
from .learned import SavedState
from .sampling import MAX_ROWS, sample_loader, sample_rows
from .targets import initialize_from_targets, is_regression


def initialize_from_data(
    model: nn.Module,
    train_x: Inputs | Iterable[Any],
    train_y: Tensor | None = None,
    *,
    likelihood: Likelihood | None = None,
    overwrite: bool = False,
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
        {-1, 0, 1}, unless the likelihood says otherwise. A model list takes a column for each member, or lists of the
        members' own inputs and targets.
    :param likelihood: The likelihood, if the model does not hold it. The targets are checked against it.
    :param overwrite: Start a trained or loaded model anew without a warning.

    >>> from gpytorch_baker.kernels import BaKerKernel
    >>> kernel = BaKerKernel(1)
    >>> initialize_from_data(kernel, torch.arange(1958.0, 2003.0))
    >>> kernel.center.item()
    1980.0
    """
    modules = random_modules(model)
    if isinstance(model, IndependentModelList):
        return _initialize_members(model, train_x, train_y, overwrite)
    likelihood = likelihood or next((module for module in model.modules() if isinstance(module, Likelihood)), None)
    if isinstance(train_x, DataLoader):
        if train_y is not None:
            raise ValueError("train_y cannot be matched to a DataLoader's rows. Let the loader give (x, y) batches.")
        train_x, train_y = sample_loader(model, train_x)
    elif isinstance(train_x, np.ndarray) and isinstance(model, ChunkedGP):
        train_x, train_y = sample_arrays(train_x, train_y, MAX_ROWS, next(model.parameters()).device)
    inputs, y = sample_rows(model, as_inputs(model, train_x, "train_x"), train_y, likelihood)  # type: ignore[arg-type]
    _check_data(inputs[0], y, likelihood)
    targets = y if y is not None and is_regression(y, likelihood) else None
    if targets is not None:
        targets = targets.detach().to(dtype_of(model) or torch.float64)
    if targets is not None and hasattr(model, "outcome_transform"):  # a BoTorch model is a GP on what this gives
        targets, _ = copy.deepcopy(model.get_submodule("outcome_transform")).eval()(targets, X=inputs[0])

    saved = SavedState(model)
    try:
        with torch.no_grad(), full_precision(), restoring_modes(model), LAZY_EVALUATION:
            if not model.training:
                model.train()
            _check_labels(y, likelihood, initialize_parts(model, inputs, targets))
            if declares(noise_model := likelihood, StartsFromInputs):
                noise_model.initialize_from_inputs(inputs[0], targets)
            if targets is not None:
                initialize_from_targets(model, likelihood, targets)
            for part in model.modules():
                if declares(part, FinishesStart):
                    part.finish_start()
            for module in modules:
                module.redraw(new_seed(), index=0)
            clear_caches(model)
            for strategy in inducing_strategies(model):
                reset_variational_distribution(strategy)
            if y is not None and declares(model, HasStart):
                model.complete_start(inputs[0], y if targets is None else targets, targets is not None, likelihood)
        if not overwrite:
            saved.warn_of_loss()
    except BaseException:
        saved.restore()
        raise
    finally:
        clear_caches(model)
    saved.mark_started()


def _initialize_members(model: IndependentModelList, x: Any, y: Any, overwrite: bool) -> None:
    count = len(model.models)
    inputs = x if isinstance(x, (tuple, list)) else [x] * count
    targets = [None] * count if y is None else y.unbind(-1) if isinstance(y, Tensor) else y
    if len(inputs) != count or len(targets) != count:
        raise ValueError(f"Give each of the {count} members a column of train_y, or its own entry in two lists.")
    for member, rows, values in zip(model.models, inputs, targets, strict=True):
        initialize_from_data(member, rows, values, overwrite=overwrite)


def _check_data(x: Tensor, y: Tensor | None, likelihood: Likelihood | None) -> None:
    if x.dim() == 2 and x.is_floating_point():
        warn_if_rounded(x.detach(), precision_of(x), "train_x")
    if y is not None:
        observation_model_type(likelihood).checked_values(likelihood, y, "train_y")


def _check_labels(y: Tensor | None, likelihood: Likelihood | None, output: Any) -> None:
    """Refuse one-hot rows, unless a Bernoulli likelihood has an output of the model for each of their columns."""
    if y is None or y.size(-1) == 1 or not isinstance(likelihood, (BernoulliLikelihood, SoftmaxLikelihood)):
        return
    values = output.mean if isinstance(output, MultivariateNormal) else output
    has_one_output = isinstance(values, Tensor) and values.numel() == y.size(-2)
    if (has_one_output or isinstance(likelihood, SoftmaxLikelihood)) and (y.sum(-1) == 1).all():
        raise ValueError("train_y is one-hot, but the likelihood takes a class label for each row. Pass y.argmax(-1).")
