"""BaKerGP and DKLBNGP against a dense computation, and against one stock model for each draw."""

import copy
import io
import math
import pickle
from functools import partial

import pytest
import torch
from botorch import acquisition
from botorch.acquisition import qLowerBoundMaxValueEntropy, qMaxValueEntropy
from botorch.acquisition.active_learning import qNegIntegratedPosteriorVariance
from botorch.acquisition.multi_objective import qNoisyExpectedHypervolumeImprovement
from botorch.acquisition.objective import LinearMCObjective, ScalarizedPosteriorTransform
from botorch.acquisition.thompson_sampling import PathwiseThompsonSampling
from botorch.cross_validation import batch_cross_validation, gen_loo_cv_folds, loo_cv
from botorch.exceptions import UnsupportedError
from botorch.fit import fit_gpytorch_mll
from botorch.generation import MaxPosteriorSampling
from botorch.models import ModelListGP, SingleTaskGP, SingleTaskVariationalGP
from botorch.models.transforms import Log, Normalize
from botorch.optim import optimize_acqf
from botorch.optim.utils import sample_all_priors
from botorch.sampling import ListSampler, SobolQMCNormalSampler
from botorch.sampling.pathwise import draw_kernel_feature_paths, draw_matheron_paths
from gpytorch.kernels import RBFKernel, ScaleKernel
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.mlls import ExactMarginalLogLikelihood, SumMarginalLogLikelihood
from torch.testing import assert_close

from gpytorch_baker import botorch as baker_botorch
from gpytorch_baker import predict, redraw
from gpytorch_baker.botorch import DKLBNGP, BaKerGP
from gpytorch_baker.bridge import bridges
from gpytorch_baker.kernels import BaKerKernel, DeepBaKerKernel, ExpectedBaKerKernel
from gpytorch_baker.nn import BaKerLinear, BatchNormExtractor, collect_statistics
from gpytorch_baker.posteriors.batched import MAX_EAGER_SIZE

from ..cases.extensions import Ensemble, EnsembleMean, ScaledInputs
from ..helpers import assert_mean_near, our_warnings, single_draws, unchanged

pytestmark = single_draws

K = 3
BOUNDS = torch.tensor([[-5.0, 10.0], [5.0, 30.0]], dtype=torch.float64)
UNIT = torch.tensor([[0.0], [1.0]], dtype=torch.float64)


def points(*shape):
    return BOUNDS[0] + (BOUNDS[1] - BOUNDS[0]) * torch.rand(*shape, 2, dtype=torch.float64)


def objective(X, m=1):
    return 50 + 10 * torch.sin(X[..., :1] / 2 + X[..., 1:] * torch.arange(1, m + 1) / 10)


def build(m=1, batch=(), known=False, kernel=None, deep=False, **options):
    """A model with both transforms, whose draws differ clearly."""
    X = points(*batch, 9)
    Y = objective(X, m)
    options = {"input_transform": Normalize(2, bounds=BOUNDS), **options}
    Yvar = 0.5 + torch.rand_like(Y) if known else None
    if deep:
        extractor = BatchNormExtractor.mlp(2, num_features=2, widths=[6], num_draws=K)
        return DKLBNGP(X, Y, Yvar, extractor=extractor, **options), X, Y
    covar_module = kernel and kernel(torch.Size([*batch, m] if m > 1 else batch))
    model = BaKerGP(X, Y, Yvar, covar_module=covar_module, num_draws=K, **options)
    for name, parameter in model.named_parameters():
        if name.endswith(("displacement", "constant", "raw_copula")):
            parameter.data.normal_(0, 0.7)
        elif name.endswith("raw_scale"):
            parameter.data.fill_(-1.0)
        elif name.endswith("raw_noise"):
            parameter.data.uniform_(0.005, 0.02)
    return model, X, Y


def stock_models(model):
    """For each draw, a copy of the model that has only ``SingleTaskGP``'s methods."""
    copies = [copy.deepcopy(model.eval()) for _ in range(K)]
    for k, member in enumerate(copies):
        member.__class__ = OneDeepDraw if isinstance(model, DKLBNGP) else SingleTaskGP
        for bridge in bridges(member):
            bridge.noise = bridge.draw_set(K)[k]
        if isinstance(model, DKLBNGP):
            member.extractor.redraw(0, k)
    return copies


