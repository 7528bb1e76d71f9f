"""NoveltyScore, against its formula worked out by hand."""

import copy
import pickle

import numpy as np
import pytest
import torch
from gpytorch.kernels import RBFKernel
from scipy.spatial.distance import mahalanobis
from scipy.stats import norm
from sklearn.covariance import ledoit_wolf
from sklearn.preprocessing import normalize
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.gps import ExactGP
from gpytorch_baker import NoveltyScore, initialize_from_data, predict
from gpytorch_baker.likelihoods import SoftmaxLikelihood
from gpytorch_baker.models import DKLBN, EmbeddingFit
from gpytorch_baker.nn import BatchNormExtractor, collect_statistics
from gpytorch_baker.prediction.distances import Distances
from gpytorch_baker.prediction.novelty import sampled_rows

from ..encoders import Text, counted, picture_encoder, pictures, sentences


def standardized(values, reference):
    return (values - reference.mean()) / max(reference.std(ddof=1), 0.1)


@pytest.fixture
def classifier():
    x, likelihood = torch.rand(90, 1, 6, 6), SoftmaxLikelihood(num_classes=3, mixing_weights=False)
    model = DKLBN(BatchNormExtractor.conv((1, 6, 6), num_features=4, num_draws=5), 8, num_outputs=3)
    initialize_from_data(model, x, torch.arange(90) % 3, likelihood=likelihood)
    collect_statistics(model, x, batch_size=16)
    return model, x, likelihood


def test_a_plain_network_gets_the_distance_of_its_statistics():
    first, second = nn.Conv1d(2, 3, 3), nn.Sequential(nn.BatchNorm1d(3), nn.ReLU(), nn.Flatten(), nn.Linear(18, 4))
    network = nn.Sequential(first, second, nn.BatchNorm1d(4)).double().eval()
    train, test = torch.randn(200, 2, 8).double(), 2 * torch.randn(7, 2, 8).double()

    def moments(x):
        maps, units = first(x).detach().numpy(), second(first(x)).detach().numpy()
        return np.column_stack([maps.mean(-1), np.log(maps.var(-1, ddof=1) + 1e-5) / 2, units])

    known = moments(train)
    ridge = 0.01 * len(known) * np.diag(known.var(0))

    def log_distance(row, rows):
        precision = np.linalg.inv(np.cov(rows.T, bias=True) + ridge / len(rows))
        return np.log(mahalanobis(row, rows.mean(0), precision) ** 2)

    left_out = [log_distance(row, np.delete(known, i, 0)) for i, row in enumerate(known)]
    logs = np.array([log_distance(row, known) for row in moments(test)]), np.array(left_out)
    np.testing.assert_allclose(NoveltyScore(network, train)(test), standardized(*logs), rtol=1e-8)


def test_classes_add_the_variance_of_the_logits_direction(classifier):
    model, x, likelihood = classifier

    def logs(images):
        logits = predict(model, images).draw_means.double().numpy()
        centred = logits - logits.mean(-1, keepdims=True)
        return np.log((centred / np.linalg.norm(centred, axis=-1, keepdims=True)).var(0).sum(-1))

    new, alone = torch.rand_like(x), NoveltyScore(model, x)
    draws, distance = standardized(logs(new), logs(x)), alone.part_scores(new)[:, 0].numpy()
    assert 0 < (draws > distance).mean() < 1
    usual = np.logaddexp(standardized(logs(x), logs(x))[sampled_rows(90)], alone.familiar[:, 0].numpy())
    expected = standardized(np.logaddexp(draws, distance), usual)
    np.testing.assert_allclose(NoveltyScore(model, x, likelihood)(new), expected, atol=1e-2)


def test_the_score_keeps_rising_where_the_draws_agree_again(classifier):
    model, x, _ = classifier
    far = torch.stack([factor * x[0] for factor in (1, 10, 1e3, 1e6)])
    assert predict(model, far).draw_variance[-1].sum() < 1e-10
    assert (NoveltyScore(*classifier)(far).diff() > 0).all()


def test_a_row_is_scored_alone_and_nothing_changes(classifier):
    model, x, _ = classifier
    before, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    score = NoveltyScore(*classifier)
    scores = score(x)
    torch.testing.assert_close(score(x[70:71]), scores[70:71], atol=1e-2, rtol=0)
    assert model.training and torch.equal(generator, torch.get_rng_state())
    torch.testing.assert_close(
        *({k: v for k, v in s.items() if torch.is_tensor(v)} for s in (model.state_dict(), before))
    )
    nn.init.zeros_(model.extractor.network[-1].weight)
    assert torch.equal(pickle.loads(pickle.dumps(score))(x), scores)


def test_a_wide_network_is_thinned():
    score = NoveltyScore(nn.Sequential(nn.Linear(3, 2500), nn.BatchNorm1d(2500)), torch.randn(20, 3))
    assert score.whitening.shape == (834, 834)
    assert score(torch.full((1, 3), 50.0)) > 3


