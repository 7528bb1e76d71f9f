import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from gpytorch.kernels import Kernel
from gpytorch.means import Mean
from gpytorch.models import ApproximateGP
from torch import Tensor, nn
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, SequentialSampler, SubsetRandomSampler

from .._utils.checks import check_count, warn
from .._utils.host import LAZY_EVALUATION, BatchNorm, clear_caches, replicate
from .._utils.precision import full_precision
from .._utils.protocols import CanCollapse, declares
from .._utils.rows import Inputs, as_inputs, is_stock_gp, read_batch, row_dim, run_kernels
from .._utils.seeds import generator_for, new_seed, seeded
from .._utils.source import LOADER_OPTIONS
from ..draws import RandomModule, random_modules
from .extractor import BatchNormExtractor
from .sequences import MaskedBatchNorm1d, masked_moments
from .staleness import InputScale, is_enough, record_finished, warn_of_other_inputs

DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)


def collect_statistics(model: nn.Module, x: Inputs | Iterable[Any], *, batch_size: int = 64, seed: int = 0) -> None:
    r"""Store the draws of every :class:`BatchNormExtractor` in ``model``: the statistics of ``num_draws`` minibatches.

    Draw :math:`k` is the mean and the (biased) variance that each batch-norm layer sees when minibatch :math:`B_k` goes
    through the network, with dropout off. Call this after training. Nothing else in the model changes, but that a
    spectral bound catches up with the last optimizer step.

    :param x: The training inputs, through which the minibatches go in shuffled passes, or a ``DataLoader``, whose
        first batches are used. If it does not shuffle, its rows are shuffled, unless it has a ``batch_sampler``.
    :param batch_size: The size of a minibatch, if ``x`` is a tensor. Use the one that the model was trained with.

    >>> extractor = BatchNormExtractor.mlp(3, widths=[10], num_draws=8)
    >>> collect_statistics(extractor, torch.randn(200, 3))
    >>> extractor.means.shape
    torch.Size([8, 10])
    """
    extractors = [module for module in random_modules(model) if isinstance(module, BatchNormExtractor)]
    if not extractors:
        raise ValueError("The model has no BatchNormExtractor, so nothing to collect. Wrap its network in one.")
    for extractor in extractors:
        extractor.note_frozen_layers()
        if extractor.spectral is not None:
            extractor.spectral.update(extractor.network)
    if not any(extractor.drawn.any() for extractor in extractors):
        warn("Every batch-norm layer is frozen, so all draws are equal. Train some of them in training mode.")
    check_count("batch_size", batch_size, minimum=2)

    count = max(extractor.num_draws for extractor in extractors)
    with torch.no_grad(), full_precision():
        if isinstance(x, DataLoader):
            with seeded(check_count("seed", seed, minimum=0)):  # it shuffles and augments with the global generator
                recorders = _record(model, _loader_batches(model, _shuffled(x)), count, torch.default_generator)
        else:
            generator = generator_for(seed)
            recorders = _record(model, _minibatches(model, x, batch_size, generator), count, generator)

    modules = list(model.modules())
    for extractor, recorder in zip(extractors, recorders, strict=True):
        means, variances = torch.stack(recorder.draws[: extractor.num_draws], 1)
        extractor.store_statistics(means, variances, [modules[index] for index in recorder.upstream])
        extractor._input_ndim = recorder.extractor._input_ndim
    clear_caches(model)
    for extractor, recorder in zip(extractors, recorders, strict=True):
        if not any(isinstance(modules[index], DROPOUTS) for index in recorder.earlier):  # which changes the scale
            warn_of_other_inputs(extractor._trained_on, recorder.scale)
    warn_of_inducing_points(model)
    if (
        is_enough(extractors[0]._trained_on)
        and declares(model, CanCollapse)
        and model.has_collapsed(recorders[0].features)
    ):
        warn(
            "The model has collapsed: its features lie far from all inducing points, so it predicts a constant. Start "
            "it with initialize_from_data, and give the network a learning rate of at most 0.01."
        )