class OneDeepDraw(SingleTaskGP):
    forward = DKLBNGP.forward


def by_hand(model, X, Y, test_X, noise=None):
    """Means ``batch x K x m x q`` and covariances by the textbook formula, with the transforms written out."""
    n, m = Y.shape[-2:]
    center, spread = (value.unsqueeze(-1) for value in (Y[..., :9, :].mean(-2), Y[..., :9, :].std(-2)))
    unit = (torch.cat([X, test_X], -2) - BOUNDS[0]) / (BOUNDS[1] - BOUNDS[0])
    means, covariances = [], []
    for member in stock_models(model):
        z = member.extractor(unit) if isinstance(model, DKLBNGP) else unit
        joint = (
            member.covar_module(z.unsqueeze(-3) if m > 1 else z).to_dense().view(*Y.shape[:-2], m, *[z.size(-2)] * 2)
        )
        constant = member.mean_module.constant.view(center.shape)
        diagonal = member.likelihood.noise.view(*Y.shape[:-2], m, -1) if noise is None else noise
        inverse = torch.linalg.inv(joint[..., :n, :n] + diagonal.unsqueeze(-1) * torch.eye(n))
        weights = joint[..., n:, :n] @ inverse
        mean = constant + (weights @ ((Y.mT - center) / spread - constant).unsqueeze(-1)).squeeze(-1)
        means.append(center + spread * mean)
        covariances.append(spread.unsqueeze(-1) ** 2 * (joint[..., n:, n:] - weights @ joint[..., :n, n:]))
    return torch.stack(means, -3).detach(), torch.stack(covariances, -4).detach()


def assert_posterior(posterior, means, covariances):
    assert_close(posterior.mean, means.mT)
    assert_close(posterior.variance, covariances.diagonal(dim1=-1, dim2=-2).mT)
    blocks = torch.stack([torch.block_diag(*outputs) for outputs in covariances.flatten(0, -4)])
    assert_close(posterior.distribution.covariance_matrix.flatten(0, -3), blocks)


def fit(model, steps=100, **options):
    mll = ExactMarginalLogLikelihood(model.likelihood, model)
    return fit_gpytorch_mll(mll, optimizer_kwargs={"step_limit": steps}, **options)


def sampler(size=8):
    return SobolQMCNormalSampler(torch.Size([size]), seed=0)


CASES = {
    "default": {},
    "known noise": {"known": True},
    "outputs": {"m": K},  # sizes equal to K, so that mixing up two dimensions would not raise
    "batch": {"batch": (K,)},
    "everything": {"m": 2, "batch": (K,), "known": True},
    "features": {"kernel": lambda b: ScaleKernel(BaKerKernel(2, num_pairs=3, batch_shape=b), batch_shape=b)},
    "sum": {
        "m": 2,
        "kernel": lambda b: RBFKernel() + DeepBaKerKernel(1, widths=(4, 3), active_dims=[1], batch_shape=b),
    },
    "deep": {"deep": True},
    "deep outputs": {"deep": True, "m": K, "known": True},
}


def cases(*names):
    return pytest.mark.parametrize("case", [CASES[name] for name in names or CASES], ids=names or list(CASES))


@cases()
def test_the_posterior_of_each_draw(case):
    model, X, Y = build(**case)
    test_X = points(K, *X.shape[:-2], 4)
    with our_warnings() as messages:
        posterior = model.posterior(test_X)
    expected = [by_hand(model, X, Y, rows) for rows in test_X]
    means, covariances = map(torch.stack, zip(*expected, strict=True))
    assert messages == []
    assert model.batch_shape == (*X.shape[:-2], K)
    assert means.std(-3).mean() > 0.1
    assert_posterior(posterior, means, covariances)
    assert_close(model.posterior(test_X[0]).mean, posterior.mean[0])
    total = covariances.diagonal(dim1=-1, dim2=-2).mean(-3) + means.var(-3, correction=0)
    assert_close(posterior.mixture_variance, total.mT)


