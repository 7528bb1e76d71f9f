"""The posteriors' joint covariance and further rows against GPyTorch and dense algebra, and who chooses a posterior."""

import gpytorch
import pytest
import torch
from gpytorch import kernels as stock
from gpytorch import variational as strategies
from gpytorch.likelihoods import GaussianLikelihood
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from gpytorch_baker import freeze, initialize_from_data, predict
from gpytorch_baker.draws import DrawSet
from gpytorch_baker.linalg.dense import Conditional
from gpytorch_baker.linalg.kernel_matrices import call_kernel
from gpytorch_baker.models import DKLBN, ExactDKLBN, LowRankGP
from gpytorch_baker.nn import BatchNormExtractor
from gpytorch_baker.posteriors import DensePosterior, InducingPosterior, ModelPosterior, WeightPosterior
from gpytorch_baker.prediction.frozen import FrozenDeepKernel

from ..cases import CASES, dklbn
from ..cases.common import baker, data, svgp, variational
from ..cases.extensions import GrowingNoise
from ..helpers import SVGP, Exact, dense_posterior, perturb, single_draws, toy

X = torch.randn(5, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(3))
EXACT = ("exact, scaled", "exact, warped", "exact, multitask", "exact, batch of tasks", "exact, extractor")
OTHERS = (
    *("exact, inducing point kernel", "svgp, warped", "unwhitened", "weight space", "decoupled", "stock lmc"),
    *("lmc, weight space", "independent, shared", "independent, batched", "dklbn, net", "streaming"),
)


def fitted(name):
    case = CASES[name]().fit()
    perturb(case.both, 0.1).double()
    case.x, case.y = case.x.double(), case.y.double()
    return case.collect()


@single_draws
@pytest.mark.parametrize("name", EXACT + OTHERS)
def test_the_joint_covariance_is_that_of_gpytorchs_outputs(name):
    case = fitted(name)
    frozen = freeze(case.model, num_draws=3, seed=1)
    outputs = [model(X) for model in DrawSet(case.model.eval(), 3, seed=1).copies()]
    means = torch.stack([output.mean.flatten() for output in outputs], -1)
    expected = torch.stack([output.covariance_matrix for output in outputs]).mean(0) + means.cov(correction=0)
    assert_close(frozen.covariance(X), expected)


@pytest.mark.parametrize("name", ["dklbn, classes", "dklbn, input space", "exact dklbn, tasks", "net, tasks"])
def test_the_joint_covariance_has_the_variances_on_its_diagonal(name):
    frozen = freeze(fitted(name).model, num_draws=3)
    assert_close(frozen.covariance(X).diagonal(), frozen.predict(X).variance.flatten())


@pytest.mark.parametrize("name", [*EXACT, "exact, no bridge", "exact dklbn, baker head", "exact dklbn, tasks"])
def test_further_rows_equal_freezing_with_all_of_them(name):
    case = fitted(name)
    whole = freeze(case.model, num_draws=2)
    case.model.set_train_data(case.x[:20], case.y[:20], strict=False)
    frozen = freeze(case.model, num_draws=2)
    for rows in (slice(20, 21), slice(21, None)):
        frozen.update(case.x[rows], case.y[rows])
    assert_close((frozen(X), frozen.covariance(X)), (whole(X), whole.covariance(X)))


@given(st.integers(1, 6), st.integers(1, 4), st.sampled_from([(), (2,)]), st.booleans())
def test_an_extended_conditional_against_a_plain_solve(n, m, batch_shape, has_gap):
    root = torch.randn(*batch_shape, n + m + 1, 20, dtype=torch.float64)
    joint, residual = root @ root.mT, torch.randn(*batch_shape, n + m, dtype=torch.float64)
    kept = list(range(has_gap, n + m))
    expected = joint[..., -1:, kept] @ torch.linalg.solve(joint[..., kept, :][..., kept], residual[..., kept, None])
    residual[..., : int(has_gap)] = torch.nan
    conditional = Conditional.given(joint[..., :n, :n], residual[..., :n])
    conditional = conditional.extended(joint[..., :n, n:-1], joint[..., n:-1, n:-1], residual[..., n:])
    assert_close(conditional.mean_shift(conditional.whiten(joint[..., :-1, -1:])), expected[..., 0])


class IgnoresDiag(stock.Kernel):
    def forward(self, x1, x2, **_):
        return (x1 @ x2.mT).exp()


KERNELS = {
    "batched scale": lambda: stock.ScaleKernel(stock.MaternKernel(), batch_shape=torch.Size([3])),
    "features": lambda: stock.ScaleKernel(stock.LinearKernel(active_dims=[1])) + baker() + stock.RFFKernel(3, 2),
    "product": lambda: stock.PeriodicKernel(active_dims=[0]) * (baker() + stock.RQKernel(ard_num_dims=2)),
    "tasks": lambda: stock.ScaleKernel(stock.MultitaskKernel(stock.RBFKernel(), 2)),
    "lcm": lambda: stock.LCMKernel([stock.RBFKernel(), baker()], 2),
    "derivatives": lambda: stock.ScaleKernel(stock.RBFKernelGrad()),
    "no diag": lambda: IgnoresDiag() + stock.RBFKernel(),
}


