"""How strange an input is to a model."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from gpytorch.likelihoods import Likelihood, SoftmaxLikelihood
from gpytorch.models import GP
from torch import Tensor, nn

from .._utils.batches import count_rows
from .._utils.checks import check_tensor, warn
from .._utils.host import BatchNorm, is_traced, replicate, untraced
from .._utils.precision import full_precision
from .._utils.protocols import HasExtractor, declares
from .._utils.rows import embedder_of
from .._utils.seeds import PassingGenerator, generator_for, private_generator, seeded
from .._utils.source import Source, is_dataset
from .._utils.upgrades import Upgradable
from ..draws import Draw, random_modules
from ..likelihoods.quadrature import normal_mixture_quantile
from ..nn import BatchNormExtractor
from ..nn.sequences import MaskedBatchNorm1d, masked_moments
from .distances import TINY, Distances
from .freezing import freeze

MAX_ROWS, MAX_ROWS_FOR_DRAWS = 4096, 512
MAX_MOMENTS = 1024
RIDGE = 0.01
MIN_SPREAD, MIN_DISTANCE_SPREAD = 0.1, 1e-6


class NoveltyScore(Upgradable, nn.Module):
    r"""Scores inputs by how unlike the training data they are. Build it after training, and call it on new inputs.

    Each of its parts is in standard deviations above its mean on familiar inputs. So is the score itself.
    On a **backbone** it is the sum of two :class:`~gpytorch_baker.prediction.distances.Distances` of the embedding, and
    with a softmax of minus the largest logit. On any other batch-normalized network it is the smooth maximum
    :math:`\log (e^a + e^b)` of two parts, since far from all data the draws agree again:

    - **Statistics.** The input's own statistics :math:`s`, the mean and the log spread of each channel before each
      batch-norm layer, are compared with those of the training inputs:
      :math:`\log (s - \bar s)^T \Sigma^{-1} (s - \bar s)`.
    - **Draws**, for a softmax over three or more classes: the variance over the draws of the logits' direction,
      :math:`\log \sum_c \mathrm{Var}_k (\ell_{kc} / \|\ell_k\|)`, with logits that are centred over the classes.

    The familiar inputs are ``held_out``. Without those they are the training inputs, and each distance of one is taken
    from the others; but the model has seen them, so the scores of new inputs are higher if it has overfitted.

    :param model: A ``DKLBN`` or ``ExactDKLBN`` with its statistics, or any network. It is copied. One without
        batch norm is taken as a backbone.
    :param train_x: Training inputs, or a ``Dataset`` or ``DataLoader`` of them, which may have class labels too. A
        fixed random sample of at most 4,096 is read; of a stream, the first 4,096.
    :param likelihood: The model's, if that is a softmax.
    :param extractor: In the place of a model, a pretrained backbone as :meth:`BatchNormExtractor.on` takes it.
    :param train_y: The class labels, with which the score on a backbone finds unknown classes better.
    :param held_out: Familiar inputs that the model was not trained on.
    :param verbose: Show a progress bar whenever inputs are read.

    >>> from gpytorch_baker.models import DKLBN
    >>> from gpytorch_baker.nn import BatchNormExtractor, collect_statistics
    >>> model, x = DKLBN(BatchNormExtractor.mlp(3)), torch.randn(500, 3)
    >>> collect_statistics(model, x)
    >>> NoveltyScore(model, x).is_novel(torch.tensor([[0.5, 0.0, -0.5], [30.0, 0.0, 0.0]]))
    tensor([False,  True])
    """

    center: Tensor
    whitening: Tensor
    usual: Tensor
    spread: Tensor
    familiar: Tensor  # the standard scores of each part, for each familiar input
    has_backbone = uses_logits = verbose = False

    def __init__(
        self,
        model: nn.Module | None = None,
        train_x: Any = None,
        likelihood: Likelihood | None = None,
        *,
        extractor: nn.Module | None = None,
        train_y: Any = None,
        held_out: Any = None,
        verbose: bool = False,
    ) -> None:
        super().__init__()
        self.model, self.verbose = _own_model(model, extractor), verbose
        self.has_backbone = embedder_of(self.model) is not None
        if train_y is not None and not self.has_backbone:
            raise ValueError("train_y is for the score on a backbone. Leave it out, or pass the network as extractor=.")
        num_classes = getattr(model, "num_outputs", 1) if isinstance(likelihood, SoftmaxLikelihood) else 0
        self.uses_logits = self.has_backbone and num_classes > 1
        self.uses_draws = not self.has_backbone and num_classes > 2 and bool(random_modules(self.model))
        batches, labels = self._sample(train_x, train_y)
        with private_generator(0), PassingGenerator(), seeded(0) if is_dataset(train_x) else nullcontext():
            features, of_logits = self._read(batches, MAX_ROWS if self.has_backbone else MAX_ROWS_FOR_DRAWS)
        if len(features) < 2:
            raise ValueError(f"train_x must have at least two rows, but has {len(features)}. Pass the training inputs.")

        if self.has_backbone:
            self.distances = Distances(features, torch.cat(labels) if labels else None)
        left_out = self.distances.left_out if self.has_backbone else self._fit_statistics(features)
        parts = torch.cat([left_out[: len(of_logits)], of_logits], -1)
        parts = parts[self.distances.is_typical[: len(parts)]] if self.has_backbone else parts
        self.register_buffer("usual", torch.zeros_like(parts[0]))
        self.register_buffer("spread", self.usual + (MIN_DISTANCE_SPREAD if self.has_backbone else MIN_SPREAD))
        self.register_buffer("familiar", None)
        self.set_familiar(parts / self.spread)
        if held_out is not None:
            self.set_familiar(self.part_scores(held_out))

    def _sample(self, x: Any, y: Any) -> tuple[Iterator[Any], list[Tensor]]:
        """Batches of training inputs, and a list that holds their labels once they are read."""
        source, labels = self._source(x, "train_x"), []
        if source.rows is not None:
            index = sampled_rows(count := len(source.rows))
            if y is not None and np.shape(y) != (count,):
                raise ValueError(f"train_y must have a label for each of {count} rows, but is {tuple(np.shape(y))}.")
            if y is not None:
                classes = np.unique(y.numpy(force=True) if isinstance(y, Tensor) else y, return_inverse=True)[1]
                labels.append(torch.from_numpy(classes)[index])
            source = source.take(index)
        elif y is not None:
            raise ValueError("train_y cannot be matched to a stream's rows. Let it give (x, y).")

        def batches() -> Iterator[Any]:
            count = 0
            for inputs, given in source.epoch(verbose=self.verbose):
                if count >= MAX_ROWS:
                    warn(f"Only the first {count:,} rows of the stream are read. Shuffle it, or pass a shorter one.")
                    return
                count += count_rows(inputs)
                if y is None and isinstance(given, Tensor) and given.dim() == 1 and not given.is_floating_point():
                    labels.append(given)
                yield inputs

        return batches(), labels

    def _source(self, x: Any, name: str) -> Source:
        return Source(x if self.has_backbone or is_dataset(x) else check_tensor(name, x), self.has_backbone)

    def _fit_statistics(self, moments: Tensor) -> Tensor:
        """Return the log distance of each row from the others, by Sherman and Morrison's formula."""
        distinct = moments.unique(dim=0)
        scale, center = torch.std_mean(distinct, 0, correction=0)
        scale = torch.maximum(scale, 1e-3 * scale.mean()).clamp_min(1e-6)
        standard = (distinct - center) / scale
        correlation = standard.mT @ standard / (count := len(distinct))
        correlation.diagonal().add_(max(RIDGE, RIDGE * len(scale) / count))
        root = torch.linalg.cholesky(correlation)
        self.register_buffer("center", center)
        self.register_buffer("whitening", torch.linalg.solve_triangular(root, scale.reciprocal().diag(), upper=False))
        logs = self._log_distance(moments)
        return logs - ((count - 1 - logs.exp()) / count).clamp_min(TINY).log()

    def _log_distance(self, moments: Tensor) -> Tensor:
        return ((moments - self.center) @ self.whitening.mT).square().sum(-1, keepdim=True).clamp_min(TINY).log()

    def part_scores(self, x: Any) -> Tensor:
        """The standard score of each part, ``n x P``."""
        batches = self._source(x, "x").epoch(generator_for(0), self.verbose)
        return self._standardized(*self._read(inputs for inputs, _ in batches))

    def traced(self, x: Tensor, logits: Tensor) -> Tensor:
        """The scores of one batch, with no branch on its values, given the logits under all stored draws."""
        x = x.to(next(self.model.parameters())) if x.is_floating_point() else x
        with untraced():
            reader = None if self.has_backbone else _StatisticsReader(self.model)
        return self._combined(
            self._standardized((reader(x) if reader else x).double(), self._of_logits(logits.double()))
        )

    def _of_logits(self, logits: Tensor) -> Tensor:
        if self.uses_logits or self.uses_draws:
            return _negative_max_logit(logits.mean(0)) if self.uses_logits else _angular_variance(logits)
        return logits[0, :, :0]

    def _standardized(self, features: Tensor, of_logits: Tensor) -> Tensor:
        distances = self.distances(features) if self.has_backbone else self._log_distance(features)
        return (torch.cat([distances, of_logits], -1) - self.usual) / self.spread

    def set_familiar(self, part_scores: Tensor) -> None:
        """Standardize anew, on inputs with these :meth:`part_scores`. A part keeps its spread if that is larger."""
        if len(part_scores) < 2:
            raise ValueError(f"held_out must have at least two rows, but has {len(part_scores)}. Pass more, or None.")
        parts = self.usual + self.spread * part_scores
        spread, self.usual = torch.std_mean(parts, 0)
        self.spread = spread.maximum(self.spread)
        self.familiar = (parts - self.usual) / self.spread

    def set_left_out_logits(self, logits: Tensor) -> None:
        """For a model that can give them: the logits at the :func:`sampled_rows`, each as if it were not trained on."""
        scores = (_negative_max_logit(logits[self.distances.is_typical]) - self.usual[-1]) / self.spread[-1]
        self.set_familiar(torch.cat([self.familiar[:, :-1], scores], -1))

    def forward(self, x: Any) -> Tensor:
        """One score for each input, higher for stranger ones. It has no gradient."""
        return self._combined(self.part_scores(x))

    def threshold(self, false_alarm_rate: float = 0.05) -> float:
        r"""The score that this share of new, familiar inputs exceeds.

        It is a quantile of the :math:`n` familiar scores, each widened by :math:`4 / n` of their variance. For Normal
        scores that makes up for the error of estimating it.
        """
        if not 0 < false_alarm_rate < 1:
            raise ValueError(f"false_alarm_rate must lie between 0 and 1, such as 0.05, but got {false_alarm_rate}.")
        if not (count := len(self.familiar)):
            raise RuntimeError(
                "This score comes from release 0.2, which kept no familiar inputs. Fit or build it again."
            )
        if false_alarm_rate * (count + 1) < 1:
            warn(
                f"The threshold comes from {count} familiar rows, which are too few for a false_alarm_rate of "
                f"{false_alarm_rate:g}, so the true rate may be far from it. Raise the rate, or give more rows."
            )
        scores = self._combined(self.familiar)
        return normal_mixture_quantile(scores, (4 * scores.var() / count).expand(count), 1 - false_alarm_rate).item()

    def is_novel(self, x: Any, false_alarm_rate: float = 0.05) -> Tensor:
        """For each input, whether its score is above :meth:`threshold`."""
        return self.threshold(false_alarm_rate) < self(x)

    def _combined(self, scores: Tensor) -> Tensor:
        if not len(self.familiar):  # release 0.2
            return scores.amax(-1)
        total, usual = ((each.sum(-1) if self.has_backbone else each.logsumexp(-1)) for each in (scores, self.familiar))
        return (total - usual.mean()) / usual.std().clamp_min(MIN_SPREAD)

    @torch.no_grad()
    @full_precision()
    def _read(self, batches: Iterable[Any], max_logit_rows: float = torch.inf) -> tuple[Tensor, Tensor]:
        """The inputs' embeddings or statistics, and the part from the logits, which has one column or none.

        :param max_logit_rows: That part ends with the batch that reaches so many rows.
        """
        embed, device = embedder_of(self.model), next(self.model.buffers()).device
        statistics_of = None if embed else _StatisticsReader(self.model)
        frozen = freeze(self.model) if self.uses_draws or self.uses_logits else None
        features: list[Tensor] = []
        of_logits: list[Tensor] = []
        for batch in batches:
            x = embed(batch) if embed else check_tensor("x", batch).to(device)
            features.append((statistics_of(x) if statistics_of else x.as_subclass(Tensor)).double())
            if frozen is None:
                of_logits.append(features[-1][:, :0])
            elif sum(map(len, of_logits)) < max_logit_rows:
                of_logits.append(self._of_logits(frozen.predict(x).latent.mean.double()))
        return torch.cat(features), torch.cat(of_logits)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:  # type: ignore[override]
        self.familiar = self.familiar.new_empty(len(state.get(f"{prefix}familiar", ())), len(self.usual))
        super()._load_from_state_dict(state, prefix, *args)


