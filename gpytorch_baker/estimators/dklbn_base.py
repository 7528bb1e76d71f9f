"""What the two DKL-BN estimators share: reading their inputs, choosing their head, and their novelty score."""

import copy
from typing import Any

import numpy as np
import torch
from gpytorch.kernels import Kernel
from gpytorch.means import Mean
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor, nn

from .._utils.checks import check_count, check_kl_weight, warn
from .._utils.host import replicate
from .._utils.rows import embedder_of, takes_indices
from .._utils.seeds import PassingGenerator, new_seed
from .._utils.source import Source, is_dataset
from ..initialization import initialize_from_data
from ..initialization.sampling import MAX_ROWS, MIN_ROWS
from ..models import EmbeddingFit
from ..nn import BatchNormExtractor, pad_sequences
from ..nn.backbone import Backbone, is_untrained
from ..nn.extractor import BackboneExtractor
from ..nn.sequences import SequenceNetwork
from ..nn.standardize import Standardize
from ..prediction import NoveltyScore
from ..prediction.novelty import sampled_rows
from .arrays import are_sequences, as_numpy, backbone_inputs, batch_tensor, embedded, is_table, targets_of
from .base import Estimator
from .calibration import FITTED_TO_VALIDATION, ValidationResult
from .early_stopping import DeepKernelTraining, NetworkTraining
from .predictor import Draws, Predictor
from .recipes import Parts, own_copy
from .rows import Known, Rows, merge
from .serving import FrozenEstimator
from .training import Checkpoint, Options, Training

MAX_CHANNELS = 4  # of an image that has them last
MIN_EMBEDDING_WIDTH = 64
MIN_FAMILIAR_ROWS = 64


class ClosedForm(Training):
    """An :class:`~gpytorch_baker.models.EmbeddingFit`, which takes no steps and calibrates itself."""

    route = "dense"

    def __init__(self, rows: Rows, options: Options) -> None:
        there = rows.to(options.device)
        self.fit = fit = EmbeddingFit(there.x, there.y, there.weight)
        recipe = {"kind": "embedding_gp", "likelihood": rows.likelihood, "num_outputs": fit.model.num_outputs}
        parts = Parts(recipe | {"shape": tuple(fit.model.points.shape)}).double()
        parts.model = fit.model
        super().__init__(parts, rows, options)

    def needs_calibration(self, kl_weight: float) -> bool:
        return False

    def ready(self, checkpoint: Checkpoint, rows: Rows) -> Parts:
        return self.parts.eval()


def _initialized_standardizers(extractor: nn.Module) -> list[Standardize]:
    """The layers that hold the units in which a network was trained."""
    return [layer for layer in extractor.modules() if isinstance(layer, Standardize) and layer.initialized]


def _takes_padding(extractor: BatchNormExtractor) -> bool:
    return isinstance(extractor, BackboneExtractor) or isinstance(extractor.network, SequenceNetwork)


