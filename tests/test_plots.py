"""The numbers that the plots draw, against closed forms, SciPy, scikit-learn and statsmodels."""

import importlib
import sys

import gpytorch
import numpy as np
import pytest
import torch
from gpytorch.kernels import MultitaskKernel, RBFKernel, ScaleKernel
from matplotlib import pyplot as plt
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.calibration import calibration_curve
from statsmodels.stats.proportion import proportion_confint

from gpytorch_baker import predict, redraw
from gpytorch_baker.copulas import ClaytonCopula, Copula, GaussianCopula, IndependenceCopula
from gpytorch_baker.estimators import BaKerGPRegressor
from gpytorch_baker.kernels import (
    BaKerKernel,
    DeepBaKerKernel,
    ExpectedBaKerKernel,
    ModulatedBaKerKernel,
    WarpedBaKerKernel,
)
from gpytorch_baker.likelihoods import HeteroskedasticLikelihood
from gpytorch_baker.models import DKLBN, ExactDKLBN
from gpytorch_baker.nn import BaKerNet, BatchNormExtractor, collect_statistics
from gpytorch_baker.plots import (
    plot_copula,
    plot_covariance,
    plot_field,
    plot_frequencies,
    plot_prediction,
    plot_reliability,
)
from gpytorch_baker.variational import CopulaIndependentMultitaskVariationalStrategy

from .helpers import SVGP, Exact, assert_mean_near, fit, our_warnings, perturb, toy, unchanged

pytestmark = pytest.mark.filterwarnings("error::gpytorch_baker.settings.BaKerWarning")


@pytest.fixture
def ax():
    return Figure().subplots()


def cells(ax):
    """The centres of a mesh's cells along each axis, and their values."""
    mesh = ax.collections[0]
    corners = np.asarray(mesh.get_coordinates())
    centres = (corners[1:, 1:] + corners[:-1, :-1]) / 2
    return centres[..., 0], centres[..., 1], np.asarray(mesh.get_array())


def edges_of(band, x):
    vertices = band.get_paths()[0].vertices
    heights = [vertices[vertices[:, 0] == value, 1] for value in x]
    return np.array([[h.min(), h.max()] for h in heights]).T


def small_prediction(num_outputs=1):
    return predict(BaKerNet(1, num_outputs, widths=(4,)), torch.randn(5, 1), num_draws=3)


@pytest.mark.parametrize(
    "plot",
    [
        lambda **ax: plot_prediction(small_prediction(), range(5), **ax),
        lambda **ax: plot_covariance(BaKerKernel(2), torch.randn(5, 2), num_draws=2, **ax),
        lambda **ax: plot_frequencies(BaKerKernel(1, num_pairs=2), **ax),
        lambda **ax: plot_copula(IndependenceCopula(), **ax),
        lambda **ax: plot_reliability([[0.3, 0.7]], [1], **ax),
    ],
    ids=["prediction", "covariance", "frequencies", "copula", "reliability"],
)
def test_each_draws_on_the_given_axes_or_on_a_new_figure(plot, ax):
    plt.switch_backend("agg")
    plt.close("all")
    assert plot(ax=ax) is ax and ax.has_data() and not plt.get_fignums()
    new = plot()
    new.figure.canvas.draw()
    assert new is plt.gca() and new.has_data()
    plt.close("all")
    with pytest.raises(TypeError, match="one matplotlib Axes"):
        plot(ax=np.array([ax, ax]))


def test_without_matplotlib_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.delitem(sys.modules, "gpytorch_baker.plots")
    with pytest.raises(ModuleNotFoundError, match=r"needs matplotlib.*pip install .*\[plots\]"):
        importlib.import_module("gpytorch_baker.plots")


def test_the_bands_are_the_two_parts_of_the_variance(ax):
    model, x = Exact(*toy(10, 1), BaKerKernel(1, num_pairs=4)), 3 * torch.randn(9, 1)
    prediction = predict(model, x, num_draws=6)
    plot_prediction(prediction, x, observed=True, ax=ax)

    order = x[:, 0].argsort()
    means, variances = prediction.draw_means[:, order].numpy(), prediction.draw_variances[:, order].numpy()
    mean, inner, outer = means.mean(0), 2 * variances.mean(0) ** 0.5, 2 * (variances.mean(0) + means.var(0)) ** 0.5
    assert (outer - inner).min() > 1e-4
    assert_allclose(ax.lines[0].get_data(), [x[order, 0], mean], atol=1e-5)
    for band, ends in zip(ax.collections, [(-inner, inner), (inner, outer), (-outer, -inner)], strict=True):
        assert_allclose(edges_of(band, ax.lines[0].get_xdata()), mean + ends, atol=1e-5)
    observations = stats.norm(means, (variances + model.likelihood.noise.item()) ** 0.5)
    for line, level in zip(ax.lines[1:], (0.025, 0.975), strict=True):
        assert_allclose(observations.cdf(line.get_ydata()).mean(0), level, atol=1e-5)