@pytest.mark.parametrize("name", KERNELS)
def test_kernel_matrices_are_gpytorchs(name):
    kernel = perturb(KERNELS[name]()).double()
    for other in (X, X[:2] + 1):
        assert_close(call_kernel(kernel, X, other).to_dense(), kernel(X, other).to_dense())
    assert_close(call_kernel(kernel, X, X, diag=True), kernel(X).to_dense().diagonal(dim1=-1, dim2=-2))


def test_a_large_structured_gp_is_solved_precisely():
    """Conjugate gradients stop at a residual of 1e-4, and the errors are of that order."""
    x, y = toy(900, dtype=torch.float64)
    model = Exact(x, y, stock.GridInterpolationKernel(stock.RBFKernel(), 12, 2, [(-5, 5)] * 2)).double()
    model.likelihood.noise = 1e-2
    mean, covariance = dense_posterior(model.covar_module, 0, x, y, model.likelihood.noise, X)
    frozen, test_x = freeze(model), X.clone().requires_grad_()
    errors = [each - covariance.diagonal() for each in (frozen(X)[1], model.eval()(X).variance)]
    assert_close(frozen(X)[0], mean, atol=2e-4, rtol=0)
    assert errors[0].abs().max() < errors[1].abs().max() / 4  # the second is at GPyTorch's own tolerance
    dense = dense_posterior(model.covar_module, 0, x, y, model.likelihood.noise, test_x)[1].diagonal()
    slopes = (torch.autograd.grad(variance.sum(), test_x) for variance in (frozen(test_x)[1], dense))
    assert_close(*slopes, atol=1e-3, rtol=0)  # each is a difference of two terms of order 1


@pytest.mark.parametrize("make", [Exact, lambda x, y, kernel, likelihood: LowRankGP(x, y, likelihood, kernel)])
def test_a_likelihoods_own_noise_is_that_of_the_training_rows_too(make):
    x, y = toy(dtype=torch.float64)
    model = make(x, y, baker(posterior="point"), GrowingNoise()).double()
    noise = model.likelihood.noise * (0.1 + x[:, 0].square())
    mean, covariance = dense_posterior(model.covar_module, 0, x, y, noise, X)
    assert_close(freeze(model)(X), (mean, covariance.diagonal()))


@single_draws
def test_a_point_mass_and_an_untrained_model():
    model = svgp(baker(posterior="point")).double()
    assert_close(freeze(model)(X), (0 * X[:, 0], model.covar_module(X, diag=True) + 1e-6))
    q = strategies.DeltaVariationalDistribution(6)
    model.variational_strategy = strategies.VariationalStrategy(
        model, X.repeat(2, 1)[:6] + torch.randn(6, 2), q
    ).double()
    model(X)
    output = perturb(model).eval()(X)
    assert_close(freeze(model)(X), (output.mean, output.variance))


class Mine(DKLBN):
    pass


class MineExact(ExactDKLBN):
    pass


class MineExtractor(BatchNormExtractor):
    pass


class MineLowRank(LowRankGP):
    pass


class MineStrategy(strategies.VariationalStrategy):
    pass


def test_a_subclass_keeps_its_posterior_and_its_start():
    x, y = data()
    states = []
    for kind in (DKLBN, Mine):
        torch.manual_seed(0)
        case = variational(kind(MineExtractor.mlp(2, num_draws=4), 6)).fit(0)
        states.append(case.model.state_dict())
    assert_close(*states)
    frozen = freeze(case.model)
    assert isinstance(frozen, FrozenDeepKernel) and len(set(frozen.posteriors)) == 1
    assert isinstance(frozen.posteriors[0], InducingPosterior)

    case.model = MineExact(x, y, GaussianLikelihood(), dklbn.mlp())
    frozen = freeze(case.collect().model)
    assert isinstance(frozen, FrozenDeepKernel) and isinstance(frozen.posteriors[0], DensePosterior)
    streaming = MineLowRank(x.numpy(), y.numpy(), GaussianLikelihood(), baker())
    initialize_from_data(streaming, x.numpy(), y.numpy())
    assert isinstance(freeze(streaming, num_draws=1).posteriors[0], WeightPosterior)
    assert isinstance(freeze(SVGP(x[:3], stock.RBFKernel(), MineStrategy)).posteriors[0], InducingPosterior)


class Shifted(DKLBN):
    def __call__(self, x, **options):
        return super().__call__(x + 1, **options)


class ShiftedExtractor(BatchNormExtractor):
    def forward(self, x):
        return super().forward(x + 1)


class ShiftedStrategy(strategies.VariationalStrategy):
    def forward(self, x, *args, **options):
        return super().forward(x + 1, *args, **options)


@single_draws
@pytest.mark.parametrize(
    "make",
    [
        lambda: Shifted(dklbn.mlp(), 6),
        lambda: DKLBN(ShiftedExtractor.mlp(2, num_draws=4), 6),
        lambda: svgp(stock.RBFKernel(), ShiftedStrategy),
    ],
)
def test_a_subclass_that_changes_the_prediction_is_called_as_it_is(make):
    model = variational(make()).fit().model.double()
    output = model.eval()(X)
    assert_close(freeze(model, num_draws=1)(X), (output.mean, output.variance))


def test_a_model_must_name_a_posterior():
    class Wrong(torch.nn.Linear):
        def build_posterior(self):
            return self

    with pytest.raises(TypeError, match="must return a Posterior"):
        predict(Wrong(2, 1), X.float())
    with pytest.raises(TypeError, match="Only an exact GP"):
        ModelPosterior(gpytorch.means.ZeroMean()).updated((X,), X, X)
