"""Train on Fashion-MNIST, and tell strange images from it. Tuning sees Fashion-MNIST's training set alone."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.transforms.functional import InterpolationMode, rotate

from gpytorch_baker import NoveltyScore, freeze

from .. import data
from ..store import Cell, Result
from . import convnets, metrics, training
from .scores import ANGULAR, Scores, gp_scores, sample_scores
from .selection import describe

Scorer = Callable[[Tensor], tuple[Tensor, Scores]]  # images to class probabilities and novelty scores

HELD_OUT = (5, 8)  # sandals and bags
TRAINING = {"batch_size": 64, "lr": 0.001}
GP = {"num_features": 16, "num_inducing": 64}
DRAWS = {"num_draws": 32, "statistics_batch": 64}
START = {
    "DKL-BN": TRAINING | GP | DRAWS,
    "DKL": TRAINING | GP,
    "Network": TRAINING,
    "MC dropout": TRAINING | {"dropout": 0.25, "num_draws": 32},
    "Ensemble": TRAINING | {"members": 5},
}
CHANGES: dict[str, list[dict[str, Any]]] = {  # the chosen one first
    "DKL-BN": [
        {"lr": 0.003},
        {},
        {"num_features": 64},
        {"batch_size": 32, "statistics_batch": 32},
        {"statistics_batch": 16},
        {"statistics_batch": 256},
        {"spectral_bound": 3.0},
        {"num_inducing": 16},
        {"epochs": 10},
    ],
    "DKL": [{"lr": 0.003, "pretrain": True}, {"lr": 0.003}, {}],
    "Network": [{"lr": 0.003}, {}],
    "MC dropout": [{"lr": 0.003}, {}],
    "Ensemble": [{"lr": 0.003}],
}
CHOSEN = {method: settings | CHANGES[method][0] for method, settings in START.items()}
EPOCHS = 8
QUICK_TUNING = {"num_train": 64, "num_held": 8, "epochs": 1}
REMEDIES: dict[str, list[dict[str, Any]]] = {  # for overfitting, which short runs cannot show; the best first
    "DKL-BN": [
        {"batch_size": 32, "statistics_batch": 16},
        {},
        {"batch_size": 16, "statistics_batch": 16},
        {"batch_size": 32, "statistics_batch": 32},
        {"statistics_batch": 16},
        {"spectral_bound": 3.0},
    ],
    "Network": [{"batch_size": 16}, {}, {"batch_size": 32}],
}
FINAL = {method: settings | REMEDIES.get(method, [{}])[0] for method, settings in CHOSEN.items()}


def trained(model: nn.Module, x: Tensor, y: Tensor, **schedule: Any) -> training.Objective:
    elbo = training.objective(model, training.head(y)[0], x, y)
    list(training.descend(elbo, x, y, **schedule))
    return elbo


def fit_gp(
    x: Tensor, y: Tensor, schedule: dict[str, Any], statistics_batch: int = 2, pretrain: bool = False, **model: Any
) -> Scorer:
    torch.manual_seed(schedule["seed"])
    gp = convnets.deep_kernel(int(y.max()) + 1, pool=True, **{"num_draws": 1} | model)
    if pretrain:
        schedule = schedule | {"warmup": 0.1}
        training.pretrain(gp.extractor.network, x, y, **schedule)
    elbo = trained(gp, x, y, **schedule)
    training.settle(gp, x, statistics_batch)
    frozen = freeze(gp, elbo.likelihood)
    has_statistics = model["batch_norm"]
    extra = (
        {"statistics": NoveltyScore(gp, x), "combined": NoveltyScore(gp, x, elbo.likelihood)} if has_statistics else {}
    )

    def scorer(images: Tensor) -> tuple[Tensor, Scores]:
        probs, scores = gp_scores(frozen.predict(images))
        return probs, scores | {name: score(images) for name, score in extra.items()}

    return scorer


def fit_network(
    x: Tensor, y: Tensor, schedule: dict[str, Any], dropout: float = 0, num_draws: int = 1
) -> tuple[Callable[[Tensor], Tensor], NoveltyScore]:
    """A batch-normalized network, as a map from images to ``num_draws x n x C`` logits, in which dropout stays on."""
    torch.manual_seed(schedule["seed"])
    layers = convnets.body(int(y.max()) + 1, pool=True, batch_norm=True)
    front, hidden, last = layers[:-4], layers[-4:-1], layers[-1]
    back = nn.Sequential(nn.Dropout(dropout), hidden, nn.Dropout(dropout), last)
    network = nn.Sequential(front, back)
    trained(network, x, y, **schedule)
    training.settle(network, x, schedule["batch_size"])
    front.eval()
    hidden.eval()

    @torch.no_grad()
    def logits(images: Tensor) -> Tensor:
        parts = map(front, images.split(128))
        return torch.cat([torch.stack([back(part) for _ in range(num_draws)]) for part in parts], 1)

    return logits, NoveltyScore(network, x)


def fit(
    method: str,
    x: Tensor,
    y: Tensor,
    *,
    epochs: int,
    batch_size: int,
    lr: float,
    seed: int,
    members: int = 1,
    **model: Any,
) -> Scorer:
    schedule = {"steps": epochs * (len(y) // batch_size), "batch_size": batch_size, "lr": lr, "seed": seed}
    if method in ("DKL-BN", "DKL"):
        return fit_gp(x, y, schedule, batch_norm=method == "DKL-BN", **model)
    fitted = [fit_network(x, y, schedule | {"seed": seed * members + member}, **model) for member in range(members)]

    def sampled(images: Tensor) -> tuple[Tensor, Scores]:
        return sample_scores(torch.cat([logits(images) for logits, _ in fitted]))

    usual = sampled(x[:512])[1].get(ANGULAR)

    def scorer(images: Tensor) -> tuple[Tensor, Scores]:
        """The baselines get both parts of ``NoveltyScore`` too, as far as they have them."""
        probs, scores = sampled(images)
        scores["statistics"] = torch.stack([statistics(images) for _, statistics in fitted]).mean(0)
        if usual is not None:
            draws = (scores[ANGULAR].log() - usual.log().mean()) / usual.log().std()
            scores["combined"] = torch.logaddexp(scores["statistics"], draws)
        return probs, scores

    return scorer


def aurocs(familiar: Scores, strange: Scores) -> dict[str, float]:
    return {name: metrics.auroc(familiar[name], strange[name]) for name in familiar}


def corruptions(images: Tensor) -> dict[str, Tensor]:
    """Strange images made of familiar ones."""
    tiles = F.unfold(images, 7, stride=7)
    order = torch.randperm(16, generator=torch.Generator().manual_seed(0))
    return {
        "turned": images.rot90(1, (-2, -1)),
        "jigsaw": F.fold(tiles[..., order], 28, 7, stride=7),
        "outline": images + F.max_pool2d(-images, 3, 1, 1),
        "shrunk": F.pad(F.interpolate(images, 18, mode="area"), [5] * 4),
    }


def tune(method: str, num_train: int, num_held: int, **settings: Any) -> Result:
    """Train on eight classes. The strange images are the other two, and corruptions of validation images."""
    x, y = data.images("FashionMNIST")[:2]
    is_held = torch.isin(y, torch.tensor(HELD_OUT))
    known_x, known_y = x[~is_held], y[~is_held].unique(return_inverse=True)[1]
    scorer = fit(method, known_x[:num_train], known_y[:num_train], **settings)
    probs, familiar = scorer(known_x[-4 * num_held :])
    strange = {"classes": x[is_held][:num_held]} | corruptions(known_x[-num_held:])
    found = {name: aurocs(familiar, scorer(images)[1]) for name, images in strange.items()}
    return metrics.classification(probs, known_y[-4 * num_held :]) | {"auroc": found}


def evaluate(
    method: str, num_train: int, num_test: int, num_rotated: int, angles: list[int], **settings: Any
) -> Result:
    fashion = data.images("FashionMNIST")
    scorer = fit(method, fashion.train_x[:num_train], fashion.train_y[:num_train], **settings)
    probs, familiar = scorer(fashion.test_x[:num_test])
    result: Result = metrics.classification(probs, fashion.test_y[:num_test])
    result |= {"auroc": aurocs(familiar, scorer(data.images("MNIST").test_x[:num_test])[1]), "rotated": {}}
    for angle in angles:
        probs, scores = scorer(rotate(fashion.test_x[:num_rotated], angle, InterpolationMode.BILINEAR))
        rotated = metrics.classification(probs, fashion.test_y[:num_rotated])
        result["rotated"][str(angle)] = rotated | {"auroc": aurocs(familiar, scores)}
    return result


def tuning_cells(quick: bool) -> list[Cell]:
    sizes = QUICK_TUNING if quick else {"num_train": 16000, "num_held": 500, "epochs": 4}
    return [
        Cell(
            "novelty-tuning",
            f"{method}/{describe(change)}",
            tune,
            {"method": method, "seed": 0} | START[method] | sizes | change,
        )
        for method, changes in CHANGES.items()
        for change in changes[: 1 if quick else None]
    ]


def remedy_cells(quick: bool) -> list[Cell]:
    """The chosen settings with one more change each, for as many epochs as the final runs."""
    sizes = QUICK_TUNING if quick else {"num_train": 30000, "num_held": 1000, "epochs": EPOCHS}
    return [
        Cell(
            "novelty-remedies",
            f"{method}/{describe(change)}",
            tune,
            {"method": method, "seed": 0} | CHOSEN[method] | sizes | change,
        )
        for method, changes in REMEDIES.items()
        for change in changes[: 1 if quick else None]
    ]


def cells(quick: bool) -> list[Cell]:
    sizes = {"num_train": 60000, "num_test": 10000, "num_rotated": 1000, "angles": [15, 30, 60, 90], "epochs": EPOCHS}
    if quick:
        sizes = {"num_train": 64, "num_test": 8, "num_rotated": 4, "angles": [30, 90], "epochs": 1}
    return [
        Cell("novelty", method, evaluate, {"method": method, "seed": 0} | settings | sizes)
        for method, settings in FINAL.items()
    ]
