"""``python -m gpytorch_baker``: a GP and a deep kernel of this package, each beside its stock counterpart."""

import argparse
import copy
from collections.abc import Callable
from pathlib import Path

import gpytorch
import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel, MaternKernel, RBFKernel, ScaleKernel
from gpytorch.likelihoods import GaussianLikelihood, Likelihood
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split
from torch import Tensor, nn
from tqdm import trange

from . import NoveltyScore, initialize_from_data, predict
from ._utils.checks import check_extra
from .kernels import WarpedBaKerKernel
from .likelihoods import HeteroskedasticLikelihood, SoftmaxLikelihood
from .models import DKLBN
from .nn import BatchNormExtractor, collect_statistics


class Regressor(gpytorch.models.ExactGP):
    def __init__(self, x: Tensor, y: Tensor, kernel: Kernel, likelihood: Likelihood) -> None:
        super().__init__(x, y, likelihood)
        self.mean_module = gpytorch.means.ConstantMean()
        self.covar_module = ScaleKernel(kernel)

    def forward(self, x: Tensor) -> MultivariateNormal:
        return MultivariateNormal(self.mean_module(x), self.covar_module(x))


class StockDKL(gpytorch.models.ApproximateGP):
    """The same network and GP as DKL-BN, from stock parts: it predicts with the running statistics."""

    def __init__(self, network: nn.Module, num_features: int, num_classes: int) -> None:
        batch_shape = torch.Size([num_classes])
        distribution = gpytorch.variational.CholeskyVariationalDistribution(64, batch_shape=batch_shape)
        strategy = gpytorch.variational.VariationalStrategy(self, torch.randn(64, num_features), distribution)
        super().__init__(gpytorch.variational.IndependentMultitaskVariationalStrategy(strategy, num_classes))
        self.network = network
        self.mean_module = gpytorch.means.ConstantMean(batch_shape=batch_shape)
        self.covar_module = ScaleKernel(RBFKernel(), batch_shape=batch_shape)

    def forward(self, features: Tensor) -> MultivariateNormal:
        return MultivariateNormal(self.mean_module(features), self.covar_module(features))

    def __call__(self, inputs: Tensor) -> MultivariateNormal:
        return super().__call__(self.network(inputs))


def maximize(objective: Callable[[], Tensor], module: nn.Module, steps: int, lr: float, label: str) -> None:
    optimizer = torch.optim.Adam(module.parameters(), lr=lr)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in trange(steps, desc=label, leave=False, disable=None):
        optimizer.zero_grad()
        (-objective()).backward()
        optimizer.step()
        schedule.step()


def uneven_rows(count: int) -> tuple[Tensor, Tensor]:
    """A wave that is fast and precise on the left, and slow and noisy on the right."""
    x = torch.rand(count).sort().values
    return x.unsqueeze(-1), torch.sin(8 / (x + 0.2)) + 0.03 * 15**x * torch.randn(count)


def fit_regressor(name: str, model: Regressor, steps: int) -> None:
    (x,), y = model.train_inputs, model.train_targets
    initialize_from_data(model, x, y)
    mll = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    maximize(lambda: mll(model(x), y, x), model, steps, 0.1, name)


def regression_scores(model: Regressor, x: Tensor, y: Tensor) -> list[float]:
    """The RMSE, the NLL, and the coverage of the 95% intervals in the first and in the last quarter of the rows."""
    prediction = predict(model, x)
    lower, upper = prediction.interval(0.95)
    first, *_, last = ((lower <= y) & (y <= upper)).float().chunk(4)
    scores = (prediction.mean - y).square().mean().sqrt(), -prediction.log_prob(y).mean(), first.mean(), last.mean()
    return [score.item() for score in scores]