def sampled_rows(count: int) -> Tensor:
    """Which of so many training inputs a score reads."""
    return torch.randperm(count, generator=generator_for(0), device="cpu")[:MAX_ROWS]


def _own_model(model: nn.Module | None, extractor: nn.Module | None) -> Any:
    """A copy in eval mode. A network that is meant as a backbone, or has no batch norm, is wrapped as one."""
    if (model is None) == (extractor is None):
        raise TypeError("Pass either a model, or a pretrained network as extractor=.")
    given: Any = extractor if model is None else model
    if isinstance(given, GP) and not declares(given, HasExtractor):
        raise TypeError("A novelty score reads a network's statistics. Pass the GP's extractor, with its inputs.")
    is_plain = not random_modules(given) and embedder_of(given) is None
    if is_plain and (model is None or not any(isinstance(layer, BatchNorm) for layer in given.modules())):
        with private_generator(0), PassingGenerator(), torch.inference_mode(False):  # for the start of the unused head
            return BatchNormExtractor.on(replicate(given)).eval()
    return replicate(given).eval()


def _negative_max_logit(logits: Tensor) -> Tensor:
    """Minus the largest of the centred logits ``n x C``, as ``n x 1``."""
    return logits.mean(-1, keepdim=True) - logits.amax(-1, keepdim=True)


