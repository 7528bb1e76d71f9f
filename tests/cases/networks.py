"""BaKer networks, on their own and in front of GPs."""

import torch
from gpytorch import kernels as stock
from gpytorch import likelihoods
from gpytorch.variational import VariationalStrategy

from gpytorch_baker.mlls import NetworkELBO
from gpytorch_baker.models import DKLBN
from gpytorch_baker.nn import BaKerConv2d, BaKerLinear, BaKerNet, BatchNormExtractor

from ..helpers import SVGP
from .common import BETA, Case, D, N, baker, data, exact, labels, variational


def net(num_outputs=1, **options):
    return BaKerNet(D, num_outputs, widths=(6, 4), **options)


def network(model, likelihood=None, y=None, num_tasks=None):
    x, default = data(num_tasks)
    likelihood = likelihood or likelihoods.GaussianLikelihood()
    elbo = NetworkELBO(likelihood, model, num_data=N, kl_weight=BETA)
    return Case(model, likelihood, elbo, x, default if y is None else y, BETA / N)


def convolutional():
    layer = BaKerConv2d(1, 3, (1, 2), padding=(0, 1))
    return torch.nn.Sequential(torch.nn.Unflatten(-1, (1, 1, D)), layer, torch.nn.Flatten(), torch.nn.Linear(9, 1))


def used_twice():
    layer = BaKerLinear(D, D)
    return torch.nn.Sequential(layer, layer, torch.nn.Linear(D, 1))


def normalized():
    layers = torch.nn.Sequential(BaKerLinear(D, 6), torch.nn.BatchNorm1d(6), BaKerNet(6, D, widths=[4]))
    return BatchNormExtractor(layers, num_features=D, num_draws=4, input_shape=[D])


class DeepSVGP(SVGP):
    def __init__(self, kernel, **options):
        super().__init__(torch.randn(6, D), kernel, **options)
        self.extractor = net(D, kl_weight=0.5)

    def forward(self, x):
        return super().forward(self.extractor(x))


def rbf():
    return stock.ScaleKernel(stock.RBFKernel())


CASES = {
    "net, regression": lambda: network(net()),
    "net, tasks": lambda: network(net(2), likelihoods.MultitaskGaussianLikelihood(2, rank=1), num_tasks=2),
    "net, binary": lambda: network(net(), likelihoods.BernoulliLikelihood(), labels(2).float()),
    "net, classes": lambda: network(net(3), likelihoods.SoftmaxLikelihood(3, 3), labels(3)),
    "net, frank, tempered": lambda: network(net(copula="frank", kl_weight=0.25)),
    "net, stationary": lambda: network(net(stationary=True)),
    "net, ard": lambda: network(net(ard=True)),
    "net, dskn": lambda: network(net(posterior="point")),
    "net, convolutional": lambda: network(convolutional()),
    "net, layer used twice": lambda: network(used_twice()),
    "exact, net": lambda: exact(rbf(), extractor=net(D)),
    "svgp, net and baker": lambda: variational(DeepSVGP(baker())),
    "stock strategy, net": lambda: variational(DeepSVGP(rbf(), strategy=VariationalStrategy), applies_beta=False),
    "dklbn, net": lambda: variational(DKLBN(normalized(), 6)),
}
