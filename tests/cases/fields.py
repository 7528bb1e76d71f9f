"""Models with fields, and nearest-neighbour GPs."""

from gpytorch import kernels as stock
from gpytorch import variational as strategies
from gpytorch.likelihoods import GaussianLikelihood, MultitaskGaussianLikelihood

from gpytorch_baker.kernels import ModulatedBaKerKernel, WarpedBaKerKernel
from gpytorch_baker.likelihoods import HeteroskedasticLikelihood
from gpytorch_baker.mlls import VecchiaMarginalLogLikelihood
from gpytorch_baker.models import NearestNeighborGP
from gpytorch_baker.nn import BaKerField

from .common import Case, D, data, exact, svgp, variational
from .kernels import modulated, warped
from .streaming import StreamingCase


class ExactWithInputs(Case):
    def objective(self):
        return self.mll(self.model(self.x), self.y, self.x)


class VariationalWithInputs(Case):
    def objective(self):
        return self.mll(self.model(self.x), self.y, x=self.x)


def noise(**options):
    return HeteroskedasticLikelihood(D, num_pairs=2, **options)


def sharing_a_field(**options):
    """A kernel, a likelihood and a mean."""
    field = BaKerField(D, D + 3, num_pairs=3, **options)
    kernel = WarpedBaKerKernel(stock.MaternKernel(), D, field=field.part(0, D))
    kernel = stock.ScaleKernel(ModulatedBaKerKernel(kernel, D, field=field.part(D)))
    return kernel, HeteroskedasticLikelihood(D, field=field.part(D + 1)), field.part(D + 2)


def neighbors(kernel, likelihood, mean=None, num_tasks=None):
    x, y = data(num_tasks)
    model = NearestNeighborGP(x, y, likelihood, kernel, mean=mean, num_neighbors=3)
    return StreamingCase(model, likelihood, VecchiaMarginalLogLikelihood(likelihood, model), x, y, 1 / y.numel())


def variational_with_noise(kernel, likelihood):
    model = svgp(kernel, strategies.VariationalStrategy)
    model.likelihood = likelihood
    return VariationalWithInputs(**vars(variational(model, likelihood, applies_beta=False)))


CASES = {
    "exact, heteroskedastic": lambda: ExactWithInputs(**vars(exact(modulated(), likelihood=noise()))),
    "svgp, shared field": lambda: variational_with_noise(*sharing_a_field()[:2]),
    "neighbors, shared field": lambda: neighbors(*sharing_a_field()),
    "neighbors, tasks": lambda: neighbors(warped(batch_shape=[3]), MultitaskGaussianLikelihood(3), num_tasks=3),
    "neighbors, no bridge": lambda: neighbors(stock.RBFKernel(ard_num_dims=D), GaussianLikelihood()),
}
