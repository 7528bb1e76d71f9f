"""Each fast path against the plain computation that it replaces."""

import numpy as np
import pytest
import torch
from gpytorch import kernels as stock
from gpytorch.distributions import MultivariateNormal
from gpytorch.likelihoods import BernoulliLikelihood, GaussianLikelihood
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats
from torch.testing import assert_close

from gpytorch_baker import freeze, predict
from gpytorch_baker.bridge import Bridge, bridges
from gpytorch_baker.estimators import BaKerGPClassifier, BaKerGPRegressor
from gpytorch_baker.kernels import BaKerKernel, ModulatedBaKerKernel, WarpedBaKerKernel
from gpytorch_baker.kernels.monotone import MonotoneInputKernel
from gpytorch_baker.kernels.seasonal import GrowingKernel
from gpytorch_baker.kernels.terms import covariance_of_terms, terms_of
from gpytorch_baker.likelihoods.propagation import Sites, evidence_of, propagate
from gpytorch_baker.linalg import fourier
from gpytorch_baker.linalg.neighbors import NeighborSearch
from gpytorch_baker.mlls import VecchiaMarginalLogLikelihood
from gpytorch_baker.models import FieldGP, NearestNeighborGP
from gpytorch_baker.nn import BaKerNet
from gpytorch_baker.posteriors.neighborhoods import distinct, gather
from gpytorch_baker.prediction.frozen import FrozenDense

from ..helpers import perturb, single_draws, toy

capped = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
TWO = torch.Size([2])


class Mirrored(stock.MaternKernel):
    def __call__(self, x1, x2=None, **params):
        return super().__call__(x1.abs(), None if x2 is None else x2.abs(), **params)


KERNELS = {
    "a call of its own": Mirrored,
    "default": lambda: FieldGP(torch.randn(20, 3), torch.randn(20)).covar_module,
    "default, batched": lambda: FieldGP(torch.randn(20, 3), torch.randn(2, 20)).covar_module,
    "only the scale is batched": lambda: stock.ScaleKernel(stock.MaternKernel(1.5), batch_shape=TWO),
    "monotone": lambda: MonotoneInputKernel(WarpedBaKerKernel(stock.MaternKernel(), 3), torch.randn(30, 3)),
    "active columns": lambda: (
        stock.ScaleKernel(WarpedBaKerKernel(stock.MaternKernel(active_dims=[1]), 2, active_dims=[2, 0]))
        + stock.ScaleKernel(stock.MaternKernel(0.5, ard_num_dims=2), active_dims=[1, 2])
    ),
    "growing": lambda: GrowingKernel(WarpedBaKerKernel(stock.MaternKernel(), 3), 1, level_variance=2.0),
    "other bases": lambda: ModulatedBaKerKernel(BaKerKernel(3, num_pairs=4) + stock.RQKernel() * stock.RBFKernel(), 3),
}


@pytest.mark.parametrize("is_square", [True, False])
@pytest.mark.parametrize("name", KERNELS)
def test_the_terms_give_the_kernel_and_its_gradient(name, is_square):
    kernel = perturb(KERNELS[name]()).double()
    for module in kernel.modules():
        module.training_dtype = None
    a, b = (torch.randn(n, 3, dtype=torch.float64, requires_grad=True) for n in (6, 5))
    b, rows = a if is_square else b, terms_of(kernel, a)
    matrices = covariance_of_terms(rows, None if is_square else terms_of(kernel, b)), kernel(a, b).to_dense()
    pull, leaves = torch.randn_like(matrices[1]), [a, b, *kernel.parameters()]
    results = [[each, *torch.autograd.grad((each * pull).sum(), leaves, retain_graph=True)] for each in matrices]
    assert_close(*results, rtol=1e-5, atol=1e-6)
    assert_close(sum(term.variance() for term in rows), kernel(a).to_dense().diagonal(dim1=-1, dim2=-2))


