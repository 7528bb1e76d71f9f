"""``fit``: which objective a model trains on, how it starts, and for how long."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import gpytorch
import torch
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.mlls import ExactMarginalLogLikelihood
from gpytorch.models import ExactGP, IndependentModelList
from torch import Tensor, nn
from torch.optim import Optimizer

from .. import settings
from .._utils.checks import check_count, check_positive
from .._utils.chunks import ChunkedGP
from .._utils.host import BatchNorm, ModuleT
from .._utils.parameters import set_constrained
from .._utils.precision import full_precision
from .._utils.protocols import SamplesDraws, declares
from ..initialization import initialize_from_data
from ..initialization.inputs import DISTANCE_KERNELS
from ..initialization.targets import starting_targets
from ..likelihoods import GaussianSites
from ..linalg.missing import allows_missing
from ..mlls import BlockMarginalLogLikelihood, StreamingMarginalLogLikelihood
from ..mlls.block_likelihood import has_own_solver
from ..models import NearestNeighborGP
from ..nn import BaKerField, BatchNormExtractor, collect_statistics
from .descent import Callback, Descent, Schedule
from .sweeps import settle_sites

VARIANCE_POWER = 1 / 3
MAX_STEPS = 520
NETWORK_SHARE = 0.1  # of the learning rate, for parameters that belong to no GPyTorch module
GAIN_SHARE = 2.0  # a field's gains start at zero, and have the furthest to go


def fit(
    model: ModuleT,
    *,
    num_steps: int | None = None,
    max_steps: int | None = None,
    learning_rate: float | None = None,
    batch_size: int | None = None,
    start: bool = True,
    verbose: bool = False,
    callback: Callback | None = None,
) -> ModuleT:
    r"""Start a model from its training data, and maximize its marginal likelihood. It is returned in eval mode.

    The objective is :class:`~gpytorch_baker.mlls.BlockMarginalLogLikelihood`, which is exact for few rows. A model
    with a solver of its own (a grid, inducing points, finitely many features), with batch norm or with missing targets
    gets the exact one. The optimizer is Adam, whose rate falls to zero over the second half of the steps. After a step
    that fails, it goes back and continues at half the rate. After Ctrl-C the model can predict. A
    :class:`~gpytorch_baker.models.StructuralGP` samples its variances instead.

    :param model: Any ``ExactGP``, such as a :class:`~gpytorch_baker.models.FieldGP`, or an ``IndependentModelList``.
    :param num_steps: Default: 80 on one block, 150 with another solver, and on blocks :math:`24 \sqrt[3]{n}`, at most
        520. Classes take 50 on one block, and a third of those on blocks.
    :param max_steps: A limit on the default.
    :param learning_rate: The largest rate, by default 0.07 to 0.15. The weights of a plain torch network get a tenth of
        it, and the gains of a field twice as much.
    :param batch_size: How many rows a step on blocks scores.
    :param start: Whether to call :func:`~gpytorch_baker.initialize_from_data` first. With False, training goes on from
        the model's parameters. Those with ``requires_grad=False`` stay in either case.
    :param verbose: Show a progress bar.
    :param callback: Gets the number and the loss of each step.

    >>> from gpytorch_baker import predict
    >>> from gpytorch_baker.models import FieldGP
    >>> x = torch.rand(40, 2)
    >>> predict(fit(FieldGP(x, 10 * x[:, 0])), torch.tensor([[0.5, 0.5]])).mean.round()
    tensor([5.])
    """
    if isinstance(model, IndependentModelList):
        for member in model.models:
            options: Any = {"num_steps": num_steps, "max_steps": max_steps, "learning_rate": learning_rate}
            fit(member, **options, batch_size=batch_size, start=start, verbose=verbose, callback=callback)
        return model.eval()
    if not isinstance(model, ExactGP):
        raise TypeError(
            f"fit takes an exact or a neighbour GP, but got a {type(model).__name__}. Train a variational GP on its "
            "ELBO, after initialize_from_data."
        )
    num_steps = None if num_steps is None else check_count("num_steps", num_steps, 0)
    learning_rate = None if learning_rate is None else check_positive("learning_rate", learning_rate, "None")
    if declares(model, SamplesDraws):
        model.sample_draws(num_steps or max_steps, callback)
        return model.eval()  # type: ignore[attr-defined]
    with training_context():
        model.train()
        if start:
            _start(model)
        mll = objective_of(model, batch_size)
        if start and isinstance(mll, BlockMarginalLogLikelihood) and not mll.is_exact:
            _shorten_lengthscale(mll)
        planned = schedule_of(mll)
        count = planned.num_steps if num_steps is None else num_steps
        count = count if max_steps is None else min(count, check_count("max_steps", max_steps))
        schedule = Schedule(count, learning_rate or planned.learning_rate, min(planned.warmup, 1 + count // 8))
        try:
            if any(parameter.requires_grad for parameter in model.parameters()):
                descent = Descent(model, lambda: -_evaluate(mll).sum(), lambda: [_adam(model, schedule.learning_rate)])
                descent.follow(schedule, verbose, callback)
        except KeyboardInterrupt:
            _finish(model)
            raise
        _finish(model)
    return model


@contextmanager
def training_context() -> Iterator[None]:
    """Gradients, full precision and new draws, whatever the caller has switched off."""
    redrawing = nullcontext() if settings.auto_redraw.on() else settings.auto_redraw(True)  # a setting of all threads
    with torch.inference_mode(False), torch.enable_grad(), full_precision(), redrawing:
        yield


def _start(model: Any) -> None:
    x, y, likelihood = model.train_inputs, model.train_targets, model.likelihood
    if (stream := getattr(model, "stream", None)) is not None:
        x, y = stream.x, stream.y
    elif isinstance(likelihood, GaussianSites):  # the values are latent ones, and classes have none
        y, likelihood = None if likelihood.has_classes else likelihood.first_values, GaussianLikelihood()
    else:
        y = starting_targets(y, likelihood)
    initialize_from_data(model, x, y, likelihood=likelihood, overwrite=True)


def objective_of(model: Any, batch_size: int | None = None) -> ExactMarginalLogLikelihood:
    """Blocks, unless the model has a quick solver of its own or needs all its rows at once."""
    likelihood, modules = model.likelihood, list(model.modules())
    if isinstance(model, ChunkedGP):
        return StreamingMarginalLogLikelihood(likelihood, model)
    has_batch_norm = any(isinstance(module, BatchNorm) for module in modules)
    has_gaps = allows_missing(likelihood) and model.train_targets.isnan().any()
    if has_own_solver(model) or has_batch_norm or has_gaps:
        return ExactMarginalLogLikelihood(likelihood, model)
    power = VARIANCE_POWER if any(isinstance(module, BaKerField) for module in modules) else 0.0
    mll = BlockMarginalLogLikelihood(likelihood, model, variance_power=power)
    if not (
        mll.rows.has_local_terms() or isinstance(model, NearestNeighborGP) or isinstance(likelihood, GaussianSites)
    ):
        return ExactMarginalLogLikelihood(likelihood, model)
    if batch_size is not None:
        mll.sampler.count = math.ceil(check_count("batch_size", batch_size) / mll.sampler.num_inner)
    return mll


def _evaluate(mll: Any) -> Tensor:
    if isinstance(mll, (BlockMarginalLogLikelihood, StreamingMarginalLogLikelihood)):
        return mll()
    inputs = mll.model.train_inputs
    return mll(mll.model(*inputs), mll.model.train_targets, *inputs)


def schedule_of(mll: ExactMarginalLogLikelihood) -> Schedule:
    """More rows can teach a model more, and labels less than numbers. Blocks give noisier steps than all rows do."""
    if not isinstance(mll, BlockMarginalLogLikelihood):
        return Schedule(150, 0.1)
    if mll.is_exact:
        return Schedule(50 if mll.has_classes else 80, 0.15)
    count = min(round(24 * mll.rows.size ** (1 / 3)), MAX_STEPS)
    return Schedule(count // 3, 0.15, warmup=5) if mll.has_classes else Schedule(count, 0.07, warmup=10)


@torch.no_grad()
def _shorten_lengthscale(mll: BlockMarginalLogLikelihood) -> None:
    """Give the first kernel of distances the best of ever shorter lengthscales, down to the rows' spacing.

    The initial lengthscale comes from a subsample, in which variation finer than its spacing looks like noise.
    """
    kernel: Any = next((part for part in mll.model.modules() if isinstance(part, DISTANCE_KERNELS)), None)
    if kernel is None:
        return
    index, first, values = torch.cat([mll.next_blocks() for _ in range(3)]), kernel.lengthscale, []
    for halvings in range(1 + math.ceil(math.log2(mll.rows.size) / mll.rows.inputs[0].size(-1))):
        set_constrained(kernel, "lengthscale", first / 2**halvings)
        values.append(mll.log_likelihood(index).sum())
    set_constrained(kernel, "lengthscale", first / 2 ** int(torch.stack(values).argmax()))


def _adam(model: nn.Module, rate: float) -> Optimizer:
    shares: dict[Any, float] = {
        parameter: 1.0 if isinstance(module, gpytorch.Module) else NETWORK_SHARE
        for module in model.modules()
        for parameter in module.parameters(recurse=False)
        if parameter.requires_grad
    }
    gains = (module.gain for module in model.modules() if isinstance(module, BaKerField))
    shares |= {gain: GAIN_SHARE for gain in gains if gain in shares}
    groups = [{"params": [p for p in shares if shares[p] == each], "lr": each * rate} for each in set(shares.values())]
    return torch.optim.Adam(groups, betas=(0.8, 0.95), fused=True)


def _finish(model: Any) -> None:
    if isinstance(model.likelihood, GaussianSites):
        settle_sites(model)
    if any(isinstance(module, BatchNormExtractor) for module in model.modules()):
        collect_statistics(model, model.train_inputs[0])
    model.zero_grad()
    model.eval()
