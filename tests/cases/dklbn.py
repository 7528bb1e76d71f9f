"""Models with batch-norm draws."""

from gpytorch import kernels as stock
from gpytorch.likelihoods import BernoulliLikelihood

from gpytorch_baker.likelihoods import SoftmaxLikelihood
from gpytorch_baker.models import DKLBN
from gpytorch_baker.nn import BatchNormExtractor

from .common import D, baker, exact, labels, variational


def mlp(**options):
    return BatchNormExtractor.mlp(D, num_features=D, widths=[8], num_draws=4, **options)


CASES = {
    "exact, extractor": lambda: exact(stock.ScaleKernel(stock.RBFKernel()), extractor=mlp()),
    "dklbn, regression": lambda: variational(DKLBN(mlp(), 6)),
    "dklbn, binary": lambda: variational(DKLBN(mlp(), 6), BernoulliLikelihood(), labels(2).float()),
    "dklbn, classes": lambda: variational(DKLBN(mlp(), 6, num_outputs=3), SoftmaxLikelihood(3, 3), labels(3)),
    "dklbn, tasks": lambda: variational(DKLBN(mlp(), 6, num_outputs=2), num_tasks=2),
    "dklbn, baker head": lambda: variational(DKLBN(mlp(), 6, num_outputs=2, kernel=baker()), num_tasks=2),
}
