"""Exact GPs that read their rows in chunks."""

from gpytorch.kernels import ScaleKernel
from gpytorch.likelihoods import GaussianLikelihood

from gpytorch_baker.mlls import StreamingMarginalLogLikelihood
from gpytorch_baker.models import LowRankGP

from .common import Case, N, baker, data


class StreamingCase(Case):
    def objective(self):
        return self.mll()


def streaming(kernel):
    x, y = data()
    model = LowRankGP(x, y, GaussianLikelihood(), kernel, chunk_size=8)
    return StreamingCase(model, model.likelihood, StreamingMarginalLogLikelihood(model.likelihood, model), x, y, 1 / N)


CASES = {"streaming": lambda: streaming(ScaleKernel(baker())), "streaming, sum": lambda: streaming(baker() + baker())}
