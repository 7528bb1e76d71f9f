"""The structural model of a series."""

import numpy as np
import pytest
import torch
from scipy import stats
from torch.testing import assert_close

from gpytorch_baker import fit, freeze, predict
from gpytorch_baker.linalg.importance import importance_rounds, resample
from gpytorch_baker.models import StructuralGP
from gpytorch_baker.models.structural_gp import _Evidence


def series(n=60):
    t = torch.arange(n).double()
    return t, 0.3 * torch.randn(n).double().cumsum(0) + 2 * (t % 4 == 0) + 0.1 * torch.randn(n)


def test_importance_sampling_finds_the_evidence_and_the_posterior_of_a_gaussian():
    rounds = importance_rounds(lambda z: -((z - 2) / 0.2).square().sum(1) / 2, torch.zeros(3).double(), 400)
    points, log_weights = [next(rounds) for _ in range(6)][-1]
    size = 1 / log_weights.softmax(0).square().sum().item()
    evidence = 3 * (stats.norm.logpdf(2, 0, 1.04**0.5) + np.log(0.2 * (2 * np.pi) ** 0.5))
    assert size > 100 and log_weights.logsumexp(0).item() == pytest.approx(evidence, abs=4 / size**0.5)
    assert_close(
        points[resample(log_weights, 1000)].mean(0), torch.full((3,), 2 / 1.04).double(), atol=0.8 / size**0.5, rtol=0
    )


def test_the_evidence_is_the_models_density_with_its_scale_integrated_out():
    model = StructuralGP(*series(20), periods=[4], num_draws=1)
    evidence, points, logs = _Evidence(model, torch.arange(20)), torch.randn(2, model.prior.size(1)).double(), []
    scales = np.exp(np.linspace(-16, 8, 400))
    for variances in evidence.variances(points):
        model.likelihood.variances.current = variances
        prior = model.forward(*model.train_inputs)
        covariance = (prior.covariance_matrix + variances[-1] * torch.eye(20)).numpy()
        each = [stats.multivariate_normal.logpdf(model.train_targets, prior.mean, s * covariance) for s in scales]
        logs.append(torch.tensor(each + np.log(scales) / 2).logsumexp(0))  # the level's prior is flat
    assert_close(evidence(points).diff(), torch.stack(logs).diff(), atol=1e-4, rtol=0)


def test_a_prediction_is_the_mixture_of_the_stored_draws_and_survives_a_state_dict():
    (t, y), new = series(), torch.tensor([[60.0], [70.0]]).double()
    model, means = fit(StructuralGP(t, y, periods=[4], num_draws=3)), []
    frozen = freeze(model)
    for posterior, variances in zip(frozen.posteriors, model.likelihood.variances.table, strict=True):
        kernel, mean = posterior.model.covar_module, posterior.model.mean_module(new[:1])
        covariance = kernel(t).to_dense() + variances[-1] * torch.eye(60)
        means.append(mean + kernel(new, t[:, None]).to_dense() @ torch.linalg.solve(covariance, y - mean))
    assert_close(frozen.predict(new).draw_means, torch.stack(means), atol=1e-5, rtol=0)
    loaded = StructuralGP(t, y, periods=[4], num_draws=3)
    loaded.load_state_dict(model.state_dict())
    assert_close(predict(loaded, new).interval(), frozen.predict(new).interval())


def test_a_step_is_a_jump_and_an_outlier_is_not():
    t, noise = torch.arange(80).double(), 0.1 * torch.randn(80).double()
    for y, expected in ((noise + 3 * (t > 49), [49.5]), (noise + 3 * (t == 49), [])):
        times = fit(StructuralGP(t, y, num_draws=2)).covar_module.kernels[0].base_kernel.times[:-1]
        assert times[times.isfinite()].tolist() == expected


def test_a_long_series_is_weighed_on_few_rows_and_predicted_from_neighbours():
    t = torch.arange(5048).double()
    truth = (2 * torch.pi * t / 24).sin() ** 3 + t / 2000
    model = fit(StructuralGP(t[:5000], (truth + 0.1 * torch.randn(5048))[:5000], periods=[24]), max_steps=3)
    assert len(model.evidence_rows()) < 400 and not model.is_exact
    assert (predict(model, t[5000:]).mean - truth[5000:]).square().mean().sqrt() < 0.1


def test_several_columns_are_refused():
    with pytest.raises(ValueError, match="use a FieldGP"):
        StructuralGP(torch.randn(9, 2), torch.randn(9))
