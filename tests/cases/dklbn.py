"""Models with batch-norm draws."""

import torch
from gpytorch import kernels as stock
from gpytorch.likelihoods import BernoulliLikelihood, GaussianLikelihood, MultitaskGaussianLikelihood
from gpytorch.mlls import ExactMarginalLogLikelihood
from torch import nn

from gpytorch_baker.likelihoods import SoftmaxLikelihood
from gpytorch_baker.models import DKLBN, ExactDKLBN
from gpytorch_baker.nn import BatchNormExtractor

from .common import Case, D, baker, data, exact, labels, variational


def mlp(**options):
    return BatchNormExtractor.mlp(D, num_features=D, widths=[8], num_draws=4, **options)


def conv(**options):
    """Reads each row as an image."""
    layers = [nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Tanh(), nn.MaxPool2d((1, D)), nn.Flatten()]
    network = nn.Sequential(*layers, nn.Linear(4, D))
    return BatchNormExtractor(network, num_features=D, num_draws=4, input_shape=(1, 1, D), **options)


class Residual(nn.Module):
    """Not a chain, so it takes the plain path. Its second batch norm is frozen."""

    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(nn.Linear(D, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, D))
        self.last = nn.BatchNorm1d(D).eval()

    def forward(self, x):
        return self.last(x + torch.tanh(self.block(x)))


def exact_head(extractor, num_tasks=None, **options):
    x, y = data(num_tasks)
    likelihood = MultitaskGaussianLikelihood(num_tasks) if num_tasks else GaussianLikelihood()
    model = ExactDKLBN(x, y, likelihood, extractor, **options)
    return Case(model, likelihood, ExactMarginalLogLikelihood(likelihood, model), x, y, 1 / y.numel())


CASES = {
    "exact, extractor": lambda: exact(stock.ScaleKernel(stock.RBFKernel()), extractor=mlp()),
    "dklbn, regression": lambda: variational(DKLBN(mlp(), 6)),
    "dklbn, binary": lambda: variational(DKLBN(mlp(), 6), BernoulliLikelihood(), labels(2).float()),
    "dklbn, classes": lambda: variational(DKLBN(mlp(), 6, num_outputs=3), SoftmaxLikelihood(3, 3), labels(3)),
    "dklbn, tasks": lambda: variational(DKLBN(mlp(), 6, num_outputs=2), num_tasks=2),
    "dklbn, baker head": lambda: variational(DKLBN(mlp(), 6, num_outputs=2, kernel=baker()), num_tasks=2),
    "dklbn, input space": lambda: variational(DKLBN(mlp(), 6, num_outputs=2, inducing_space="input"), num_tasks=2),
    "dklbn, spectral conv": lambda: variational(DKLBN(conv(spectral_bound=0.9), 6)),
    "dklbn, frozen layer": lambda: variational(DKLBN(BatchNormExtractor(Residual(), num_features=D, num_draws=4), 6)),
    "exact dklbn, baker head": lambda: exact_head(conv(), kernel=stock.ScaleKernel(baker())),
    "exact dklbn, tasks": lambda: exact_head(mlp(), num_tasks=2),
}