@pytest.mark.parametrize("batch_shape", [(), (2,)])
def test_the_fused_features_against_the_four_waves(batch_shape, monkeypatch):
    monkeypatch.setattr(fourier, "MIN_FUSED_ENTRIES", 0)
    parts = [torch.randn(s).double().requires_grad_() for s in ((4, 2), (2, 3, 2), (*batch_shape, 1, 3))]
    angles = parts[0] @ parts[1].mT
    expected = torch.cat([parts[2] * angles.cos().mean(0), parts[2] * angles.sin().mean(0)], -1)
    assert_close(fourier.fourier_features(*parts), expected)
    assert torch.autograd.gradcheck(fourier.fourier_features, parts, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(fourier.fourier_features, parts)


@given(st.integers(1, 6), st.sampled_from([(), (1,), (3,)]), st.integers(1, 5), st.integers(1, 20))
def test_distinct_rows_give_back_the_index(m, batch_shape, k, n):
    index = torch.randint(n, (m, *batch_shape, k))
    rows, places = distinct(index)
    assert torch.equal(gather(rows, places), index)
    assert rows.size(-1) == max(len(member.unique()) for member in index.view(m, -1, k).unbind(1))


def test_remembered_neighbours_are_those_of_a_new_search():
    search = NeighborSearch(points := np.random.default_rng(0).normal(size=(300, 2)))
    for rows, count in (([5, 200, 5], 4), ([200, 7, 299], 4), ([200], 6)):
        rows = np.array(rows)
        assert (search.earlier_neighbors(rows, count) == search.neighbors(points[rows], count, rows)).all()


def test_a_neighbour_model_with_a_forward_of_its_own():
    class Doubled(NearestNeighborGP):
        def forward(self, x):
            return MultivariateNormal(self.mean_module(x) + x[..., 0], self.covar_module(x) + self.covar_module(2 * x))

    x, y = toy(dtype=torch.float64)
    model = perturb(Doubled(x[:30], y[:30], GaussianLikelihood(), stock.MaternKernel(), num_neighbors=30)).double()
    prior = model.forward(x)
    covariance = prior.covariance_matrix + model.likelihood.noise * torch.eye(len(x))
    density = torch.distributions.MultivariateNormal(prior.mean[:30], covariance[:30, :30]).log_prob(y[:30])
    assert_close(VecchiaMarginalLogLikelihood(model.likelihood, model)(), density / 30)
    shift = covariance[30:, :30] @ torch.linalg.solve(covariance[:30, :30], (y - prior.mean)[:30])
    assert_close(predict(model, x[30:]).mean, prior.mean[30:] + shift)


@single_draws
def test_a_neighbour_models_prediction_has_all_its_gradients():
    x, y = toy(dtype=torch.float64)
    kernel = WarpedBaKerKernel(stock.MaternKernel(), 2)
    model = perturb(NearestNeighborGP(x[:30], y[:30], GaussianLikelihood(), kernel, num_neighbors=30)).double().eval()
    with torch.no_grad():
        model(x[30:])  # fills the cache, which has no gradients
    covariance = kernel(x).to_dense() + model.likelihood.noise.detach() * torch.eye(len(x))
    expected = covariance[30:, :30] @ torch.linalg.solve(covariance[:30, :30], (y - model.mean_module(x))[:30])
    assert_close(*(torch.autograd.grad(mean.sum(), kernel.raw_displacement) for mean in (model(x[30:]).mean, expected)))


def test_float32_keeps_the_sites_of_rows_that_say_almost_nothing():
    x, signs = torch.randn(60, 2).double(), torch.randn(60).sign().double()
    covariance, precision = 4 * (-0.5 * torch.cdist(x, x) ** 2).exp(), torch.logspace(-6, 0, 60).double()[None]
    rest = (0 * signs, evidence_of(BernoulliLikelihood(), signs > 0), signs.abs(), Sites(precision, signs * precision))
    assert_close(*(propagate(each, *rest) for each in (covariance.float(), covariance)), rtol=1e-3, atol=1e-4)


@capped
@pytest.mark.parametrize("task", ["one target", "two targets", "known noise", "a stock kernel", "two", "three"])
def test_all_draws_at_once_give_what_one_at_a_time_does(task):
    rng = np.random.default_rng(0)
    x, new, is_classes = rng.normal(size=(40, 3)), rng.normal(size=(7, 3)), task in ("two", "three")
    y = {"two": x[:, 0] > 0, "three": x.argmax(1), "two targets": np.sin(3 * x[:, :2])}.get(task, np.sin(3 * x[:, 0]))
    options = {"kernel": stock.RBFKernel() if task == "a stock kernel" else None, "max_steps": 10, "random_state": 0}
    model = (BaKerGPClassifier if is_classes else BaKerGPRegressor)(**options)
    model.fit(x[:30], y[:30], **({"noise": 0.1} if task == "known noise" else {}))
    for _ in range(2):
        plain = model.freeze()(model.numeric_inputs(new))
        assert_allclose(model.predict_proba(new) if is_classes else model.predict(new, return_std=True), plain, 1e-7)
        assert is_classes or np.allclose(model.predict(new), plain[0], rtol=1e-7)
        assert isinstance(model._predictor.frozen, FrozenDense)
        model.partial_fit(x[30:], y[30:])


def test_stratified_draws_fill_every_interval_and_each_is_normal():
    noise = Bridge((500, 2)).stratified_draws(8, seed=0).flatten(1)
    assert ((8 * torch.special.ndtr(noise.double())).floor().sort(0).values == torch.arange(8)[:, None]).all()
    assert stats.kstest(noise[3], "norm").pvalue > 0.001
    assert abs(torch.corrcoef(noise[3].view(2, -1))[0, 1]) < 4 / 1000**0.5


def test_stratified_draws_lower_the_error_of_the_mixture():
    net, x = BaKerNet(2, 1, widths=(6,)), torch.randn(20, 2)
    bridges(net)[0].raw_scale.data.fill_(-3)  # nearly linear in the noise, where the variance falls to about 0.055
    with torch.no_grad():
        means = {
            stratified: torch.stack([freeze(net, num_draws=8, seed=s, stratified=stratified)(x)[0] for s in range(20)])
            for stratified in (False, True)
        }
    variances = {stratified: values.var(0) for stratified, values in means.items()}
    assert variances[True].sum() < variances[False].sum() / 4
    assert ((means[True] - means[False]).mean(0).abs() < 4 * (sum(variances.values()) / 20).sqrt()).all()


def test_a_neighbour_models_prediction_has_second_derivatives():
    x, y = toy(dtype=torch.float64)
    frozen = freeze(
        NearestNeighborGP(x[2:], y[2:], GaussianLikelihood(), stock.MaternKernel(), num_neighbors=2).double()
    )
    assert torch.autograd.gradcheck(frozen, x[:2].requires_grad_(), check_batched_grad=True)
    assert torch.autograd.gradgradcheck(frozen, x[:2].requires_grad_())


def test_float32_inputs_far_from_zero_keep_the_gradient():
    (x, y), gradients = toy(), []
    for dtype in (torch.float32, torch.float64):
        model = NearestNeighborGP((x + 1e5).to(dtype), y.to(dtype), GaussianLikelihood(), stock.MaternKernel()).to(
            dtype
        )
        VecchiaMarginalLogLikelihood(model.likelihood, model)().backward()
        gradients.append(model.covar_module.raw_lengthscale.grad.float())
    assert_close(*gradients, rtol=1e-3, atol=0)


@capped
def test_a_warped_kernel_that_takes_no_batch_still_predicts():
    class Unbatched(stock.Kernel):
        def forward(self, x1, x2, **_):
            return (-torch.cdist(x1.view(-1, 2), x2.view(-1, 2)).square()).exp()

    x, y = (part.double().numpy() for part in toy())
    model = BaKerGPRegressor(WarpedBaKerKernel(Unbatched(), 2), max_steps=3, kl_weight=1.0).fit(x, y)
    assert_allclose(model.predict(x[:5], return_std=True), model.freeze()(model.numeric_inputs(x[:5])), 1e-7)