def test_one_of_several_outputs(ax):
    prediction = small_prediction(3)
    plot_prediction(prediction, np.arange(5), output=2, ax=ax)
    assert_allclose(ax.lines[0].get_ydata(), prediction.mean[:, 2])


def test_the_covariance_tends_to_the_closed_form():
    kernel, expected = perturb(BaKerKernel(1, num_pairs=3, initial_scale=0.8)), ExpectedBaKerKernel(1, num_pairs=3)
    for target, source in zip(expected.parameters(), kernel.parameters(), strict=True):
        target.data.copy_(source)
    x = torch.linspace(-2, 2, 5)
    truth = expected(x).to_dense().detach()
    plots = [plot_covariance(kernel, x.flip(0), num_draws=20, seed=seed, ax=Figure().subplots()) for seed in range(30)]
    matrices = torch.tensor(np.stack([cells(ax)[2] for ax in plots]))
    assert_mean_near(matrices, truth, slack=1e-6)
    assert matrices.std(0).max() < 0.5 / 20**0.5 * 1.5  # an average of 20 draws, not one
    assert_allclose(cells(plots[0])[0][0], x)
    assert_allclose(cells(plot_covariance(expected, x, ax=Figure().subplots()))[2], truth, atol=1e-6)


@pytest.mark.parametrize("is_exact", [True, False])
def test_a_gp_gives_its_prior_with_its_scale(is_exact, ax):
    kernel, x = ScaleKernel(RBFKernel()), torch.randn(6, 2)
    kernel.outputscale, kernel.base_kernel.lengthscale = 3.0, 1.0
    plot_covariance(Exact(*toy(), kernel) if is_exact else SVGP(torch.randn(4, 2), kernel), x, ax=ax)
    assert_allclose(cells(ax)[2], 3 * (-0.5 * torch.cdist(x, x).square()).exp(), atol=1e-5)


@pytest.mark.parametrize("is_exact", [True, False])
def test_batch_norm_draws_count_once_each_and_so_does_a_mean_that_they_move(is_exact, ax):
    images, extractor = torch.randn(40, 1, 4, 4), BatchNormExtractor.conv((1, 4, 4), num_features=2, num_draws=3)
    parts = {"kernel": gpytorch.kernels.LinearKernel(), "mean": gpytorch.means.LinearMean(2)}
    parts["kernel"].variance = 1.0
    likelihood = gpytorch.likelihoods.GaussianLikelihood()
    model = (
        ExactDKLBN(images, torch.randn(40), likelihood, extractor, **parts) if is_exact else DKLBN(extractor, **parts)
    )
    model, images = model.double(), images.double()
    collect_statistics(model, images, batch_size=4)
    plot_covariance(model, images[:5], ax=ax)

    features = []
    with our_warnings():  # of single draws
        for _ in range(3):
            redraw(extractor.eval())
            features.append(extractor(images[:5]).detach().numpy())
    spread = np.cov([f @ parts["mean"].weights.detach().numpy()[:, 0] for f in features], rowvar=False, bias=True)
    assert spread.max() > 1e-3
    assert_allclose(cells(ax)[2], np.mean([f @ f.T for f in features], 0) + spread, atol=1e-5)


@pytest.mark.parametrize("kind", ["kernel", "exact", "variational"])
def test_several_outputs_get_a_block_each(kind, ax):
    x, base = torch.linspace(0, 2, 3), RBFKernel()
    if kind == "variational":
        kernel, tasks = ScaleKernel(base, batch_shape=torch.Size([2])), torch.diag(torch.tensor([1.0, 4.0]))
        kernel.outputscale = tasks.diag()
        wrap = lambda strategy: CopulaIndependentMultitaskVariationalStrategy(strategy, 2)  # noqa: E731
        model = SVGP(torch.randn(4, 1), kernel, batch_shape=[2], wrap=wrap)
        model.mean_module = gpytorch.means.ConstantMean(batch_shape=torch.Size([2]))
    else:
        model = MultitaskKernel(base, 2)
        tasks = model.task_covar_module.covar_matrix.to_dense().detach()
    if kind == "exact":
        mean = gpytorch.means.MultitaskMean(gpytorch.means.ZeroMean(), 2)
        model = Exact(x, torch.randn(3, 2), model, gpytorch.likelihoods.MultitaskGaussianLikelihood(2), mean)
    plot_covariance(model, x, ax=ax)
    assert_allclose(cells(ax)[2], np.kron(tasks, base(x).to_dense().detach()), atol=1e-5)


