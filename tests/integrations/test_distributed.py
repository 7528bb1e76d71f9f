"""Two local gloo ranks against one process. ``torchrun`` starts this file as a script."""

import subprocess
import sys
from pathlib import Path

import gpytorch
import pytest
import torch
import torch.distributed as dist
from gpytorch.kernels import ScaleKernel
from gpytorch.likelihoods import GaussianLikelihood
from torch.testing import assert_close

from gpytorch_baker import predict
from gpytorch_baker.distributed import parallelize
from gpytorch_baker.kernels import BaKerKernel
from gpytorch_baker.mlls import (
    BlockMarginalLogLikelihood,
    MonteCarloObjective,
    NetworkELBO,
    StreamingMarginalLogLikelihood,
    VecchiaMarginalLogLikelihood,
)
from gpytorch_baker.models import DKLBN, FieldGP, LowRankGP, NearestNeighborGP
from gpytorch_baker.nn import BaKerNet, BatchNormExtractor

from ..cases.fields import sharing_a_field
from ..helpers import SVGP, toy, train

KINDS = ["streaming", "neighbors", "svgp", "several draws", "network", "dklbn"]


def run(kind, rank=None):
    """Three steps as ``rank``, which has a seed and rows of its own, or alone with the seed of rank 0."""
    torch.manual_seed(9)
    x, y = toy(40, dtype=torch.float64)
    torch.manual_seed(rank or 0)
    likelihood, kernel = GaussianLikelihood(), ScaleKernel(BaKerKernel(2, num_pairs=4))
    if kind == "streaming":
        rows = {None: slice(None), 0: slice(13), 1: slice(13, None)}[rank]
        model = LowRankGP(x[rows], y[rows], likelihood, kernel, distributed=rank is not None).double()
        train(StreamingMarginalLogLikelihood(likelihood, model), model, 3)
        return dict(model.named_parameters()) | {"prediction": predict(model, x[:3], num_draws=2).draw_means}

    if kind == "neighbors":
        kernel, likelihood, mean = sharing_a_field()
        model = NearestNeighborGP(x, y, likelihood, kernel, mean=mean, num_neighbors=4).double()
        mll = VecchiaMarginalLogLikelihood(likelihood, model)
        call, index = (mll, torch.arange(40)) if rank is None else (parallelize(mll), torch.arange(rank, 40, 2))
        train(lambda: call(index), model, 3)
        return dict(model.named_parameters())

    if kind == "blocks":
        model = FieldGP(x, y)
        mll = BlockMarginalLogLikelihood(model.likelihood, model, block_size=8, num_blocks=1)
        call, taken, take = parallelize(mll), [], mll.next_blocks
        mll.next_blocks = lambda: taken.append(take()) or taken[-1]
        train(call, model, 3)
        return dict(model.named_parameters()), torch.stack(taken)

    if kind == "network":
        objective = NetworkELBO(likelihood, BaKerNet(2, 1, widths=(4, 3)), num_data=40).double()
    else:
        model = DKLBN(BatchNormExtractor.mlp(2), 4) if kind == "dklbn" else SVGP(torch.randn(4, 2), kernel)
        objective = gpytorch.mlls.VariationalELBO(likelihood, model, num_data=40).double()
    if kind == "several draws":
        call = objective = MonteCarloObjective(objective, 2)
    else:
        call = lambda x, y: objective(objective.model(x), y)  # noqa: E731
    if rank is not None:
        call, x, y = parallelize(objective), x[rank::2], y[rank::2]
    train(lambda: call(x, y), objective, 3)
    return dict(objective.named_parameters())


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    local = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        *local,
        "-m",
        "tests.integrations.test_distributed",
        str(folder),
    ]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2], timeout=300)
    return [torch.load(folder / f"{rank}.pt", weights_only=True) for rank in range(2)]


@pytest.mark.slow
def test_two_ranks_stay_equal_and_equal_one_process(ranks):
    for kind in KINDS:
        assert_close(ranks[1][kind], ranks[0][kind], rtol=0, atol=0)
    for kind in KINDS[:-1]:  # batch norm has each rank's own statistics
        assert_close(ranks[0][kind], run(kind))


@pytest.mark.slow
def test_two_ranks_stay_equal_on_blocks_of_their_own(ranks):
    (first, first_blocks), (second, second_blocks) = (rank["blocks"] for rank in ranks)
    assert_close(first, second, rtol=0, atol=0)
    assert first["likelihood.field.field.gain"].any() and not torch.equal(first_blocks, second_blocks)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.save({kind: run(kind, dist.get_rank()) for kind in [*KINDS, "blocks"]}, f"{sys.argv[1]}/{dist.get_rank()}.pt")
    dist.destroy_process_group()