def test_bad_input(classifier):
    model, x, _ = classifier
    with pytest.raises(ValueError, match="needs batch-norm layers"):
        NoveltyScore(nn.Sequential(nn.Flatten(0, 2), nn.BatchNorm1d(6)), x)
    with pytest.raises(ValueError, match="at least two rows"):
        NoveltyScore(model, x[:1])
    with pytest.raises(TypeError, match="Pass the GP's extractor"):
        NoveltyScore(ExactGP(torch.randn(5, 1), torch.randn(5), RBFKernel()), x)
    with pytest.raises(ValueError, match="NaN"):
        NoveltyScore(model, x)(x * torch.nan)
    with pytest.raises(RuntimeError, match="collect_statistics"):
        NoveltyScore(DKLBN(BatchNormExtractor.mlp(3)), torch.randn(9, 3))


def test_the_distances_of_a_row_that_is_left_out():
    x, y = 1 + torch.randn(25, 6).double(), torch.tensor([0] * 12 + [1] * 12 + [2])
    z, lengths = normalize(x.numpy()), x.norm(dim=-1).log().numpy()
    means = np.stack([z[y == label].mean(0) for label in range(3)])
    covariance, shrinkage = ledoit_wolf(z - means[y], assume_centered=True)
    target = covariance - (1 - shrinkage) * (z - means[y]).T @ (z - means[y]) / 25

    def expected(row, rest):
        centres = {label: z[rest & (y.numpy() == label)].mean(0) for label in set(y[rest].tolist())}
        residuals = z[rest] - np.stack([centres[label] for label in y[rest].tolist()])
        precision = np.linalg.inv(target + (1 - shrinkage) * residuals.T @ residuals / 25)
        square = min(mahalanobis(z[row], centre, precision) ** 2 for centre in centres.values())
        length = (lengths[row] - lengths.mean()) / lengths.std()
        return np.log(square + length**2), np.linalg.norm(z[rest] - z[row], axis=1).min()

    distances, rows = Distances(torch.cat([x, x]), torch.cat([y, y])), np.arange(25)
    np.testing.assert_allclose(distances.left_out[:25], [expected(row, rows != row) for row in rows], rtol=1e-6)
    np.testing.assert_allclose(distances(x), [expected(row, rows >= 0) for row in rows], atol=1e-6)


def test_a_plain_module_with_a_dataset_finds_unknown_classes():
    (x, y), (new, labels) = pictures(300), pictures(1200, 6)
    backbone, rows = counted(picture_encoder())
    generator = torch.get_rng_state()
    score = NoveltyScore(extractor=backbone, train_x=TensorDataset(x, y))
    assert sum(rows) == 300 and backbone.training and torch.equal(generator, torch.get_rng_state())
    flags = score.is_novel(TensorDataset(new)).float()
    assert flags[labels >= 3].mean() > 0.9 and abs(flags[labels < 3].mean() - 0.05) < 3 * (0.0475 / 200) ** 0.5
    torch.testing.assert_close(NoveltyScore(extractor=backbone, train_x=x, train_y=list("abc" * 100))(new), score(new))
    with torch.inference_mode():
        assert NoveltyScore(Text(), sentences(50)[0])(sentences(7)[0]).shape == (7,)
    other = NoveltyScore(extractor=backbone, train_x=x[:9])
    other.load_state_dict(score.state_dict())
    assert torch.equal(other(new), score(new))


def test_held_out_rows_set_the_scale(classifier):
    model, x, likelihood = classifier
    held = 2 * torch.rand_like(x)
    parts = NoveltyScore(model, x, likelihood, held_out=DataLoader(TensorDataset(held), 32)).part_scores(held)
    assert parts.mean(0).abs().max() < 1e-2 and NoveltyScore(*classifier)(held).mean() > 3


@pytest.mark.parametrize("count", [30, 300])
def test_the_threshold_gives_its_rate_on_average(count):
    score, rates = NoveltyScore(nn.BatchNorm1d(1), torch.randn(9, 1)), []
    for _ in range(300):
        score.familiar = torch.randn(count, 1)
        rates.append(norm.sf(score.familiar.mean() + score.familiar.std() * score.threshold(0.05)))
    assert abs(np.mean(rates) - 0.05) < 3 * np.std(rates) / 300**0.5


def test_classes_of_one_row_do_not_raise_the_threshold():
    centers, known = torch.randn(30, 128), torch.cat([torch.arange(10).repeat(10), torch.arange(10, 20)])
    x, familiar, unknown = (
        centers[c] + torch.randn(len(c), 128) for c in (known, known[:100].repeat(5), 20 + known[:100])
    )
    score = NoveltyScore(extractor=torch.nn.Identity(), train_x=x, train_y=known)
    assert score.is_novel(unknown).double().mean() > 0.95
    assert score.is_novel(familiar).double().mean() < 0.05 + 3 * (0.05 / 100) ** 0.5


def test_far_embeddings_are_novel_and_get_the_prior():
    factors = torch.randn(300, 4)
    x = factors @ torch.randn(4, 64) + 0.1 * torch.randn(300, 64)
    far = 3 * x[:200].norm(dim=1).max() * torch.nn.functional.normalize(x[200:])
    assert NoveltyScore(extractor=torch.nn.Identity(), train_x=x[:200]).is_novel(far).all()
    head = EmbeddingFit(x[:200], factors[:200, :1]).model
    assert (head.moments(far).variance > 0.99 * head.outputscale).all()
    assert_close(head.covariances(far)[0].diagonal(), head.moments(far).variance[:, 0])