def test_plotting_leaves_no_trace_on_training():
    def run(look):
        torch.manual_seed(0)
        model = fit(
            Exact(*toy(), ScaleKernel(BaKerKernel(2, num_pairs=4))), 2
        ).train()  # all constraints share a Softplus
        if look:
            with unchanged(model):
                plot_covariance(model, model.train_inputs[0], num_draws=3, ax=Figure().subplots())
                plot_frequencies(model, ax=Figure().subplots())
                plot_copula(model.covar_module.base_kernel.copula, index=(0, 0), ax=Figure().subplots())
        assert all(module.training for module in model.modules())
        return dict(fit(model, 2).state_dict()), torch.get_rng_state()

    torch.testing.assert_close(run(True), run(False), rtol=0, atol=0)


def test_the_frequencies_follow_each_pair_in_the_units_of_the_inputs(ax):
    kernel = BaKerKernel(2, num_pairs=2, copula=GaussianCopula(torch.tensor([[0.0, -0.8], [0.0, 0.5]])))
    kernel.lengthscale = torch.tensor([1.0, 0.25])
    kernel.raw_amplitudes.data = torch.tensor([0.75, 0.25]).log()
    dots = plot_frequencies(ScaleKernel(kernel), column=1, num_samples=2000, ax=ax).collections[0]
    points, shares = torch.tensor(np.asarray(dots.get_offsets())), np.asarray(dots.get_array())
    for pair, (share, rho) in enumerate([(0.75, -0.8), (0.25, 0.5)]):
        own = points[np.isclose(shares, share)]
        scores = (own - 4 * kernel.bridge.loc[:, pair, 1].detach()) / (4 * 0.3)
        assert len(own) == 2000
        assert_mean_near(scores, 0)
        assert_mean_near(scores[:, :, None] * scores[:, None], torch.tensor([[1, rho], [rho, 1]]))


class Lopsided(Copula):
    """Not symmetric in u and v, so a transposed picture shows."""

    def cdf(self, value):
        u, v = value.unbind(-1)
        return u * v + 0.9 * u**2 * (1 - u) * v * (1 - v)


def test_the_density_of_a_copula(ax):
    u, v, density = cells(plot_copula(Lopsided(torch.zeros(())), ax=ax))
    assert_allclose(density, 1 + 0.9 * (2 * u - 3 * u**2) * (1 - 2 * v), atol=1e-6)


@pytest.mark.parametrize(("index", "t"), [((0, 1), 2.0), ((1, 0), -0.4)])
def test_a_member_of_a_batch_of_copulas(index, t, ax):
    copula = ClaytonCopula(torch.tensor([[0.5, 2.0], [-0.4, 1.0]], dtype=torch.float64, requires_grad=True))
    u, v, density = cells(plot_copula(copula, index=index, ax=ax))
    expected = (1 + t) * (u * v) ** (-1 - t) * (u**-t + v**-t - 1).clip(0) ** (-2 - 1 / t)
    assert_allclose(density, expected, atol=1e-5, rtol=1e-6)


def test_the_gaussian_copula_on_normal_scores_is_the_bivariate_normal(ax):
    first, second, density = cells(plot_copula(GaussianCopula(torch.tensor([[0.6]])), scores=True, ax=ax))
    normal = stats.multivariate_normal(cov=[[1, 0.6], [0.6, 1]])
    assert_allclose(density, normal.pdf(np.stack([first, second], -1)), rtol=1e-5)


