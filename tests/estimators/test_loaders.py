"""Whatever its sampler, a loader gives each of its rows once, in the order of the dataset."""

import multiprocessing

import pytest
import torch
from torch.testing import assert_close
from torch.utils import data

from gpytorch_baker import predict
from gpytorch_baker._utils.source import Source
from gpytorch_baker.estimators import DKLBNClassifier

ROWS = data.TensorDataset(torch.arange(10.0).unsqueeze(-1))
LOADERS = {
    "shuffled": ({"batch_size": 4, "shuffle": True, "drop_last": True}, range(10)),
    "distributed": ({"batch_size": 4, "sampler": data.DistributedSampler(ROWS, 1, 0)}, range(10)),
    "a rank's": ({"batch_size": 3, "sampler": data.DistributedSampler(ROWS, 2, 1, shuffle=False)}, range(1, 10, 2)),
    "batches": ({"batch_size": None, "sampler": data.BatchSampler(data.RandomSampler(ROWS), 4, True)}, range(10)),
    "with replacement": ({"batch_size": 4, "sampler": data.RandomSampler(ROWS, True, 3)}, range(10)),
    "subset": ({"batch_size": 2, "sampler": data.SubsetRandomSampler([7, 2, 5])}, [2, 5, 7]),
    "lists": ({"batch_sampler": [[9, 1], [1, 4]]}, [1, 4, 9]),
}


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(ROWS.tensors[0])


@pytest.mark.parametrize("name", LOADERS)
def test_rows_come_once_and_in_order(name):
    (options, expected), state = LOADERS[name], torch.get_rng_state()
    found = predict(torch.nn.Identity(), data.DataLoader(ROWS, **options)).mean
    assert found.tolist() == list(expected) and torch.equal(torch.get_rng_state(), state)


def test_a_stream_loses_no_row_and_its_workers_repeat_none():
    loader = data.DataLoader(Stream(), 4, drop_last=True, num_workers=2)
    assert_close(torch.cat([x for x, _ in Source(loader, False).epoch()]), ROWS.tensors[0])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="it counts through a forked closure")
def test_workers_persist_through_a_fit():
    starts = multiprocessing.get_context("fork").Value("i", 0)

    def count(_):
        starts.value += 1

    images = data.TensorDataset(torch.randn(40, 1, 6, 6), torch.arange(40) % 2)
    loader = data.DataLoader(images, 8, num_workers=1, worker_init_fn=count, multiprocessing_context="fork")
    DKLBNClassifier(max_steps=20, num_draws=2, num_inducing=4).fit(loader)
    assert 0 < starts.value <= 4