class DKLBNEstimator(Estimator):
    extractor: Any
    kernel: Kernel | None
    mean: Mean | None
    num_inducing: int
    beta: float | None
    _backbone: Backbone | None = None
    _num_channels: int | None = None  # of sequences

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
        if self._backbone is not None or self._num_channels:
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

    def _train_on(self, X: Any, y: Any, known: Known) -> Training:
        self._backbone, self._num_channels, extractor = None, None, self._own_extractor(are_sequences(X))
        for name in {"n_features_in_", "feature_names_in_"} & vars(self).keys():
            delattr(self, name)
        if are_sequences(X) and (extractor is None or _takes_padding(extractor)):
            X, self._columns = pad_sequences(list(X)), None
            self._num_channels, self._input_shape = X.size(1) - 1, tuple(X.shape[1:])
            if not isinstance(extractor, BackboneExtractor):
                targets = self._targets(X.numpy(), as_numpy("y", y), known)
                return self._network(self._rows(X.numpy(), targets, None), extractor)
            extractor.backbone.takes_sequences = True
        if isinstance(extractor, BackboneExtractor):
            return self._on_backbone(extractor, X, y, known)
        shape = batch_tensor(Source(X, False).first_inputs()).shape if is_dataset(X) else None
        if shape is not None and not self._is_table(len(shape)):
            self._input_shape, self._columns = tuple(shape[1:]), None
            source = Source(X, False, lambda x: torch.from_numpy(self._as_model_input(as_numpy("X", x))))
            return self._network(self._rows_of(source, y, known), extractor)
        x, y, table = self._read(X, y, known.sample_weight)
        rows = self._rows(x, targets := self._targets(x, y, known), table)
        network = self._network(rows, extractor)
        is_wide = rows.encoding is not None and rows.encoding.is_plain and x.shape[1] >= MIN_EMBEDDING_WIDTH
        if is_wide and extractor is None and self._allows_closed_form(known.noise) and not network.was_interrupted:
            return self._better_of(network, merge(x, targets.y, targets.weight)[0])
        return network

    def _on_backbone(self, extractor: BackboneExtractor, X: Any, y: Any, known: Known) -> Training:
        """A frozen backbone runs once on each row, unless a network is trained on augmented ones."""
        if is_table(X):
            validate_data(self, X, skip_check_array=True)
        source, self._columns = Source(backbone_inputs(X), is_for_backbone=True), None
        has_closed_form, is_augmented = self._allows_closed_form(known.noise), source.is_augmented()
        if extractor.backbone.trainable or (is_augmented and not has_closed_form):
            return self._network(self._rows_of(source, y, known), extractor.float())
        self._backbone = extractor.detach_backbone().to(self.device)
        x, given = embedded(self._backbone, source, is_augmented, bool(self.verbose))
        rows = self._rows(x, self._targets(x, given if y is None else as_numpy("y", y), known), None)
        self._input_shape = x.shape[-1:]
        return ClosedForm(rows, self._options()) if has_closed_form else self._network(rows, extractor)

    def _own_extractor(self, has_sequences: bool) -> BatchNormExtractor | None:
        """A copy of the user's, ready to train."""
        if self.extractor is None:
            return None
        if not isinstance(self.extractor, nn.Module):
            raise TypeError(f"extractor must be a torch.nn.Module, but got {type(self.extractor).__name__}.")
        extractor = replicate(self.extractor).cpu()
        if not isinstance(extractor, BatchNormExtractor):
            can_learn = is_untrained(extractor) and any(part.requires_grad for part in extractor.parameters())
            if can_learn and not has_sequences:
                warn(
                    "The extractor has not been trained, and stays frozen. To train it, pass "
                    "BatchNormExtractor.on(network, trainable=True); to keep it frozen, BatchNormExtractor.on(network)."
                )
            trainable = can_learn and has_sequences
            return BatchNormExtractor.on(extractor, trainable=trainable, num_draws=self._num_stored_draws())
        if self.num_draws is not None and check_count("num_draws", self.num_draws) > extractor.num_draws:
            raise ValueError(
                f"num_draws is {self.num_draws}, but the extractor stores {extractor.num_draws}. Lower it."
            )
        for layer in _initialized_standardizers(extractor):
            layer.keeps_units = True
        extractor.training = True  # so that layers in eval mode that cannot learn are noted as frozen
        return extractor.train()

    def _num_stored_draws(self) -> int:
        return 32 if self.num_draws is None else max(check_count("num_draws", self.num_draws), 32)

    def _allows_closed_form(self, noise: Any) -> bool:
        return self.kernel is None and self.mean is None and noise is None

    def _rows_of(self, source: Source, y: Any, known: Known) -> Rows:
        """Each step reads its own batch, so the data may be augmented, and need not fit in memory."""
        index = np.arange(source.size, dtype=np.int64)
        y = targets_of(source, bool(self.verbose)) if y is None else as_numpy("y", y)
        return self._rows(index, self._targets(index, y, known), None)._replace(source=source)

    def _better_of(self, network: Training, x: np.ndarray) -> Training:
        """A wide table of numbers may hold embeddings. It gets the closed form, unless the network validates better.

        The columns keep one scale, unless standardized ones are clearly better.

        :param x: The numbers of the training rows.
        """
        encoding, features = network.rows.encoding.on_one_scale(x)  # type: ignore[union-attr]
        candidates = network.rows._replace(x=features, encoding=encoding), network.rows
        plain, standardized = (ClosedForm(rows, network.options) for rows in candidates)
        best = standardized if standardized.fit.loss < plain.fit.loss - FITTED_TO_VALIDATION else plain
        if network.held is None or network.best.validation is None:
            return best
        left_out = ValidationResult(best.fit.losses(network.held.position).cpu(), torch.zeros(()))
        return network if network.best.validation.beats(left_out, price=FITTED_TO_VALIDATION) else best

    def _network(self, rows: Rows, extractor: BatchNormExtractor | None) -> Training:
        sample, options = rows, self._options()
        if extractor is not None and rows.source is not None and embedder_of(extractor) is not None:
            sample = rows.subset(MAX_ROWS).embedded(extractor.to(self.device).embed)  # type: ignore[arg-type]
            sample, extractor = sample.to(torch.device("cpu")), extractor.cpu()
        elif rows.source is not None:
            sample = rows.sample(MIN_ROWS)
        recipe = {"kind": "dklbn", "likelihood": rows.likelihood, "num_outputs": rows.num_classes or rows.num_outputs}
        recipe |= {"extractor": extractor, "input_shape": tuple(sample.x.shape[1:])}
        recipe |= {"kernel": own_copy("kernel", self.kernel, Kernel), "mean": own_copy("mean", self.mean, Mean)}
        parts = Parts(recipe | {"num_inducing": self.num_inducing, "num_draws": self._num_stored_draws()}).float()
        with PassingGenerator():  # a copy of the likelihood, so that its noise keeps the high start of a network
            y, likelihood = sample.clipped_y.squeeze(-1), copy.deepcopy(parts.likelihood)
            initialize_from_data(parts.model, sample.x, y, likelihood=likelihood)
        if extractor is None:
            rate = 0.01 if rows.x.dim() == 2 else 0.003
        else:
            rate = 0.003 if _takes_padding(extractor) else 0.001  # all of it may be pretrained
        beta = 1.0 if self.beta is None else check_kl_weight(self.beta, "beta")
        return DeepKernelTraining(parts, rows, options, rate, beta, bool(self._num_channels)).run()

    def _draws(self, training: Training) -> Draws:
        return Draws(1, new_seed()) if isinstance(training, ClosedForm) else super()._draws(training)

    def _calibrate(self, predictor: Predictor, training: Training, may_narrow: bool = True) -> None:
        """The familiar inputs are training rows that are left out in turn, or rows that a network has not seen.

        A few held-out rows cannot set a threshold. The score is then of the statistics alone, which hardly overfit.
        """
        super()._calibrate(predictor, training)
        parts, rows = predictor.parts, training.rows
        if isinstance(training, ClosedForm):
            self._novelty = _novelty_score(parts, rows._replace(x=training.fit.x[:, 0]))
            if self._novelty.uses_logits:
                self._novelty.set_left_out_logits(training.fit.left_out(sampled_rows(rows.size)).mean)
            elif not rows.num_classes:
                predictor.noise = training.fit.noise.cpu()
        else:
            held = training.held
            needs_held = embedder_of(parts.model) is not None or (held is not None and held.size >= MIN_FAMILIAR_ROWS)
            self._novelty = _novelty_score(parts, rows, reads_logits=needs_held)
            was_validated = isinstance(training, NetworkTraining) and training.validated.validation
            if needs_held and was_validated and held and held.size > 1:
                earlier = _novelty_score(training.ready(training.validated, training.rest), training.rest)  # type: ignore[attr-defined]
                self._novelty.set_familiar(earlier.part_scores(_novelty_inputs(held)))
        self._novelty.model = parts.model

    def _wrap(self, training: Training) -> None:
        """The backbone is kept apart from the fitted model, which takes its embeddings."""
        super()._wrap(training)
        recipe = self._predictor.parts.recipe
        if isinstance(extractor := recipe.get("extractor"), BackboneExtractor):
            self._backbone, self._input_shape = self._backbone or extractor.detach_backbone(), (len(extractor.center),)
            if not isinstance(self.extractor, BackboneExtractor):  # the head is not the user's
                recipe.update(extractor=None, input_shape=None)

    def _inputs(self, X: Any, new_levels: dict[int, dict[Any, int]] | None = None) -> np.ndarray:
        if self._num_channels:
            X = pad_sequences(list(X))
            if X.size(1) - 1 != self._num_channels:
                raise ValueError(
                    f"The sequences must have {self._num_channels} channels, as in fit, not {X.size(1) - 1}."
                )
        if self._backbone is None:
            return X.numpy() if self._num_channels else super()._inputs(X, new_levels)
        if is_table(X):
            validate_data(self, X, reset=False, skip_check_array=True)
        return as_numpy("X", self._backbone.embed(backbone_inputs(X), verbose=bool(self.verbose)))

    def _reads_batches(self) -> bool:
        return self._backbone is None and not self._num_channels and super()._reads_batches()

    @property
    def backbone_(self) -> nn.Module | None:
        """With a backbone, the module from ``X`` to the embeddings that ``model_`` and :meth:`freeze` take."""
        check_is_fitted(self)
        return self._backbone

    def novelty_score(self, X: Any) -> np.ndarray:
        """For each input, how many standard deviations stranger it is than familiar ones that were not trained on.

        See :class:`~gpytorch_baker.NoveltyScore`.
        """
        inputs, score = self._tensors(X), self._own_novelty()
        like = next(score.model.parameters())
        rows = map(self._predictor.features, inputs)
        return torch.cat([score(x.to(like) if x.is_floating_point() else x) for x in rows]).numpy(force=True)

    def _own_novelty(self) -> NoveltyScore:
        """A copy. For a table it is in float64, as the predictions are."""
        with torch.inference_mode(False):
            return replicate(self._novelty) if self._predictor.inputs is None else replicate(self._novelty).double()

    def is_novel(self, X: Any, false_alarm_rate: float = 0.05) -> np.ndarray:
        """For each input, whether its :meth:`novelty_score` is higher than all but this share of familiar ones."""
        return self.novelty_threshold(false_alarm_rate) < self.novelty_score(X)

    def novelty_threshold(self, false_alarm_rate: float = 0.05) -> float:
        """The :meth:`novelty_score` above which :meth:`is_novel` flags an input."""
        check_is_fitted(self)
        return self._novelty.threshold(false_alarm_rate)

    def freeze(self, *, novelty: bool = False, backbone: bool = False) -> FrozenEstimator:
        """A torch module from :meth:`numeric_inputs` to the predictions, for ``torch.export`` and ONNX.

        :param novelty: Return the :meth:`novelty_score` too, as the last output.
        :param backbone: Put ``backbone_`` in front, so that the module takes its inputs, and not embeddings.
        """
        frozen = super().freeze()
        if backbone and self._backbone is None:
            raise ValueError(
                "backbone=True needs a fit on a backbone. Leave it out: the module has the network already."
            )
        if self._num_channels and self._backbone is None:
            frozen.input_shape = (self._num_channels + 1, None)
        frozen.attach(self._own_novelty() if novelty else None, replicate(self._backbone) if backbone else None)  # type: ignore[type-var]
        return frozen


def _novelty_score(parts: Parts, rows: Rows, reads_logits: bool = True) -> NoveltyScore:
    has_labels = rows.likelihood == "classes" and embedder_of(parts.model) is not None
    likelihood = parts.likelihood if reads_logits else None
    return NoveltyScore(parts.model, _novelty_inputs(rows), likelihood, train_y=rows.y if has_labels else None)


def _novelty_inputs(rows: Rows) -> Tensor | Source:
    return rows.x if rows.source is None else rows.source.take(rows.x)
