"""A fitted estimator as one torch module."""

from typing import Any

import torch
from torch import Tensor, nn

from .._utils.batches import tensors_of
from .._utils.checks import check_tensor
from .._utils.host import is_traced, replicate
from .._utils.precision import full_precision
from .._utils.rows import as_inputs
from ..draws import stored_draws
from ..export.moments import exported_observations
from ..export.tracing import folding_constants, is_export
from ..likelihoods import ObservationModel
from ..likelihoods.classes import Softmax
from ..likelihoods.transformed import Reweighted
from ..prediction import Frozen, NoveltyScore, Prediction, freeze
from . import storage
from .outputs import Outputs, model_rows, outputs_of
from .predictor import Predictor


class FrozenEstimator(nn.Module):
    """Maps an estimator's ``numeric_inputs`` to its predictions, in float64. ``estimator.freeze()`` makes these.

    A regressor's gives what ``predict(X, return_std=True)`` does, and a classifier's what ``predict_proba`` does. It is
    differentiable in its input, and later changes to the estimator do not reach it. With ``novelty=True`` the
    novelty score follows as one more output.

    :param input_shape: That of one input.
    :param classes: For a classifier, ``S x C``: which of all its classes each class that had any weight is.
    """

    classes: Tensor | None
    input_shape: tuple[int | None, ...]

    def __init__(self, predictor: Predictor, input_shape: tuple[int, ...], classes: Tensor | None) -> None:
        super().__init__()
        self.predictor, self.input_shape = storage.copied(predictor), tuple(input_shape)
        self.frozen = self.predictor.new_frozen()
        self.register_buffer("classes", classes)
        self.training = False

    def __getstate__(self) -> dict[str, Any]:
        return storage.stored(super().__getstate__())

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(storage.restored(state))

    def train(self, mode: bool = True) -> "FrozenEstimator":
        return self

    def attach(self, novelty: NoveltyScore | None, backbone: nn.Module | None) -> None:
        self.register_module("novelty", novelty)
        self.register_module("backbone", backbone and backbone.eval())
        if novelty is not None and (novelty.uses_draws or novelty.uses_logits) and self.predictor.draws.count:
            has_all = self.frozen.num_draws == (stored_draws(novelty.model) or 1)
            self.all_draws = None if has_all else freeze(replicate(novelty.model).to(next(self.frozen.parameters())))
        self.requires_grad_(False)

    def forward(self, x: Any, exposure: Tensor | None = None) -> Any:
        """:param exposure: For counts, one for each row. Default: 1."""
        if is_export(next(iter(tensors_of(x)), None)):
            with folding_constants(self) as real:
                return real._outputs(real._checked(x), exposure)
        with full_precision():
            return self._outputs(self._checked(x), exposure)

    def _checked(self, x: Any) -> Tensor:
        x = x if (backbone := getattr(self, "backbone", None)) is None else backbone(x)
        if not isinstance(x, Tensor):
            check_tensor("x", x)
        sizes = zip(x.shape[1:], self.input_shape, strict=False)
        if x.dim() != 1 + len(self.input_shape) or any(own is not None and size != own for size, own in sizes):
            expected = " x ".join(str(size or "steps") for size in self.input_shape)
            raise ValueError(f"x must be n x {expected}, as numeric_inputs gives it, but has shape {tuple(x.shape)}.")
        return x

    def _prepare_export(self, observations: ObservationModel) -> None:
        observations = observations.inner if isinstance(observations, Reweighted) else observations
        if observations.export_obstacle is not None:
            raise TypeError(f"{observations.export_obstacle} cannot be exported. Give likelihood= one of its names.")
        exported_observations(self.frozen, observations)
        if isinstance(observations, Softmax) and self.predictor.inputs is not None and self.predictor.inputs.has_gaps:
            observations.is_network = False  # a missing value gives even a network a variance

    def _is_valid(self, x: Tensor) -> Tensor:
        """For each row, whether it can be predicted. A graph handles NaN only in columns that had some in training."""
        is_fine, inputs = x.double().isfinite(), self.predictor.inputs
        if inputs is not None:
            columns = torch.arange(x.size(-1))
            has_gaps = torch.isin(columns, torch.tensor(inputs.has_gaps, dtype=torch.long)) | (not is_traced(x))
            is_fine = is_fine | (x.isnan() & has_gaps) | ~torch.isin(columns, inputs.source[~inputs.is_code])
        return is_fine.flatten(1).all(1).cpu()

    def _outputs(self, x: Tensor, exposure: Tensor | None) -> Any:
        frozen, predictor, like = self.frozen, self.predictor, next(self.frozen.parameters())
        x = x.cpu().double() if predictor.inputs is not None else x.to(like) if x.is_floating_point() else x

        runs = []

        def run(rows: Tensor, frozen: Frozen = frozen) -> Outputs:
            rows = model_rows(rows.to(like) if rows.is_floating_point() else rows.to(like.device), predictor.parts)
            own = frozen._prediction(as_inputs(frozen._model, rows, "x"), frozen.likelihood)
            runs.append((rows, outputs_of(own, predictor.parts)))
            return runs[-1][1]

        prediction = Prediction(predictor.observations(predictor.outputs(x, run), exposure=exposure))
        if is_traced(x):
            self._prepare_export(prediction.observations)
        if self.classes is None:
            results = [prediction.observed_mean, prediction.observed_variance.sqrt()]
        else:
            probs = prediction.probs
            results = [probs[..., 1] if probs.dim() > 2 else probs @ self.classes.to(probs)]
        if (novelty := getattr(self, "novelty", None)) is not None:
            rows, raw = runs[0]  # the first is at the rows as they are
            raw = raw if getattr(self, "all_draws", None) is None else run(rows, self.all_draws)  # type: ignore[arg-type]
            results.append(novelty.traced(rows, raw.mean.to(rows.device)).cpu())
        is_valid = self._is_valid(x)
        results = [part.where(is_valid.unsqueeze(-1) if part.dim() > 1 else is_valid, torch.nan) for part in results]
        return tuple(results) if len(results) > 1 else results[0]
