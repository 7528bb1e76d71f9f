"""Each piece of work beside its baseline: ``python -m benchmarks speed [--device cuda] [ROW ...]``.

The contestants of a row take turns in one process, on equal threads, after a warm-up; a time is the median of the
turns. Added memory is the rise of the peak (resident on a CPU, which needs Linux) in a fresh process.
"""

import copy
import functools
import multiprocessing
import re
import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import gpytorch
import torch
from gpytorch.kernels import MaternKernel, RFFKernel, ScaleKernel
from gpytorch.likelihoods import BernoulliLikelihood, GaussianLikelihood
from torch import Tensor, nn

from gpytorch_baker import Prediction, freeze, initialize_from_data
from gpytorch_baker.kernels import BaKerKernel, WarpedBaKerKernel
from gpytorch_baker.mlls import (
    BlockMarginalLogLikelihood,
    NetworkELBO,
    StreamingMarginalLogLikelihood,
)
from gpytorch_baker.models import DKLBN, FieldGP, LowRankGP, NearestNeighborGP
from gpytorch_baker.nn import BaKerNet, BatchNormExtractor, collect_statistics

from . import command, data
from .gps import SVGP, ExactGP
from .report import table
from .store import Cell, Store
from .training import ascend

DIMS, PAIRS = 8, 256
Work = Callable[[], Any]


def race(device: str, turns: int, **contestants: Work) -> dict[str, float]:
    """Median seconds of each contestant."""

    def timed(work: Work) -> float:
        start = time.perf_counter()
        work()
        if device != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter() - start

    rounds = [{name: timed(work) for name, work in contestants.items()} for _ in range(turns + 1)]
    return {name: statistics.median(times[name] for times in rounds[1:]) for name in contestants}


def added_megabytes(device: str, build: Callable[..., Work], *arguments: Any) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_added_megabytes, device, build, arguments).result()


def _added_megabytes(device: str, build: Callable[..., Work], arguments: tuple[Any, ...]) -> float:
    work = build(device, *arguments)
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return (torch.cuda.max_memory_allocated() - before) / 1e6

    def anonymous() -> float:  # the pages of a memory-mapped file are the system's cache, and do not count
        return (
            int(re.findall(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text(encoding="utf-8"))[0]) * 1024 / 1e6
        )

    readings, thread = [anonymous()], threading.Thread(target=work)
    thread.start()
    while thread.is_alive():
        readings.append(anonymous())
        time.sleep(0.002)
    return max(readings) - readings[0]


def rows(n: int, device: str) -> tuple[Tensor, Tensor]:
    torch.manual_seed(0)
    x = torch.randn(n, DIMS, device=device)
    return x, torch.sin(x.sum(-1)) + 0.3 * torch.randn(n, device=device)


def kernel(name: str) -> ScaleKernel:
    """512 features, and a lengthscale at which their Gram matrix is well conditioned."""
    base = BaKerKernel(DIMS, num_pairs=PAIRS) if name == "baker" else RFFKernel(PAIRS, DIMS, ard_num_dims=DIMS)
    return ScaleKernel(base.initialize(lengthscale=1.0))


def step(objective: Callable[[], Tensor], module: nn.Module, lr: float = 1e-4) -> Work:
    return functools.partial(next, ascend(objective, module.parameters(), lr))


def stock_step(device: str, n: int, name: str) -> Work:
    x, y = rows(n, device)
    model = ExactGP(x, y, kernel(name)).to(device)
    mll = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    return step(lambda: mll(model(x), y), model)


def streaming_step(device: str, n: int) -> Work:
    model = LowRankGP(*rows(n, device), GaussianLikelihood(), kernel("baker")).to(device)
    return step(StreamingMarginalLogLikelihood(model.likelihood, model), model)


def streaming(device: str) -> dict[str, Any]:
    n = 100_000
    features, small = torch.randn(n, 2 * PAIRS, device=device), torch.randn(2 * PAIRS, 2 * PAIRS, device=device)
    seconds = race(
        device,
        3,
        stock=stock_step(device, n, "rff"),
        ours=streaming_step(device, n),
        products=lambda: [(chunk.T @ chunk, chunk @ small) for chunk in features.split(2048 if device == "cpu" else n)],
    )
    memory = {
        "stock": added_megabytes(device, stock_step, n, "rff"),
        "ours": added_megabytes(device, streaming_step, n),
    }
    return {"seconds": seconds, "megabytes": memory}