def classification_scores(name: str, model: nn.Module, steps: int) -> list[float]:
    """The accuracy, the NLL, and the AUROC for telling rotated test images from upright ones."""
    images, labels = load_digits(return_X_y=True)
    parts = train_test_split(images.reshape(-1, 8, 8)[:, None].astype("float32"), labels, random_state=0)
    train_x, test_x, train_y, test_y = (torch.tensor(part) for part in parts)

    likelihood = SoftmaxLikelihood(num_classes=10, mixing_weights=False)
    initialize_from_data(model, train_x, train_y)
    elbo = gpytorch.mlls.VariationalELBO(likelihood, model, num_data=len(train_y))

    def objective() -> Tensor:
        rows = torch.randperm(len(train_y))[:64]
        return elbo(model(train_x[rows]), train_y[rows])

    maximize(objective, model, steps, 0.02, name)
    both = torch.cat([test_x, test_x.rot90(dims=(2, 3))])
    if isinstance(model, DKLBN):
        collect_statistics(model, train_x, batch_size=64)
        novelty = NoveltyScore(model, train_x, likelihood)(both)
    else:
        novelty = torch.special.entr(predict(model, both, likelihood).probs).sum(-1)
    prediction = predict(model, test_x, likelihood)
    accuracy, nll = (prediction.probs.argmax(-1) == test_y).float().mean(), -prediction.log_prob(test_y).mean()
    return [accuracy.item(), nll.item(), roc_auc_score(torch.arange(len(both)) >= len(test_x), novelty)]


def plot(models: dict[str, Regressor], path: Path) -> None:
    from matplotlib.figure import Figure

    figure, grid = Figure(figsize=(10, 3), layout="constrained"), torch.linspace(0, 1, 600).unsqueeze(-1)
    for ax, (name, model) in zip(figure.subplots(1, 2, sharey=True), models.items(), strict=True):
        prediction = predict(model, grid)
        ax.fill_between(grid[:, 0], *prediction.interval(0.95), alpha=0.3, linewidth=0, label="95% interval")
        ax.plot(grid, prediction.mean, label="mean")
        ax.plot(model.train_inputs[0], model.train_targets, "k.", markersize=3)
        ax.set(title=name, xlim=(0, 1), xticks=[], yticks=[])
    ax.legend(loc="lower left", ncols=2, frameon=False)
    figure.savefig(path, dpi=100)


def print_row(name: str, scores: list[float]) -> None:
    print(f"  {name:<30}" + "".join(f"{score:>12.3f}" for score in scores), flush=True)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m gpytorch_baker", description=__doc__)
    parser.add_argument("--steps", type=int, default=400, help="optimizer steps for each model (default: 400)")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="save a picture of the two GPs; needs matplotlib")
    options = parser.parse_args(arguments)
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    if options.plot:
        check_extra("matplotlib", "plots")
    torch.manual_seed(0)

    train, test = uneven_rows(300), uneven_rows(2000)
    models = {
        "stock Matern GP": Regressor(*train, MaternKernel(), GaussianLikelihood()),
        "with a warp and learned noise": Regressor(
            *train, WarpedBaKerKernel(MaternKernel(), num_dims=1), HeteroskedasticLikelihood(num_dims=1)
        ),
    }
    print("A wave that is fast and precise on the left, and slow and noisy on the right. Coverage should be 0.95.")
    print(f"{'':32}{'test RMSE':>12}{'NLL':>12}{'cover left':>12}{'cover right':>12}")
    for name, model in models.items():
        fit_regressor(name, model, options.steps)
        print_row(name, regression_scores(model, *test))
    if options.plot:
        plot(models, options.plot)

    extractor = BatchNormExtractor.conv((1, 8, 8), num_features=16)
    stock = StockDKL(copy.deepcopy(extractor.network), num_features=16, num_classes=10)
    print("\nDigits. The AUROC is for finding rotated ones: by the entropy, and by NoveltyScore.")
    print(f"{'':32}{'accuracy':>12}{'NLL':>12}{'AUROC':>12}")
    classifiers: dict[str, nn.Module] = {"stock deep kernel": stock, "DKL-BN": DKLBN(extractor, num_outputs=10)}
    for name, classifier in classifiers.items():
        print_row(name, classification_scores(name, classifier, options.steps))


if __name__ == "__main__":
    main()