def test_the_reliability_diagram(ax):
    probs = (2 * torch.randn(300, 3, dtype=torch.float64)).softmax(-1)
    probs[0] = torch.tensor([0.0, 1.0, 0.0])
    labels = torch.multinomial(probs.sqrt(), 1)[:, 0]
    line, _, (bars,) = plot_reliability(probs, labels, num_bins=8, label="GP", ax=ax).containers[0]

    confidences, is_right = probs.amax(-1).numpy(), (probs.argmax(-1) == labels).numpy()
    accuracy, confidence = calibration_curve(is_right, confidences, n_bins=8)
    counts = np.histogram(confidences, 8, (0, 1))[0][2:]  # three classes leave the lowest bins empty
    assert_allclose(line.get_xydata().T, [confidence, accuracy])
    expected = proportion_confint((accuracy * counts).round(), counts, method="beta")
    assert_allclose(np.array(bars.get_segments())[..., 1].T, expected, atol=1e-8)
    assert ax.get_legend_handles_labels()[1] == [f"GP, ECE {counts @ abs(accuracy - confidence) / 300:.3f}"]


def batched():
    return BaKerKernel(1, batch_shape=[2])


@pytest.mark.parametrize(
    ("plot", "error", "match"),
    [
        (lambda: plot_prediction(torch.zeros(5), range(5)), TypeError, "Expected the Prediction"),
        (lambda: plot_prediction(small_prediction(), range(4)), ValueError, "one coordinate for each row"),
        (lambda: plot_prediction(small_prediction(), torch.zeros(5, 2)), ValueError, r"x\[:, 0\]"),
        (lambda: plot_prediction(small_prediction(), [0, 1, 2, 3, np.nan]), ValueError, "x has NaN"),
        (lambda: plot_prediction(small_prediction(), range(5), output=1), ValueError, "has one output"),
        (lambda: plot_prediction(small_prediction(2), range(5)), ValueError, "Choose one with output="),
        (lambda: plot_prediction(small_prediction(2), range(5), output=2), ValueError, "from 0 to 1"),
        (lambda: plot_prediction(small_prediction(), range(5), observed=True), ValueError, "needs a likelihood"),
        (lambda: plot_covariance(BaKerNet(1, 1, widths=(2,)), torch.zeros(3, 1)), TypeError, "kernel, ExactGP"),
        (lambda: plot_covariance(BaKerKernel(1), np.zeros(3)), TypeError, "must be a tensor"),
        (lambda: plot_covariance(BaKerKernel(2), torch.zeros(3)), ValueError, "2 columns"),
        (lambda: plot_covariance(BaKerKernel(1), torch.zeros(1)), ValueError, "two or more rows"),
        (lambda: plot_covariance(BaKerKernel(1), torch.zeros(2, 3, 1)), ValueError, "no batch shape"),
        (lambda: plot_covariance(BaKerKernel(1), torch.zeros(3), num_draws=0), ValueError, "at least 1"),
        (lambda: plot_covariance(batched(), torch.zeros(3)), ValueError, r"kernel\[i\]"),
        (lambda: plot_covariance(DKLBN(BatchNormExtractor.mlp(1)), torch.zeros(3)), RuntimeError, "collect_statistics"),
        (lambda: plot_frequencies(DeepBaKerKernel(1, widths=(2,))), TypeError, "holds 0"),
        (lambda: plot_frequencies(BaKerKernel(1) + BaKerKernel(1)), TypeError, "holds 2"),
        (lambda: plot_frequencies(batched()), ValueError, r"kernel\[i\]"),
        (lambda: plot_frequencies(BaKerKernel(2), column=2), ValueError, "below the kernel's num_dims"),
        (lambda: plot_copula("clayton"), TypeError, "Expected a copula"),
        (lambda: plot_copula(BaKerKernel(2).copula, index=0), ValueError, "Choose one member"),
        (lambda: plot_reliability([0.2, 0.9], [0, 1]), ValueError, "both columns"),
        (lambda: plot_reliability([[0.2, 0.8]], [0, 1]), ValueError, "n x C and labels n"),
        (lambda: plot_reliability(np.zeros((0, 2)), []), ValueError, "n > 0"),
        (lambda: plot_reliability([[2.0, -1.0]], [0]), ValueError, "softmax"),
        (lambda: plot_reliability([[0.2, 0.8]], [2]), ValueError, "column numbers"),
        (lambda: plot_reliability([[0.2, 0.8]], ["cat"]), ValueError, "searchsorted"),
        (lambda: plot_reliability([["a", "b"]], [0]), TypeError, "Encode"),
        (lambda: plot_reliability([[0.2, 0.8]], [1], num_bins=0), ValueError, "at least 1"),
    ],
)
def test_bad_input_raises_before_a_figure_opens(plot, error, match):
    before = plt.get_fignums()
    with pytest.raises(error, match=match):
        plot()
    assert plt.get_fignums() == before