def drop_in(device: str) -> dict[str, Any]:
    def variational(name: str) -> Work:
        x, y = rows(1024, device)
        model = SVGP(x[:128], kernel(name))
        if name == "rff":
            distribution = gpytorch.variational.CholeskyVariationalDistribution(128)
            model.variational_strategy = gpytorch.variational.VariationalStrategy(model, x[:128], distribution)
        elbo = gpytorch.mlls.VariationalELBO(model.likelihood, model, num_data=100_000).to(device)
        return step(lambda: elbo(model(x), y), model)

    results = {
        f"exact, n = {n}": race(device, turns, rff=stock_step(device, n, "rff"), baker=stock_step(device, n, "baker"))
        for n, turns in ((1000, 30), (20_000, 5))
    }
    return results | {"SVGP, batch 1024": race(device, 100, rff=variational("rff"), baker=variational("baker"))}


@torch.no_grad()
def prediction(device: str) -> dict[str, Any]:
    (x, y), num_draws = rows(100_000, device), 4
    test_x, stock = x[:1000] + 0.1, ExactGP(x, y, kernel("rff")).to(device).eval()
    large, small = (
        freeze(LowRankGP(x[:n], y[:n], GaussianLikelihood(), kernel("baker")).to(device), num_draws=num_draws)
        for n in (100_000, 1000)
    )
    seconds = race(
        device,
        5,
        stock=lambda: stock(test_x).variance,
        ours=lambda: large.predict(test_x).variance,
        ours_after_1000_rows=lambda: small.predict(test_x).variance,
    )
    return {name: value / (1 if name == "stock" else num_draws) for name, value in seconds.items()}


@torch.no_grad()
def batch_norm(device: str) -> dict[str, Any]:
    torch.manual_seed(0)
    train_x, images = torch.rand(1024, 1, 28, 28, device=device), torch.rand(512, 1, 28, 28, device=device)
    model = DKLBN(BatchNormExtractor.conv((1, 28, 28), num_features=2, num_draws=16)).to(device)
    initialize_from_data(model, train_x)
    collect_statistics(model, train_x)
    frozen, network = freeze(model, BernoulliLikelihood()), copy.deepcopy(model.extractor.network)
    for layer in network.modules():
        if isinstance(layer, (nn.BatchNorm1d, nn.BatchNorm2d)):
            layer.momentum = 1.0
    model.eval()

    def loop(x: Tensor) -> None:
        for batch in train_x.split(64):
            network.train()(batch)
            model.variational_strategy(network.eval()(x)).variance  # noqa: B018

    return {
        f"{len(x)} images": race(device, turns, loop=lambda x=x: loop(x), ours=lambda x=x: frozen.predict(x).variance)
        for x, turns in ((images, 5), (images[:1], 7))
    }


def network(device: str) -> dict[str, Any]:
    def contestant(posterior: str) -> Work:
        x, y = rows(128, device)
        net = BaKerNet(DIMS, 1, posterior=posterior)
        elbo = NetworkELBO(GaussianLikelihood(), net, num_data=10_000).to(device)
        return step(lambda: elbo(net(x), y), elbo)

    return race(device, 50, dskn=contestant("point"), baker=contestant("full"))


def update(device: str) -> dict[str, Any]:
    """One more row for a warped dense GP on 2,000, under 8 draws in float64, beside freezing it with all rows."""
    x, y = (part.double() for part in rows(2001, device))
    model = ExactGP(x, y, ScaleKernel(WarpedBaKerKernel(MaternKernel(), DIMS))).to(x)
    initialize_from_data(model, x, y)
    model.covar_module.base_kernel.raw_displacement.data.normal_()
    fewer = copy.deepcopy(model)
    fewer.set_train_data(x[:-1], y[:-1], strict=False)
    frozen, whole = freeze(fewer, num_draws=8), freeze(model, num_draws=8)
    seconds = race(
        device, 5, freeze=lambda: freeze(model, num_draws=8), update=lambda: frozen.snapshot().update(x[-1:], y[-1:])
    )
    frozen.update(x[-1:], y[-1:])
    difference = (torch.stack(frozen(x[-100:] + 0.1)) - torch.stack(whole(x[-100:] + 0.1))).abs().max().item()
    return {"seconds": seconds, "ratio": seconds["freeze"] / seconds["update"], "largest difference": difference}