@cases("default", "outputs", "everything")
def test_observation_noise(case):
    model, X, Y = build(**case)
    test_X = points(K, *X.shape[:-2], 4)
    for noise in (True, torch.rand(*test_X.shape[:-1], Y.size(-1), dtype=torch.float64)):
        expected = [member.posterior(test_X, observation_noise=noise).variance for member in stock_models(model)]
        assert_close(model.posterior(test_X, observation_noise=noise).variance, torch.stack(expected, -3))


@cases("default", "everything")
def test_many_points(case):
    """Their covariance is deferred, and must behave as the dense one."""
    model, X, Y = build(**case)
    test_X = points(*X.shape[:-2], MAX_EAGER_SIZE + 1).requires_grad_()
    posterior, (means, covariances) = model.posterior(test_X), by_hand(model, X, Y, test_X)
    assert_posterior(posterior, means, covariances)
    single = model.posterior(test_X.movedim(-2, 0).unsqueeze(-2))
    assert_close(*(torch.autograd.grad(p.variance.sum(), test_X) for p in (posterior, single)))
    if Y.size(-1) == 1:
        operator, dense = posterior.distribution.lazy_covariance_matrix, covariances.squeeze(-3)
        assert_close(operator[1, :5].to_dense(), dense[1, :5])
        assert_close(
            operator.unsqueeze(1).expand(-1, 2, -1, -1).transpose(0, 1).to_dense(), dense.expand(2, -1, -1, -1)
        )
        assert MaxPosteriorSampling(model)(test_X.detach(), num_samples=2).shape == (K, 2, 2)


def test_chosen_outputs_and_other_transforms():
    model, test_X = build(m=3)[0], points(2, 4)
    full = model.posterior(test_X)
    for indices in ([1], [0, 2]):
        part = model.posterior(test_X, output_indices=indices)
        assert_close((part.mean, part.variance), (full.mean[..., indices], full.variance[..., indices]))
    weights = torch.tensor([1.0, -2.0, 0.5], dtype=torch.float64)
    scalar = model.posterior(test_X, posterior_transform=ScalarizedPosteriorTransform(weights))
    assert_close(scalar.mixture_mean.squeeze(-1), full.mixture_mean @ weights)

    model = build(outcome_transform=Log(), input_transform=Normalize(2))[0]
    expected = torch.stack([member.posterior(test_X).mean for member in stock_models(model)], -3)
    assert_close(model.posterior(test_X).mean, expected)


@cases("default", "known noise", "outputs", "everything", "deep")
def test_conditioning(case):
    model, X, Y = build(**case)
    new_X, test_X = points(*X.shape[:-2], 2), points(*X.shape[:-2], 4)
    new_Y = objective(new_X, Y.size(-1))
    given = {"noise": torch.full_like(new_Y[..., :1, :], 0.03)} if case.get("known") else {}
    before = model.posterior(test_X).mean
    updated = model
    for row in (slice(0, 1), slice(1, 2)):
        updated = updated.condition_on_observations(new_X[..., row, :], new_Y[..., row, :], **given)
    noise = None
    if given:
        noise = torch.cat([model.likelihood.noise.view_as(Y.mT), torch.full_like(new_Y.mT, 0.03)], -1)
    expected = by_hand(model, torch.cat([X, new_X], -2), torch.cat([Y, new_Y], -2), test_X, noise)
    assert_posterior(updated.posterior(test_X), *expected)
    assert_posterior(copy.deepcopy(updated).posterior(test_X), *expected)
    assert_close(model.posterior(test_X).mean, before)
    if not case.get("deep"):  # which would collect statistics from the new rows too
        assert_posterior(updated.train().posterior(test_X), *expected)


@cases("default", "deep")
def test_conditioning_each_draw_on_its_own_rows(case):
    model, X, Y = build(**case)
    new_X, test_X = points(K, 2), points(4)
    noise = torch.full((K, 2, 1), 0.3, dtype=torch.float64)
    posterior = model.condition_on_observations(new_X, objective(new_X), noise=noise).posterior(test_X)
    noise = torch.cat([model.likelihood.noise.expand(9), noise[0, :, 0]])
    for k, rows in enumerate(new_X):
        means, _ = by_hand(model, torch.cat([X, rows]), torch.cat([Y, objective(rows)]), test_X, noise)
        assert_close(posterior.mean[k], means[k].mT)


