"""Rows that are read a batch at a time: from a ``Dataset``, a ``DataLoader``, or memory."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)
from tqdm.auto import tqdm

from .batches import count_rows, map_tensors, split_batch, take_rows, tensors_of
from .seeds import generator_for

BATCH_SIZE = 64
NO_ROWS = "The dataset has no rows. Check its path, or its sampler."
LOADER_OPTIONS = ("collate_fn", "num_workers", "worker_init_fn", "multiprocessing_context")


def is_dataset(x: Any) -> bool:
    return isinstance(x, (Dataset, DataLoader))


class Source(IterableDataset):
    """Reads batches of ``(inputs, targets or None)``, in the order of the rows, also if a loader would shuffle.

    Of a ``DataLoader`` it takes the rows that its sampler chooses, its batch size, its collation and its workers.

    :param convert: What to apply to the inputs of each batch of a dataset.
    :ivar rows: The index of each row in the dataset. None for a stream, which can only be read from start to end.
    """

    data: Any
    rows: Tensor | None
    shuffles = False

    def __init__(self, data: Any, is_for_backbone: bool, convert: Callable[[Any], Any] | None = None) -> None:
        self.is_for_backbone, self.convert, self.batch_size = is_for_backbone, convert, BATCH_SIZE
        if isinstance(data, Source):
            self.data, self.rows, self.convert, self.batch_size = data.data, data.rows, data.convert, data.batch_size
            return
        if not is_dataset(data):
            self.data = map_tensors(lambda part: part, data)
            self.rows = torch.arange(count_rows(self.data), device="cpu")
            return
        self.data = loader = data if isinstance(data, DataLoader) else DataLoader(data, BATCH_SIZE)
        self.batch_size = loader.batch_size or BATCH_SIZE
        is_stream = isinstance(loader.dataset, IterableDataset) or loader.batch_sampler is None
        self.rows = None if is_stream else torch.tensor(_rows_of(loader), dtype=torch.long, device="cpu")
        if self.rows is not None and not len(self.rows):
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
        """These batches of rows. Workers get their seeds from ``generator``, by default from the global one."""
        indices = [self._indexed_rows()[batch] for batch in batches]
        if not isinstance(self.data, DataLoader):
            parts = (take_rows(self.data, index) for index in indices)
            return (split_batch(x, self.is_for_backbone) if isinstance(x, dict) else (x, None) for x in parts)
        options = {name: getattr(self.data, name) for name in LOADER_OPTIONS}
        sampler = [index.tolist() for index in indices]
        return self._split(DataLoader(self.data.dataset, batch_sampler=sampler, generator=generator, **options))

    def _split(self, loader: DataLoader) -> Iterator[tuple[Any, Any]]:
        pairs = (split_batch(batch, self.is_for_backbone) for batch in loader)
        return pairs if (convert := self.convert) is None else ((convert(x), y) for x, y in pairs)

    def epoch(self, generator: torch.Generator | None = None, verbose: bool = False) -> Iterator[tuple[Any, Any]]:
        """All rows. With ``verbose``, a progress bar counts them."""
        if self.rows is None:
            loader = copy.copy(self.data)
            loader.generator = generator
            batches = self._split(loader)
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


def _rows_of(loader: Any) -> list[int]:
    """The rows of one epoch, with those that ``drop_last`` would leave out. torch's shuffling is undone."""
    sampler = getattr(loader.batch_sampler, "sampler", None)
    if isinstance(sampler, SubsetRandomSampler):
        return [int(row) for row in sampler.indices]
    if isinstance(sampler, WeightedRandomSampler):
        return sampler.weights.nonzero()[:, 0].tolist()
    if isinstance(sampler, RandomSampler):
        return list(range(len(loader.dataset)))
    rows = sampler if loader.batch_size else (row for batch in loader.batch_sampler for row in batch)
    return [int(row) for row in rows]  # type: ignore[union-attr]