def _record(
    model: nn.Module, batches: Iterator[tuple[Tensor, ...]], count: int, generator: torch.Generator
) -> list["_Recorder"]:
    """Send ``count`` batches through a copy of the model."""
    batches = itertools.chain([next(batches)], batches)  # the first gives the head on a backbone its width
    replica = replicate(model).eval()
    modules = list(replica.modules())
    extractors = [module for module in modules if isinstance(module, BatchNormExtractor)]
    inside = {part for extractor in extractors for part in extractor.network.modules()}
    finished = record_finished(
        {i: m for i, m in enumerate(modules) if not (m in inside or isinstance(m, (Kernel, Mean)))}
    )
    recorders = [_Recorder(extractor, finished) for extractor in extractors]
    frequencies = [module for module in random_modules(replica) if not isinstance(module, BatchNormExtractor)]
    for module in random_modules(replica):
        RandomModule.hold(module)
    for inputs in itertools.islice(batches, count):
        for module in frequencies:
            module.redraw(new_seed(generator))
        for recorder in recorders:
            recorder.model_inputs = inputs
        _run(replica, inputs)
        for recorder in recorders:
            recorder.finish_draw()
    return recorders


def _shuffled(loader: DataLoader) -> DataLoader:
    """If it goes in a fixed order, which may be sorted, a loader of the same rows in a random one."""
    batches: Any = loader.batch_sampler
    rows = batches.sampler if type(batches) is BatchSampler else None
    if not (
        isinstance(rows, (SequentialSampler, Sequence)) or (isinstance(rows, DistributedSampler) and not rows.shuffle)
    ):
        return loader
    options = {name: getattr(loader, name) for name in LOADER_OPTIONS}
    return DataLoader(loader.dataset, batches.batch_size, sampler=SubsetRandomSampler(list(rows)), **options)


def warn_of_inducing_points(model: nn.Module) -> None:
    """Warn if a variational strategy sends its inducing points through an extractor, which it does with the batch."""
    if isinstance(model, ApproximateGP) and is_stock_gp(model):
        for extractor in model.modules():
            if isinstance(extractor, BatchNormExtractor):
                extractor.warn_once(
                    "inducing points",
                    "This ApproximateGP runs its extractor in forward, so in training its inducing points enter the "
                    "batch-norm statistics, and it predicts with other statistics than it was trained on. Use "
                    'DKLBN(extractor, inducing_space="input"), or run the extractor before the GP.',
                )