def test_the_map_of_a_stationary_kernel_is_flat(ax):
    x, kernel = torch.randn(30, 3), ScaleKernel(RBFKernel(ard_num_dims=3))
    kernel.base_kernel.lengthscale = torch.tensor([0.2, 5.0, 0.8])
    with unchanged(model := Exact(x, x[:, 0], kernel)):
        first, second, values = cells(plot_field(model, x, columns=[0, 2], ax=ax))
    assert_allclose(values, 0.4, rtol=0.03)  # it is interpolated between distances that lie 47% apart
    assert_allclose([first.min(), second.max()], [x[:, 0].min(), x[:, 2].max()], rtol=1e-5)


def test_the_curves_are_those_of_the_fields():
    x, options = torch.linspace(-2, 2, 200).double().unsqueeze(-1), {"posterior": "point", "num_pairs": 2}
    warped = WarpedBaKerKernel(RBFKernel().initialize(lengthscale=0.02), 1, **options)
    kernel, likelihood = ModulatedBaKerKernel(warped, 1, **options), HeteroskedasticLikelihood(1, **options)
    model = Exact(x, x[:, 0], kernel, likelihood).double().requires_grad_(False)
    warped.raw_displacement.fill_(0.3)
    kernel.field.gain.fill_(5.0)
    likelihood.field.gain.fill_(5.0)
    slope = (warped.warp(x + 1e-5) - warped.warp(x - 1e-5))[:, 0].abs() / 2e-5
    expected = {"lengthscale": 0.02 / slope, "amplitude": kernel.amplitude(x), "noise": likelihood.noise_at(x).sqrt()}
    for quantity, values in expected.items():
        assert values.max() > 1.1 * values.min()
        assert_allclose(plot_field(model, x, quantity, ax=Figure().subplots()).lines[0].get_ydata(), values, rtol=0.03)


def test_the_noise_of_an_estimator_whose_errors_have_a_shape():
    generator = np.random.default_rng(0)
    x = generator.uniform(size=(300, 2))
    estimator = BaKerGPRegressor(max_steps=20, random_state=0).fit(x, 5 * generator.exponential(size=300))
    assert estimator._predictor.shape is not None
    noise = plot_field(estimator, x, "noise", columns=[0], ax=Figure().subplots()).lines[0].get_ydata()
    assert_allclose(noise, 5, rtol=0.5)


def test_an_estimators_fields_are_in_the_users_units():
    x = np.linspace(-1, 1, 30)[:, None]
    units = {"lengthscale": 100, "amplitude": 7, "noise": 7}
    fits = [
        (BaKerGPRegressor(RBFKernel(), max_steps=500, random_state=0).fit(a * x, b * np.sin(40 * x[:, 0] ** 3)), a * x)
        for a, b in ((1, 1), (100, 7))
    ]
    for quantity, unit in units.items():
        plain, scaled = (plot_field(*each, quantity, ax=Figure().subplots()).lines[0].get_ydata() for each in fits)
        assert_allclose(scaled, unit * plain, rtol=1e-3)
    with pytest.raises(ValueError, match="one or two of its columns"):
        plot_field(*fits[0], columns=[1])
    with pytest.raises(TypeError, match="must be a GP"):
        plot_field(BaKerNet(1, 1, widths=(4,)), x)


def test_the_field_of_a_column_whose_gaps_became_a_feature():
    x = np.random.default_rng(0).random((40, 2))
    with_gaps = np.where(np.arange(40)[:, None] < [0, 12], np.nan, x)
    estimator = BaKerGPRegressor(max_steps=2, random_state=0).fit(with_gaps, x[:, 0])
    assert estimator.model_inputs(x).size(-1) == 3
    assert (plot_field(estimator, x, columns=[0], ax=Figure().subplots()).lines[0].get_ydata() > 0).all()


@pytest.mark.parametrize("likelihood", ["lognormal", "poisson"])
def test_there_is_no_noise_to_plot_unless_it_is_added(likelihood):
    x, y = np.linspace(0, 1, 20)[:, None], np.arange(1, 21)
    estimator = BaKerGPRegressor(likelihood=likelihood, max_steps=2, random_state=0).fit(x, y)
    with pytest.raises(ValueError, match="does not add a noise"):
        plot_field(estimator, x, "noise")