def stratified(device: str) -> dict[str, Any]:
    """Draws of a warped dense GP that is fitted to 500 rows of airfoil, at the 1,003 others.

    The error is that of the mixture's mean, in its deviations, from 256 stratified draws, over ten seeds.
    """
    x, y = (torch.as_tensor(part, device=device).double() for part in data.tabular("airfoil"))
    order = torch.randperm(len(y), generator=torch.manual_seed(0))
    x, y = ((part[order] - part.mean(0)) / part.std(0) for part in (x, y))
    model = ExactGP(x[:500], y[:500], ScaleKernel(WarpedBaKerKernel(MaternKernel(ard_num_dims=5), 5))).to(x)
    initialize_from_data(model, x[:500], y[:500])
    mll = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    work = step(lambda: mll(model(x[:500]), y[:500]), model, lr=0.1)
    for _ in range(200):
        work()

    def mixture(num_draws: int, is_stratified: bool, seed: int = 0) -> Prediction:
        return freeze(model, num_draws=num_draws, stratified=is_stratified, seed=seed).predict(x[500:])

    def error(*way: Any) -> float:
        errors = [(mixture(*way, seed).mean - truth.mean) / truth.stddev for seed in range(10)]
        return torch.stack(errors).square().mean().sqrt().item()

    truth = mixture(256, True, seed=10)
    ways = {"32 independent": (32, False), "16 stratified": (16, True), "8 stratified": (8, True), "1": (1, False)}
    seconds = race(device, 3, **{name: functools.partial(mixture, *way) for name, way in ways.items()})
    return {"seconds": seconds, "error": {name: error(*way) for name, way in ways.items()}}


def blocks(device: str) -> dict[str, Any]:
    """A step on 10 blocks of 64 among 25,000 rows, beside as many Cholesky factorizations with their gradient."""
    x, y = (part.double() for part in rows(25_000, device))

    def contestant(model: Any) -> Work:
        initialize_from_data(model.to(x), x, y)
        return step(BlockMarginalLogLikelihood(model.likelihood, model, block_size=64, num_blocks=10), model)

    root = torch.randn(10, 64, 128).to(x)
    matrices, matern = (root @ root.mT).requires_grad_(), ScaleKernel(MaternKernel(ard_num_dims=DIMS))
    return race(
        device,
        50,
        cholesky=lambda: torch.linalg.cholesky(matrices)[:, -1].sum().backward(),
        matern=contestant(NearestNeighborGP(x, y, GaussianLikelihood(), matern)),
        default=contestant(FieldGP(x, y)),
    )


ROWS = {row.__name__: row for row in (blocks, streaming, drop_in, prediction, batch_norm, network, stratified, update)}
# What is compared, then its row, the way to its figures there, and the names of ours and of the baseline.
COMPARISONS = {
    "A `FieldGP` step on blocks, over a stationary Matern GP's": ("blocks", "default", "matern"),
    "A `LowRankGP` step on 100,000 rows, over `ExactGP` with `RFFKernel`": ("streaming", "seconds", "ours", "stock"),
    "Its added memory": ("streaming", "megabytes", "ours", "stock"),
    "An `ExactGP` step with `BaKerKernel` on 20,000 rows, over `RFFKernel`": (
        "drop_in",
        "exact, n = 20000",
        "baker",
        "rff",
    ),
    "The same in an SVGP": ("drop_in", "SVGP, batch 1024", "baker", "rff"),
    "A frozen draw's prediction after 100,000 rows, over `RFFKernel`'s": ("prediction", "ours", "stock"),
    "16 batch-norm draws for 512 images, over a loop that refits them": ("batch_norm", "512 images", "ours", "loop"),
    "A step of a `BaKerNet`, over the same network with fixed frequencies": ("network", "baker", "dskn"),
    "The error of 16 stratified draws, over 32 independent ones": (
        "stratified",
        "error",
        "16 stratified",
        "32 independent",
    ),
    "`frozen.update` by one row after 2,000, over a new `freeze`": ("update", "seconds", "update", "freeze"),
}


def cell(name: str, device: str) -> Cell:
    return Cell(f"speed_{device}", name, ROWS[name], {"device": device})


def report(store: Store, device: str = "cpu") -> str:
    lines = []
    for work, (name, *path, ours, baseline) in COMPARISONS.items():
        for result in store.results([cell(name, device)]):
            figures = functools.reduce(dict.get, path, result)
            lines.append([work, f"{figures[ours] / figures[baseline]:.2g}"])
    return table(["Time, unless it says otherwise", "Ratio"], lines)


if __name__ == "__main__":
    parser = command.parser_for(__doc__, ROWS)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    parts = {name: [cell(name, options.device)] for name in ROWS}
    command.execute(options, parts, lambda store: report(store, options.device), timings=parts)