def _run(model: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    """Send the inputs through the model alone: a stock GP's ``__call__`` adds its training or inducing points."""
    if hasattr(model, "transform_inputs"):  # in eval mode, a BoTorch model's forward leaves this out
        inputs = tuple(map(model.transform_inputs, inputs))  # type: ignore[arg-type]
    with LAZY_EVALUATION:
        run_kernels(model.forward(*inputs) if is_stock_gp(model) else model(*inputs))


def _minibatches(model: nn.Module, x: Any, batch_size: int, generator: torch.Generator) -> Iterator[tuple[Tensor, ...]]:
    inputs = as_inputs(model, x, "x")
    dim = row_dim(model, inputs[0])
    num_rows = inputs[0].size(dim)
    if num_rows < 2:
        raise ValueError(f"Batch-norm statistics need at least two rows, but got {num_rows}. Pass the training inputs.")
    if num_rows <= batch_size:
        warn(f"batch_size={batch_size} takes in all {num_rows} rows, so all draws are equal. Use a smaller one.")
    while True:
        order = torch.randperm(num_rows, generator=generator, device="cpu").to(inputs[0].device)
        for rows in order.split(batch_size)[: max(num_rows // batch_size, 1)]:  # so their errors cancel in the mean
            yield tuple(part.index_select(dim, rows) for part in inputs)


def _loader_batches(model: nn.Module, loader: Iterable[Any]) -> Iterator[tuple[Tensor, ...]]:
    """The loader's batches, epoch after epoch, less a short last one, whose statistics would be noisier."""
    device = next(model.buffers()).device
    size = 0
    while True:
        is_empty = True
        for batch in loader:
            x = read_batch(model, batch)[0]
            size = size or len(x)
            if len(x) >= size:
                is_empty = False
                yield as_inputs(model, x.to(device), "A DataLoader's batch")
        if is_empty:
            raise ValueError("The DataLoader gave no full batch. Pass one over the training inputs.")


class _Recorder:
    """Puts a copy of an extractor on batch statistics, and notes those that its layers see."""

    model_inputs: tuple[Tensor, ...]
    features: Tensor  # of the last batch
    scale: InputScale | None = None

    def __init__(self, extractor: BatchNormExtractor, finished: list[int]) -> None:
        """:param finished: The modules of the model that have run so far."""
        self.extractor, self.finished = extractor, finished
        self.layers = list(extractor.norm_layers().values())
        self.draws: list[Tensor] = []
        self.seen: dict[nn.Module, Tensor] = {}
        self.running = {layer: self._running(layer) for layer in self.layers}
        self.has_run, self.num_inducing = False, 0
        extractor.training = True
        extractor.register_forward_pre_hook(self._start, with_kwargs=True)
        extractor.register_forward_hook(lambda _, __, output: setattr(self, "features", output))
        for layer, is_drawn in zip(self.layers, extractor.drawn.tolist(), strict=True):
            if is_drawn or layer.running_mean is None:
                layer.training, layer.track_running_stats = True, False
                if isinstance(layer, nn.SyncBatchNorm):  # so it uses its own batch too, and waits for no other rank
                    layer.training, layer.running_mean, layer.running_var = False, None, None
                layer.register_forward_pre_hook(self._record)

    def _start(self, extractor: Any, args: tuple[Tensor, ...], kwargs: dict[str, Any]) -> None:
        inducing = args[1] if len(args) > 1 else kwargs.get("inducing_inputs")
        if not self.has_run:
            is_direct = args and any(args[0].data_ptr() == x.data_ptr() for x in self.model_inputs)
            self.earlier = sorted(set(self.finished))
            self.upstream = [] if is_direct else self.earlier
        if args and (rows := extractor._rows(args[0])).is_floating_point():
            self.scale = InputScale.of(rows).after(self.scale, least_weight=0)
        self.has_run = True
        self.num_inducing = 0 if inducing is None else extractor.leading_shape(inducing).numel()

    def _record(self, layer: nn.Module, args: tuple[Tensor, ...]) -> None:
        x = args[0][: len(args[0]) - self.num_inducing].to(self.extractor.means.dtype)
        if isinstance(layer, MaskedBatchNorm1d):
            variance, mean = masked_moments(x, args[1][: len(x)], (0, 2))
        else:
            variance, mean = torch.var_mean(x, dim=[0, *range(2, x.dim())], correction=0)
        moments = torch.stack([mean, variance])
        if not moments.isfinite().all():
            raise ValueError("The network gives NaN or infinite values. Train it again with a lower learning rate.")
        if not torch.allclose(self.seen.setdefault(layer, moments), moments):
            raise ValueError(
                "A batch-norm layer runs on two different inputs in one pass, so it has no single set of statistics. "
                "Give each use a layer of its own."
            )

    def _running(self, layer: BatchNorm) -> Tensor:
        """What is stored for a layer that is frozen, or never runs."""
        if layer.running_mean is not None and layer.running_var is not None:
            return torch.stack([layer.running_mean, layer.running_var])
        return self.extractor.means.new_tensor([[0.0], [1.0]]).expand(2, layer.num_features)

    def finish_draw(self) -> None:
        if not self.has_run:
            raise ValueError("The model did not run its extractor. Pass the extractor itself, with its own inputs.")
        self.draws.append(torch.cat([self.seen.get(layer, self.running[layer]) for layer in self.layers], -1))
        self.seen = {}
