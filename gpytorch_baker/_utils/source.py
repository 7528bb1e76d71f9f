"""Rows that are read a batch at a time: from a ``Dataset``, a ``DataLoader``, or memory."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    WeightedRandomSampler,
)
from tqdm.auto import tqdm

from .batches import count_rows, map_tensors, split_batch, take_rows, tensors_of
from .seeds import generator_for, seeded

BATCH_SIZE = 64
NO_ROWS = "The dataset has no rows. Check its path, or its sampler."
LOADER_OPTIONS = ("collate_fn", "num_workers", "worker_init_fn", "multiprocessing_context")


def is_dataset(x: Any) -> bool:
    return isinstance(x, (Dataset, DataLoader))


class Source(IterableDataset):
    """Reads batches of ``(inputs, targets or None)``.

    Of a ``DataLoader`` it reads each row that the sampler can give, once, in the order of the dataset. It keeps the
    loader's batch size, its collation and its workers. A stream is read by this process, so that it keeps its order.

    :param convert: What to apply to the inputs of each batch of a dataset.
    :ivar rows: The index of each row in the dataset. None for a stream, which can only be read from start to end.
    """

    data: Any
    rows: Tensor | None
    shuffles = False

    def __init__(self, data: Any, is_for_backbone: bool, convert: Callable[[Any], Any] | None = None) -> None:
        self.is_for_backbone, self.convert, self.batch_size = is_for_backbone, convert, BATCH_SIZE
        self.idle: list[tuple[DataLoader, list[Any]]] = []  # loaders whose workers wait, each with its list of batches
        if isinstance(data, Source):
            vars(self).update(vars(data), is_for_backbone=is_for_backbone, shuffles=False)
            return
        if not is_dataset(data):
            self.data = map_tensors(lambda part: part, data)
            self.rows = torch.arange(count_rows(self.data), device="cpu")
            return
        self.data = loader = data if isinstance(data, DataLoader) else DataLoader(data, BATCH_SIZE)
        self.rows, sampler = None, loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        self.batch_size = getattr(sampler, "batch_size", BATCH_SIZE)
        if not isinstance(loader.dataset, IterableDataset):
            items = _items_of(sampler)
            if loader.batch_sampler is not None or isinstance(sampler, BatchSampler):
                self.rows = items
            else:  # each item of the dataset is a batch
                self.data = DataLoader(loader.dataset, None, sampler=items.tolist(), collate_fn=loader.collate_fn)
            if not len(items):
                raise ValueError(NO_ROWS)

    @property
    def size(self) -> int:
        return len(self._indexed_rows())

    def first_inputs(self) -> Any:
        return next(self.epoch(generator_for(0)))[0]

    def take(self, index: Tensor) -> "Source":
        """Some of the rows."""
        part = copy.copy(self)
        part.rows = self._indexed_rows()[index]
        return part

    def _indexed_rows(self) -> Tensor:
        if self.rows is None:
            raise TypeError(
                "Training a network takes rows in any order, which a stream cannot give. Pass a Dataset with "
                "__getitem__ and __len__, or a frozen backbone as the extractor."
            )
        return self.rows

    def read(self, batches: Sequence[Tensor], generator: torch.Generator | None = None) -> Iterator[tuple[Any, Any]]:
        """These batches of rows. New workers get their seeds from ``generator``, by default from the global one."""
        indices = [self._indexed_rows()[batch] for batch in batches]
        if not isinstance(self.data, DataLoader):
            parts = (take_rows(self.data, index) for index in indices)
            return (split_batch(x, self.is_for_backbone) if isinstance(x, dict) else (x, None) for x in parts)
        return self._split(self._loaded([index.tolist() for index in indices], generator))

    def _loaded(self, batches: list[list[int]], generator: torch.Generator | None) -> Iterator[Any]:
        """Workers serve one pass at a time, so a pass that starts within another gets its own."""
        if not self.idle:
            options, own = {name: getattr(self.data, name) for name in LOADER_OPTIONS}, []  # type: ignore[var-annotated]
            options |= (
                {"batch_size": None, "sampler": own} if self.data.batch_sampler is None else {"batch_sampler": own}
            )
            self.idle.append(
                (DataLoader(self.data.dataset, persistent_workers=self.data.num_workers > 0, **options), own)
            )
        loader, own = self.idle.pop()
        loader.generator, own[:] = generator, batches
        try:
            yield from loader
        finally:
            self.idle.append((loader, own))

    def _split(self, batches: Iterator[Any]) -> Iterator[tuple[Any, Any]]:
        pairs = (split_batch(batch, self.is_for_backbone) for batch in batches)
        return pairs if (convert := self.convert) is None else ((convert(x), y) for x, y in pairs)

    def epoch(self, generator: torch.Generator | None = None, verbose: bool = False) -> Iterator[tuple[Any, Any]]:
        """All rows. With ``verbose``, a progress bar counts them."""
        if self.rows is None:
            stream, options = self.data.dataset, {"collate_fn": self.data.collate_fn, "generator": generator}
            options |= {} if isinstance(stream, IterableDataset) else {"sampler": self.data.sampler}
            batches = self._split(iter(DataLoader(stream, self.data.batch_size, **options)))
        else:
            batches = self.read(torch.arange(len(self.rows), device="cpu").split(self.batch_size), generator)
        batch = None
        with tqdm(total=None if self.rows is None else len(self.rows), unit=" rows", disable=not verbose) as bar:
            for batch in batches:
                yield batch
                bar.update(count_rows(batch[0]))
        if batch is None:
            raise ValueError(NO_ROWS)

    def __iter__(self) -> Iterator[tuple[Any]]:
        rows = self.take(torch.randperm(self.size)) if self.shuffles else self
        return ((inputs,) for inputs, _ in rows.epoch(None if self.shuffles else generator_for(0)))

    def loader(self, batch_size: int | None = None, shuffle: bool = False) -> DataLoader:
        """Of the inputs alone."""
        source = copy.copy(self)
        source.batch_size, source.shuffles = batch_size or self.batch_size, shuffle
        return DataLoader(source, batch_size=None)

    def is_augmented(self) -> bool:
        """Whether reading the first rows twice gives different inputs."""
        if self.rows is None or not isinstance(self.data, DataLoader):
            return False
        first, second = (tensors_of(x) for x, _ in self.read([torch.arange(len(self.rows))[:BATCH_SIZE]] * 2))
        return not all(map(torch.equal, first, second))


def _items_of(sampler: Any) -> Tensor:
    """The distinct indices that a sampler can give, in rising order. The global generator stays as it is."""
    if isinstance(sampler, BatchSampler) and hasattr(sampler, "sampler"):  # which may drop its last batch
        return _items_of(sampler.sampler)
    if isinstance(sampler, WeightedRandomSampler):  # this and the next may draw only some of their rows
        return sampler.weights.nonzero()[:, 0].cpu()
    if isinstance(sampler, RandomSampler):
        return torch.arange(len(sampler.data_source), device="cpu")
    with nullcontext() if isinstance(sampler, SequentialSampler) else seeded(0):
        rows = {int(row) for item in sampler for row in (item if np.ndim(item) else [item])}
    return torch.tensor(sorted(rows), dtype=torch.long, device="cpu")
