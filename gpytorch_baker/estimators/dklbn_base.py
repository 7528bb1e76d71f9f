"""What the two DKL-BN estimators share: reading their inputs, choosing their head, and their novelty score."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from gpytorch.kernels import Kernel
from gpytorch.means import Mean
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor, nn

from .._utils.checks import check_count, check_kl_weight
from .._utils.host import replicate
from .._utils.rows import embedder_of, takes_indices
from .._utils.source import Source, is_dataset
from ..initialization import initialize_from_data
from ..initialization.sampling import MAX_ROWS, MIN_ROWS
from ..models import DKLBN
from ..nn import BatchNormExtractor
from ..nn.backbone import Backbone
from ..nn.backbone_extractor import BackboneExtractor
from ..nn.standardize import Standardize
from ..prediction import NoveltyScore
from ..prediction.novelty import sampled_rows
from .arrays import as_numpy, batch_tensor
from .base import Estimator
from .calibration import FITTED_TO_VALIDATION, ValidationResult
from .datasets import backbone_inputs, embedded, is_table, targets_of
from .embedding_learner import EmbeddingLearner
from .encoding import Encoding, Table
from .extractors import NUM_FEATURES, default_extractor
from .learner import Learner
from .likelihoods import batch_of, likelihood_for
from .net_learners import DeepKernel
from .own_parts import own_copy, own_kernel
from .rows import Rows, Targets, merge
from .training import Training

JITTER = 1e-4  # GPyTorch's for float32. It is fixed, since tables are trained in float32 and predicted in float64
MAX_CHANNELS = 4  # of an image that has them last
MIN_EMBEDDING_WIDTH = 64


def _initialized_standardizers(extractor: nn.Module) -> list[Standardize]:
    """The layers that hold the units in which a network was trained."""
    return [layer for layer in extractor.modules() if isinstance(layer, Standardize) and layer.initialized]


class DKLBNEstimator(Estimator):
    extractor: Any
    kernel: Kernel | None
    mean: Mean | None
    num_inducing: int
    beta: float | None
    _backbone: Backbone | None = None

    def _takes_any_width(self) -> bool:
        return self.extractor is None

    def _is_table(self, num_dims: int) -> bool:
        if self.extractor is None:
            return num_dims == 2
        has_units = self._takes_indices() or bool(_initialized_standardizers(self.extractor))
        return num_dims == 2 and len(self.extractor.input_shape or ()) < 2 and not has_units

    def _takes_indices(self) -> bool:
        return self.extractor is not None and takes_indices(self.extractor)

    def _as_model_input(self, x: np.ndarray) -> np.ndarray:
        """Images as real numbers, ``n x C x H x W``."""
        if self._backbone is not None:
            return x
        if self.extractor is not None:
            is_grey = self.extractor.input_shape == (1, *x.shape[1:])
        elif x.ndim > 4 or (x.ndim == 4 and x.shape[3] <= MAX_CHANNELS < x.shape[1]):
            raise ValueError(
                f"Images must have shape n x channels x height x width, but X has {x.shape}. If the channels come "
                "last, pass X.transpose(0, 3, 1, 2); for other shapes, pass an extractor."
            )
        else:
            is_grey = x.ndim == 3
        if self._takes_indices():
            return x if x.dtype.kind == "f" else x.astype(np.int64)
        return (x[:, None] if is_grey else x).astype(np.float32, copy=False)

    def _read_and_train(self, X: Any, y: Any, sample_weight: Any, noise: Any) -> None:
        self._backbone = None
        for name in {"n_features_in_", "feature_names_in_"} & vars(self).keys():
            delattr(self, name)
        if self.extractor is not None and not isinstance(self.extractor, nn.Module):
            raise TypeError(f"extractor must be a torch.nn.Module, but got {type(self.extractor).__name__}.")
        is_plain = self.extractor is not None and not isinstance(self.extractor, BatchNormExtractor)
        if is_plain or isinstance(self.extractor, BackboneExtractor):
            return self._train_on_backbone(X, y, sample_weight, noise)
        shape = batch_tensor(Source(X, False).first_inputs()).shape if is_dataset(X) else None
        if shape is None or self._is_table(len(shape)):
            return super()._read_and_train(X, y, sample_weight, noise)
        source = Source(X, False, lambda x: torch.from_numpy(self._as_model_input(as_numpy("X", x))))
        self._train_on_source(source, self._own_extractor(), y, sample_weight, noise)
        self._input_shape, self._columns = tuple(shape[1:]), None

    def _train_on_backbone(self, X: Any, y: Any, sample_weight: Any, noise: Any) -> None:
        """The backbone is kept apart from the fitted model, which takes its embeddings."""
        if is_table(X):
            validate_data(self, X, skip_check_array=True)
        extractor: Any = self._own_extractor()
        source = Source(backbone_inputs(X), is_for_backbone=True)
        has_closed_form, is_augmented = self._allows_closed_form(noise), source.is_augmented()
        if extractor.backbone.trainable or (is_augmented and not has_closed_form):
            self._train_on_source(source, extractor.float(), y, sample_weight, noise)
            backbone = self.model_.extractor.detach_backbone()
        else:
            backbone = extractor.detach_backbone().to(self.device)
            x, given = embedded(backbone, source, is_augmented, bool(self.verbose))
            data = self._targets(x, given if y is None else as_numpy("y", y), sample_weight, noise)
            rows, _, targets = self._rows(x, data, None)
            learner = self._closed_form(rows, extractor) if has_closed_form else self._deep_kernel(rows, extractor)
            self._complete(self._training(learner, rows), None, targets)
        self._backbone, self._input_shape, self._columns = backbone, tuple(self.model_.extractor.center.shape), None

    def _own_extractor(self) -> BatchNormExtractor | None:
        """A copy of the user's, ready to train."""
        if self.extractor is None:
            return None
        extractor = replicate(self.extractor).cpu()
        if not isinstance(extractor, BatchNormExtractor):
            return BatchNormExtractor.on(extractor, num_features=NUM_FEATURES, num_draws=self._num_stored_draws())
        if self.num_draws is not None and check_count("num_draws", self.num_draws) > extractor.num_draws:
            raise ValueError(
                f"num_draws is {self.num_draws}, but the extractor stores {extractor.num_draws}. Lower it."
            )
        extractor.training = True  # so that layers in eval mode that cannot learn are noted as frozen
        return extractor.train()

    def _num_stored_draws(self) -> int:
        return 32 if self.num_draws is None else max(check_count("num_draws", self.num_draws), 32)

    def _allows_closed_form(self, noise: Any) -> bool:
        return self.kernel is None and self.mean is None and noise is None

    def _train_on_source(self, source: Source, extractor: Any, y: Any, sample_weight: Any, noise: Any) -> None:
        """Each step reads its own batch, so the data may be augmented, and need not fit in memory."""
        index = np.arange(source.size, dtype=np.int64)
        y = targets_of(source, bool(self.verbose)) if y is None else as_numpy("y", y)
        rows, _, targets = self._rows(index, self._targets(index, y, sample_weight, noise), None)
        rows = rows._replace(source=source)
        self._complete(self._training(self._deep_kernel(rows, extractor), rows), None, targets)

    def _train(self, x: np.ndarray, data: Targets, table: Table | None) -> None:
        """A wide table of numbers may hold embeddings. It gets the closed form, unless the network validates better."""
        rows, inputs, targets = self._rows(x, data, table)
        training = self._training(self._deep_kernel(rows, self._own_extractor()), rows)
        is_wide = inputs is not None and inputs.is_plain and x.shape[1] >= MIN_EMBEDDING_WIDTH
        if is_wide and self.extractor is None and self._allows_closed_form(data.noise):
            training, inputs = self._better_of(training, inputs, merge(x, data.y, data.weight, None)[0])  # type: ignore[arg-type]
        self._complete(training, inputs, targets)

    def _better_of(self, network: Training, inputs: Encoding, x: np.ndarray) -> tuple[Training, Encoding]:
        """The closed form on columns of one scale, or on standardized ones, or the network, preferring the earlier.

        :param x: The numbers of the training rows.
        """
        extractor = BatchNormExtractor.on(nn.Identity(), num_draws=self._num_stored_draws())
        encoding, features = inputs.on_one_scale(x)
        rows, held = network.rows._replace(x=features), network.split()[1]
        learner, standardized = (self._closed_form(each, replicate(extractor)) for each in (rows, network.rows))
        if standardized.loss < learner.loss - FITTED_TO_VALIDATION:
            learner, rows, encoding = standardized, network.rows, inputs
        if held is not None and network.best.validation is not None:
            left_out = ValidationResult(learner.losses(rows.take(held.position)), torch.zeros(()))
            if network.best.validation.beats(left_out, price=FITTED_TO_VALIDATION):
                return network, inputs
        return self._training(learner, rows), encoding

    def _closed_form(self, rows: Rows, extractor: BackboneExtractor) -> EmbeddingLearner:
        return EmbeddingLearner(extractor, rows, torch.device(self.device))

    def _deep_kernel(self, rows: Rows, extractor: BatchNormExtractor | None) -> Learner:
        likelihood, count = likelihood_for(rows, 0.5)
        sample = rows
        if extractor is not None and rows.source is not None and embedder_of(extractor) is not None:
            sample = rows.take(torch.randperm(rows.size)[:MAX_ROWS]).embedded(extractor.to(self.device).embed)  # type: ignore[arg-type]
            sample, extractor = sample.to(torch.device("cpu")), extractor.cpu()
        elif rows.source is not None:
            sample = rows.sample(MIN_ROWS)
        if extractor is None:
            extractor = default_extractor(sample.x.shape[1:], count, self._num_stored_draws())
            rate = 0.01 if rows.x.dim() == 2 else 0.003
        else:
            rate = 0.003 if isinstance(extractor, BackboneExtractor) else 0.001  # all of it may be pretrained
        model = DKLBN(
            extractor,
            self.num_inducing,
            num_outputs=count,
            kernel=None if self.kernel is None else own_kernel(self.kernel, batch_of(count)),
            mean=own_copy("mean", self.mean, Mean),
        ).float()
        kept = _initialized_standardizers(extractor)
        for layer in kept:
            vars(layer)["initialize_from_inputs"] = lambda *_: None
        # A copy of the likelihood, so that its noise keeps the high start that a network needs.
        initialize_from_data(model, sample.x, sample.clipped_y.squeeze(-1), likelihood=copy.deepcopy(likelihood))
        for layer in kept:
            del layer.initialize_from_inputs
        model.base_strategy.jitter_val = JITTER
        learner = DeepKernel(model, likelihood.float(), rows, rate)
        learner.beta = 1.0 if self.beta is None else check_kl_weight(self.beta, "beta")
        return learner

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"beta": None} | state)  # release 0.2 had none

    def _inputs(self, X: Any) -> np.ndarray:
        if self._backbone is None:
            return super()._inputs(X)
        if is_table(X):
            validate_data(self, X, reset=False, skip_check_array=True)
        return as_numpy("X", self._backbone.embed(backbone_inputs(X), verbose=bool(self.verbose)))

    def _input_batches(self, X: Any) -> Iterator[np.ndarray]:
        return super()._input_batches(X) if self._backbone is None else iter([self._inputs(X)])

    @property
    def backbone_(self) -> nn.Module | None:
        """With a backbone, the module from ``X`` to the embeddings that ``model_`` and :meth:`freeze` take."""
        check_is_fitted(self)
        return self._backbone

    def _keep_summary(self, learner: Learner, training: Training) -> None:
        """The familiar inputs are training rows that are left out in turn, or rows that a network has not seen."""
        rows, (rest, held) = training.rows, training.split()
        self._novelty = _novelty_score(learner, rows)
        if isinstance(learner, EmbeddingLearner) and rows.num_classes:
            self._novelty.set_left_out_logits(learner.left_out(rows.take(sampled_rows(rows.size))).mean)
        elif held is not None and held.size > 1:
            earlier = _novelty_score(training.validated(), rest)
            self._novelty.set_familiar(earlier.part_scores(_novelty_inputs(held, learner)))
        self._novelty.model = learner.model  # so that a pickle holds the weights once

    def novelty_score(self, X: Any) -> np.ndarray:
        """For each input, how many standard deviations stranger it is than familiar ones that were not trained on.

        See :class:`~gpytorch_baker.NoveltyScore`.
        """
        scores = [self._novelty(self._model_rows(self._predictor.tensor(x))) for x in self._input_batches(X)]
        return torch.cat(scores).numpy(force=True)

    def is_novel(self, X: Any, false_alarm_rate: float = 0.05) -> np.ndarray:
        """For each input, whether its :meth:`novelty_score` is higher than all but this share of familiar ones."""
        check_is_fitted(self)
        return self._novelty.threshold(false_alarm_rate) < self.novelty_score(X)


def _novelty_score(learner: Learner, rows: Rows) -> NoveltyScore:
    has_labels = rows.num_classes and embedder_of(learner.model) is not None
    return NoveltyScore(
        learner.model, _novelty_inputs(rows, learner), learner.likelihood, train_y=rows.y if has_labels else None
    )


def _novelty_inputs(rows: Rows, learner: Learner) -> Tensor | Source:
    if rows.source is not None:
        return rows.source.take(rows.x)
    return rows.first_views().x if isinstance(learner, EmbeddingLearner) else rows.x