def log_mean(values, dim):
    return values.logsumexp(dim) - math.log(K)


def first_output(model):
    weights = torch.eye(model.num_outputs, dtype=torch.float64)[0]
    return {"posterior_transform": ScalarizedPosteriorTransform(weights)} if len(weights) > 1 else {}


BASELINE = BOUNDS.mean(0) + torch.tensor([[0.0, 0.0], [-3.0, 4.0], [2.0, -7.0]])
ACQUISITIONS = {
    "LogEI": (lambda m: acquisition.LogExpectedImprovement(m, 55.0, **first_output(m)), 1, log_mean),
    "qLogNEI": (
        lambda m: acquisition.qLogNoisyExpectedImprovement(
            m, BASELINE, sampler(), prune_baseline=False, **first_output(m)
        ),
        2,
        log_mean,
    ),
    "KG": (lambda m: acquisition.qKnowledgeGradient(m, K, sampler(K), **first_output(m)), 2 + K, torch.mean),
}


@cases("default", "known noise", "outputs", "features", "deep")
@pytest.mark.parametrize("name", ACQUISITIONS)
def test_an_acquisition_function_averages_those_of_the_draws(name, case):
    make, q, average = ACQUISITIONS[name]
    model, X = build(**case)[0], points(K, q).requires_grad_()
    value = make(model)(X)
    expected = average(torch.stack([make(member)(X) for member in stock_models(model)]), 0)
    assert_close(value, expected, rtol=1e-5, atol=1e-5)
    assert_close(*(torch.autograd.grad(v.sum(), X) for v in (value, expected)), rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore:qNoisyExpectedHyper")  # its log form would compile a C++ extension first
def test_more_acquisition_functions():
    weights = torch.tensor([1.0, 2.0], dtype=torch.float64)
    for m, make, average in [
        (1, lambda model: qNegIntegratedPosteriorVariance(model, BASELINE), torch.mean),
        (2, lambda model: qNoisyExpectedHypervolumeImprovement(model, [30, 30], BASELINE, sampler()), torch.mean),
        (
            2,
            lambda model: acquisition.qLogExpectedImprovement(model, 150, sampler(), LinearMCObjective(weights)),
            log_mean,
        ),
    ]:
        model, X = build(m)[0], points(K, 2)
        expected = average(torch.stack([make(member)(X) for member in stock_models(model)]), 0)
        assert_close(make(model)(X), expected, rtol=1e-5, atol=1e-5)


def peak(n=16):
    X = torch.linspace(0, 1, n, dtype=torch.float64).unsqueeze(-1)
    return X, 20 - 100 * (X - 0.3).square() + 0.02 * torch.randn_like(X)


@pytest.mark.parametrize("model_class", [BaKerGP, DKLBNGP])
def test_fit_and_optimize(model_class):
    X, Y = peak()
    model = model_class(X, Y)
    with our_warnings() as messages:
        assert not fit(model).training
        best, _ = optimize_acqf(acquisition.LogExpectedImprovement(model, Y.max()), UNIT, 1, 2, 32)
    assert messages == []
    assert abs(best.item() - 0.3) < 0.1
    if model_class is BaKerGP:
        options = {"maxiter": 10, "num_inner_restarts": 2, "raw_inner_samples": 16}
        for make in (
            partial(acquisition.qLogNoisyExpectedImprovement, model, X),
            partial(PathwiseThompsonSampling, model),
        ):
            best, _ = optimize_acqf(make(), UNIT, 2, 2, 32, {"maxiter": 10})
            assert (best - 0.3).abs().min() < 0.1
        gradient = acquisition.qKnowledgeGradient(model, num_fantasies=4)
        _, value = optimize_acqf(gradient, UNIT, 1, 2, 8, options)
        exact = gradient.evaluate(X[5:6], bounds=UNIT, num_restarts=2, raw_samples=8, options=options)
        assert [value.item(), exact.item()] == pytest.approx([20, 20], abs=0.5)


def test_the_fit_reaches_that_of_l_bfgs_where_nothing_is_random():
    X = torch.rand(25, 2, dtype=torch.float64)
    Y = torch.sin(6 * X[:, :1]) + X[:, 1:] + 0.05 * torch.randn(25, 1)
    stock = SingleTaskGP(X, Y)
    ours = BaKerGP(X, Y, covar_module=copy.deepcopy(stock.covar_module))
    mlls = fit_gpytorch_mll(ExactMarginalLogLikelihood(stock.likelihood, stock)), fit(ours)
    values = [mll.train()(mll.model(X), mll.model.train_targets).item() for mll in mlls]
    assert values[1] == pytest.approx(values[0], abs=0.01)


def test_the_warp_learns_a_step():
    X, test_X = torch.rand(40, 1, dtype=torch.float64), torch.rand(200, 1, 1, dtype=torch.float64)
    Y, truth = (X > 0.5) + 0.05 * torch.randn_like(X), (test_X > 0.5).double()
    ours = BaKerGP(X, Y)
    stock = SingleTaskGP(X, Y, covar_module=copy.deepcopy(ours.covar_module.base_kernel))
    fit_gpytorch_mll(ExactMarginalLogLikelihood(stock.likelihood, stock))
    fit(ours)
    means = stock.posterior(test_X).mean, ours.posterior(test_X).mixture_mean
    stock_error, our_error = ((mean - truth).abs().mean() for mean in means)
    assert our_error < 0.8 * stock_error


def test_cross_validation():
    X, Y = peak(8)
    Y = torch.cat([Y, -Y], -1)
    folds = gen_loo_cv_folds(X, Y)
    results = batch_cross_validation(
        BaKerGP, ExactMarginalLogLikelihood, folds, {"optimizer_kwargs": {"step_limit": 40}}
    )
    assert results.posterior.mean.shape == (8, 16, 1, 2)
    assert (results.posterior.mixture_mean - results.observed_Y)[1:-1].abs().max() < 0.2 * Y[:, 0].std()
    for m in (1, 2):  # it would see one draw only
        with pytest.raises((UnsupportedError, IndexError)):
            loo_cv(build(m)[0].eval())


@cases("default", "known noise", "outputs", "deep")
def test_leaving_one_out_equals_a_model_without_that_row(case):
    model, _, Y = build(**case)
    noisy, latent = (baker_botorch.loo_cv(model, observation_noise) for observation_noise in (True, False))
    assert_close(noisy.observed_Y, Y[:, None, None].expand(-1, K, -1, -1))
    for k, member in enumerate(stock_models(model)):
        for ours, expected in ((noisy, loo_cv(member)), (latent, loo_cv(member, observation_noise=False))):
            assert_close(ours.posterior.mean[:, k], expected.posterior.mean)
            assert_close(ours.posterior.variance[:, k], expected.posterior.variance)


@pytest.mark.parametrize("indices", [[1], [2, 0]])
@pytest.mark.parametrize(
    "options", [{"known": True, "batch": (3,)}, {"heteroskedastic": True, "amplitude": True}, {"deep": True}]
)
def test_a_subset_of_the_outputs(indices, options):
    model, X, _ = build(m=3, **options)
    for bridge in bridges(model):
        bridge.raw_scale.data.fill_(-30)  # the subset has other draws
    subset, new = model.eval().subset_output(indices), X + 0.5
    for name in ("mean", "variance"):
        expected = getattr(model.posterior(new, observation_noise=True), name)[..., indices]
        assert_close(getattr(subset.posterior(new, observation_noise=True), name), expected)
    fit(subset, 2)
    assert subset.posterior(new).mean.size(-1) == len(indices) and model.num_outputs == 3


def test_max_value_entropy_search():
    model, X, _ = build()
    matched, new = model.moment_matched(), points(4)
    mixture = model.posterior(new, observation_noise=True)
    posterior = matched.posterior(new, observation_noise=True)
    assert_close(posterior.mean, mixture.mixture_mean)
    assert_close(posterior.distribution.covariance_matrix, mixture.mixture_covariance_matrix.to_dense())

    for bridge in bridges(model):
        bridge.raw_scale.data.fill_(-30)  # so that BoTorch's own model is the answer
    candidates, new = points(50), new.unsqueeze(-2)
    for kind, pending in [(qMaxValueEntropy, None), (qMaxValueEntropy, X[:2] + 1), (qLowerBoundMaxValueEntropy, None)]:
        values = []
        for each in (matched, stock_models(model)[0]):
            torch.manual_seed(0)
            values.append(kind(each, candidates, X_pending=pending, train_inputs=X)(new))
        assert_close(*values, atol=1e-5, rtol=1e-4)
    for kind in (qMaxValueEntropy, qLowerBoundMaxValueEntropy):
        options = {"num_restarts": 1, "raw_samples": 4, "options": {"maxiter": 2}, "sequential": True}
        assert optimize_acqf(kind(matched, candidates), BOUNDS, 2, **options)[0].shape == (2, 2)


@pytest.mark.parametrize("m", [1, 2])
def test_noise_that_varies_is_in_the_posterior_and_in_fantasies(m):
    model, X, _ = build(m, heteroskedastic=True, amplitude=True)
    new, members = points(4), stock_models(model)
    noisy, latent = model.posterior(new, observation_noise=True), model.posterior(new)
    for k, member in enumerate(members):
        expected = member.posterior(new, observation_noise=True)
        assert_close((noisy.mean[k], noisy.variance[k]), (expected.mean, expected.variance))
    noise = noisy.variance - latent.variance
    assert noise.std(0).min() > 0 and noise.std(1).min() > 0
    expected = (1 / latent.variance[:, 0] + 1 / noise[:, 0]) ** -1
    assert_close(model.fantasize(new[:1], sampler()).posterior(new[:1]).variance[0, :, 0], expected)
    given = model.condition_on_observations(new[:1], objective(new[:1], m))
    assert_close(given.posterior(new[:1]).variance[:, 0], expected)
    assert fit(given, 2).model.train_targets.shape == (*[m] * (m > 1), 10)
    assert draw_matheron_paths(model, torch.Size([2]))(X).size(-1) == 9


def test_it_learns_where_the_noise_is():
    X = torch.rand(80, 1, dtype=torch.float64)
    model = BaKerGP(X, (6 * X).sin() + 0.05 * 10**X * torch.randn_like(X), heteroskedastic=True)
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    ends = torch.tensor([[0.1], [0.9]], dtype=torch.float64)
    noise = model.posterior(ends, observation_noise=True).mixture_variance - model.posterior(ends).mixture_variance
    assert (noise.sqrt() / (0.05 * 10**ends)).log().abs().max() < 0.7
    for each in (acquisition.qLogNoisyExpectedImprovement(model, X), acquisition.qKnowledgeGradient(model, 2)):
        rows = torch.rand(2, 3, 1, dtype=torch.float64, requires_grad=True)
        assert torch.autograd.grad(each(rows).sum(), rows)[0].isfinite().all()


def test_a_model_list():
    models, X = [build()[0], build(deep=True)[0]], points(2, 4)
    both = ModelListGP(*models)
    fit_gpytorch_mll(SumMarginalLogLikelihood(both.likelihood, both), optimizer_kwargs={"step_limit": 2})
    assert_close(both.posterior(X).mixture_mean, torch.cat([m.posterior(X).mixture_mean for m in models], -1))
    fantasy = both.fantasize(X, ListSampler(sampler(), sampler()), evaluation_mask=torch.tensor([[True, False]] * 4))
    assert [member.train_targets.shape for member in fantasy.models] == [(8, 2, K, 13), (8, 2, K, 9)]


@cases("default", "everything", "features", "deep outputs")
def test_paths_have_the_moments_of_each_draw(case):
    """Random Fourier features of the base kernel are shared by a call's paths, so each call is one sample."""
    model, _, Y = build(**case)
    test_X, means, variances = points(2), [], []
    posterior = model.posterior(test_X)
    for _ in range(12):
        values = draw_matheron_paths(model, torch.Size([64]))(test_X)
        values = values.mT if Y.size(-1) > 1 else values.unsqueeze(-1)
        assert values.shape == (64, *posterior.mean.shape)
        means.append((values - posterior.mean) / posterior.variance.sqrt())
        variances.append(means[-1].square().mean(0))
    assert_mean_near(torch.cat(means), 0)
    assert_mean_near(torch.stack(variances).flatten(1).mean(1), 1)


def test_paths_outlive_the_model():
    model, X = build(m=2)[0], points(4)
    paths = draw_matheron_paths(model, torch.Size([2]))
    before = paths(X)
    fit(model, 2)
    assert_close(paths(X), before)
    assert_close(pickle.loads(pickle.dumps(paths))(X), before)
    objective = LinearMCObjective(torch.ones(2, dtype=torch.float64))
    assert PathwiseThompsonSampling(model, objective)(points(5, 2)).shape == (5,)
    with pytest.raises(UnsupportedError, match="Leave them out"):
        draw_matheron_paths(model, torch.Size([2]), partial(draw_kernel_feature_paths, num_features=8))


@cases("default", "outputs", "deep")
def test_saving_and_copying(case):
    model = build(**case)[0]
    fit(model, 3)
    test_X, file = points(4), io.BytesIO()
    expected = model.posterior(test_X)
    torch.save(model.state_dict(), file)
    torch.manual_seed(0)
    fresh = build(**case)[0]
    redraw(fresh)
    assert not torch.allclose(fresh.posterior(test_X).mean, expected.mean)
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for other in (fresh, copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model.train()):
        posterior = other.posterior(test_X)
        assert_close((posterior.mean, posterior.variance), (expected.mean, expected.variance))


def test_the_draws_follow_the_model():
    model, test_X = build()[0], points(4)
    with torch.inference_mode(), unchanged(model):
        before = model.posterior(test_X).mean
    torch.autograd.grad(model.posterior(test_X.requires_grad_()).mean.sum(), test_X)
    for change in (
        redraw,
        lambda m: m.set_train_data(targets=-m.train_targets),
        lambda m: fit(m, 1),
        sample_all_priors,
    ):
        change(model.train() if change is sample_all_priors else model)
        after = model.posterior(test_X).mean
        assert not torch.allclose(after, before)
        before = after
    assert_close(model.float().posterior(test_X.float()).mean, before.float(), rtol=1e-3, atol=1e-3)


def test_an_acquisition_function_factorizes_once():
    model = build()[0]
    factorizations = model.conditional()
    acquisition.LogExpectedImprovement(model, 55.0)(points(2, 1))
    assert model.conditional() is factorizations


def test_a_given_kernel_is_started_from_the_transformed_data_once():
    model, X, Y = build(kernel=lambda _: ScaleKernel(ExpectedBaKerKernel(2)))
    assert_close(model.covar_module.base_kernel.center[0], Normalize(2, bounds=BOUNDS)(X).mean(0))
    with unchanged(model.covar_module):
        BaKerGP(X, Y, covar_module=model.covar_module)


def test_collecting_statistics_by_hand_applies_the_input_transform():
    model, X, _ = build(deep=True)
    with unchanged(model.eval()):
        collect_statistics(model, X, batch_size=4)


def test_no_data_yet():
    empty = torch.empty(0, 1, dtype=torch.float64)
    posterior = BaKerGP(empty, empty, outcome_transform=None).posterior(UNIT)
    assert_close(posterior.mixture_variance, torch.ones_like(UNIT))


def assert_is_the_mixture_of(model, members, X):
    posterior = model.posterior(X, observation_noise=True)
    each = [member.posterior(X, observation_noise=True) for member in members]
    expected = [torch.stack([getattr(one, name) for one in each], -3) for name in ("mean", "variance")]
    assert_close([posterior.mean, posterior.variance], expected, atol=1e-5, rtol=1e-5)
    assert not torch.allclose(each[0].mean, each[1].mean)


@pytest.mark.parametrize("m", [1, 2])
@pytest.mark.parametrize("part", ["mean", "kernel", "kernel beside a bridge"])
def test_a_users_random_module_gives_each_draw_its_own_member(part, m):
    def kernel(batch_shape):
        scaled = ScaledInputs(RBFKernel(batch_shape=batch_shape))
        return scaled + BaKerKernel(2, num_pairs=3, batch_shape=batch_shape) if "bridge" in part else scaled

    model, X, Y = build(m, **({"mean_module": EnsembleMean()} if part == "mean" else {"kernel": kernel}))
    members = stock_models(model)
    for k, member in enumerate(members):
        next(module for module in member.modules() if isinstance(module, Ensemble)).member = k
    for shape in ((4,), (5, 2), (MAX_EAGER_SIZE + 1,)):
        assert_is_the_mixture_of(model, members, points(*shape))
    assert model.condition_on_observations(X[:2] + 0.1, Y[:2]).posterior(X).mean.shape == (K, 9, m)
    if part != "mean":
        with pytest.raises(UnsupportedError, match="Sample the model's posterior"):
            draw_matheron_paths(model, torch.Size([2]))


def test_a_fit_trains_every_member_of_a_users_random_module():
    model, X, _ = build(mean_module=EnsembleMean())
    before = model.mean_module.ensemble.values.detach().clone()
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model), optimizer_kwargs={"step_limit": 6})
    assert (model.mean_module.ensemble.values != before).all()
    assert draw_matheron_paths(model, torch.Size([2]))(X).shape == (2, K, 9)