def _angular_variance(logits: Tensor) -> Tensor:
    directions = nn.functional.normalize(logits - logits.mean(-1, keepdim=True), dim=-1)
    return (directions - directions.mean(0)).square().mean(0).sum(-1, keepdim=True).clamp_min(TINY).log()


class _StatisticsReader:
    """Runs a model's network under its first draw, for each input's statistics: at most ``MAX_MOMENTS`` of them."""

    def __init__(self, model: Any) -> None:
        self.network = replicate(model.extractor if isinstance(model, GP) else model, share_tensors=True)
        self.seen: list[Tensor] = []
        for module in random_modules(self.network):
            module.hold()
            module.set_draw(Draw(0, 0))
        for layer in self.network.eval().modules():
            if isinstance(layer, BatchNorm):
                layer.register_forward_pre_hook(lambda layer, args: self.seen.extend(_own_moments(layer, *args)))

    def __call__(self, x: Tensor) -> Tensor:
        self.seen.clear()
        self.network(x)
        if not self.seen or any(part.size(0) != x.size(0) for part in self.seen):
            raise ValueError("A novelty score needs batch-norm layers that get one row for each of n x ... inputs.")
        moments = torch.cat(self.seen, -1)
        if not (is_traced(moments) or moments.isfinite().all()):
            raise ValueError("The network gives NaN or infinite values on these inputs. Check their scale.")
        return moments[:, :: -(-moments.size(-1) // MAX_MOMENTS)]


def _own_moments(layer: Any, x: Tensor, *further: Tensor) -> list[Tensor]:
    if isinstance(layer, MaskedBatchNorm1d):
        variance, mean = masked_moments(x, further[0], (2,))
    elif x.shape[2:].numel() == 1:
        return [x.flatten(1).clone()]  # the next layer may work in place
    else:
        variance, mean = torch.var_mean(x.flatten(2), -1)
    return [mean, (variance + layer.eps).log() / 2]
