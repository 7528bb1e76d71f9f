"""``python -m gpytorch_baker``: each paper's model beside its stock counterpart, on scikit-learn's data."""

import argparse
import copy
from collections.abc import Callable

import gpytorch
import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel, RBFKernel, ScaleKernel
from gpytorch.likelihoods import GaussianLikelihood
from sklearn.datasets import load_diabetes, load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn
from tqdm import trange

from . import initialize_from_data, predict
from .kernels import BaKerKernel
from .likelihoods import SoftmaxLikelihood
from .models import DKLBN
from .nn import BatchNormExtractor, collect_statistics


class Regressor(gpytorch.models.ExactGP):
    def __init__(self, x: Tensor, y: Tensor, kernel: Kernel) -> None:
        super().__init__(x, y, GaussianLikelihood())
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
    for _ in trange(steps, desc=label, leave=False):
        optimizer.zero_grad()
        (-objective()).backward()
        optimizer.step()
        schedule.step()


def regression(name: str, kernel: Kernel, steps: int) -> str:
    parts = train_test_split(*load_diabetes(return_X_y=True, scaled=False), random_state=0)
    train_x, test_x, train_y, test_y = (torch.tensor(part, dtype=torch.float32) for part in parts)
    spread, location = torch.std_mean(train_y)
    train_y, test_y = (train_y - location) / spread, (test_y - location) / spread

    model = Regressor(train_x, train_y, kernel)
    initialize_from_data(model, train_x, train_y)
    mll = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    maximize(lambda: mll(model(train_x), train_y), model, steps, 0.1, name)
    prediction = predict(model, test_x)
    rmse, nll = (prediction.mean - test_y).square().mean().sqrt(), -prediction.log_prob(test_y).mean()
    return f"  {name:<22}{rmse:>10.3f}{nll:>8.3f}{prediction.draw_variance.mean():>16.4f}"


def classification(name: str, model: nn.Module, steps: int) -> str:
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
    if isinstance(model, DKLBN):
        collect_statistics(model, train_x, batch_size=64)
    prediction = predict(model, test_x, likelihood)
    accuracy, nll = (prediction.probs.argmax(-1) == test_y).float().mean(), -prediction.log_prob(test_y).mean()
    return f"  {name:<22}{accuracy:>10.3f}{nll:>8.3f}{prediction.draw_variance.mean():>16.4f}"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m gpytorch_baker", description=__doc__)
    parser.add_argument("--steps", type=int, default=400, help="optimizer steps for each model (default: 400)")
    steps = parser.parse_args(arguments).steps
    if steps < 1:
        parser.error("--steps must be at least 1")
    torch.manual_seed(0)

    print(f"{'Diabetes, exact GP':<24}{'test RMSE':>10}{'NLL':>8}{'draw variance':>16}")
    print(regression("BaKerKernel", BaKerKernel(10), steps))
    print(regression("stock RBFKernel", RBFKernel(ard_num_dims=10), steps))

    extractor = BatchNormExtractor.conv((1, 8, 8), num_features=16)
    stock = StockDKL(copy.deepcopy(extractor.network), num_features=16, num_classes=10)
    print(f"\n{'Digits, deep kernel':<24}{'accuracy':>10}{'NLL':>8}{'draw variance':>16}")
    print(classification("DKL-BN", DKLBN(extractor, num_outputs=10), steps))
    print(classification("stock DKL", stock, steps))
    print("\nDraw variance is the uncertainty about the kernel's own weights, which the stock models leave out.")


if __name__ == "__main__":
    main()