def test_baker_layers_in_the_extractor():
    X, layers = points(9), torch.nn.Sequential(BaKerLinear(2, 4), torch.nn.BatchNorm1d(4))
    extractor = BatchNormExtractor(layers, num_features=4, num_draws=K)
    model = DKLBNGP(X, objective(X), input_transform=Normalize(2), extractor=extractor)
    assert_is_the_mixture_of(model, stock_models(model), points(5, 2))


def test_errors():
    model, X, Y = build(known=True)
    noisy = GaussianLikelihood()
    noisy.layer = BaKerLinear(2, 4)
    for call, error, message in [
        (lambda: predict(model, X), ValueError, "posterior"),
        (lambda: model.posterior(X.float()), TypeError, "dtype"),
        (lambda: model.posterior(X * math.nan), ValueError, "NaN"),
        (lambda: model.condition_on_observations(X, Y), ValueError, "noise="),
        (lambda: model.condition_on_observations(X, Y[:2], noise=Y), ValueError, "a row for each input"),
        (lambda: model.condition_on_observations(points(2, 9), Y, noise=Y), ValueError, "unsqueeze"),
        (lambda: model.get_fantasy_model(X, Y), NotImplementedError, "one draw"),
        (lambda: build(m=2)[0].subset_output([2]), ValueError, "some of the 2 outputs"),
        (lambda: build(m=2)[0].moment_matched(), ValueError, "subset_output"),
        (lambda: build(known=True, heteroskedastic=True), ValueError, "learns the noise"),
        (lambda: build(m=2, kernel=lambda _: BaKerKernel(2)), ValueError, r"batch_shape=\[2\]"),
        (lambda: build(batch=(2,), deep=True), ValueError, "share the network"),
        (lambda: BaKerGP(X, Y, input_transform=Normalize(2), num_draws=0), ValueError, "num_draws"),
        (lambda: BaKerGP(X, Y, likelihood=noisy, input_transform=Normalize(2)), ValueError, "other random modules"),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_the_mixtures_variance_far_from_zero():
    X = torch.rand(12, 2)
    posterior = BaKerGP(X, X.sum(-1, keepdim=True).sin() + 5000, num_draws=K).posterior(torch.rand(20, 2))
    expected = posterior.variance.double().mean(0) + posterior.mean.double().var(0, correction=0)
    assert_close(posterior.mixture_variance.double(), expected, rtol=1e-3, atol=1e-6)


def test_the_posterior_follows_a_change_in_eval_mode():
    (model, _, _), test_X = build(), points(4)
    before = model.posterior(test_X).mean
    model.covar_module.base_kernel.lengthscale = 0.1
    assert not torch.allclose(model.posterior(test_X).mean, before)
    assert_close(model.posterior(test_X).mean, copy.deepcopy(model).posterior(test_X).mean)


def test_predict_refuses_transforms_at_any_depth():
    X = points(9)
    for model in (
        SingleTaskVariationalGP(X, objective(X), input_transform=Normalize(2)),
        ModelListGP(SingleTaskGP(X, objective(X))),
        torch.nn.Sequential(SingleTaskGP(X, objective(X))),
    ):
        with pytest.raises(ValueError, match="BoTorch transforms"):
            predict(model, X)
