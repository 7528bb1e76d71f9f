"""A fitted estimator as one torch module."""

from typing import Any

import torch
from torch import Tensor, nn

from .._utils.checks import check_tensor
from .._utils.host import is_traced
from .._utils.precision import full_precision
from .._utils.rows import as_inputs
from ..export.moments import exported_observations
from ..export.tracing import folding_constants, is_export
from ..likelihoods import ObservationModel
from ..likelihoods.classes import Softmax
from ..likelihoods.transformed import Reweighted
from ..posteriors import NeighborPosterior
from ..posteriors.exact import MAX_DENSE_SIZE
from ..prediction import Prediction
from . import storage
from .outputs import Outputs, model_rows, outputs_of
from .predictor import Predictor


class FrozenEstimator(nn.Module):
    """Maps an estimator's ``numeric_inputs`` to its predictions, in float64. ``estimator.freeze()`` makes these.

    A regressor's gives what ``predict(X, return_std=True)`` does, and a classifier's what ``predict_proba`` does. It is
    differentiable in its input, and later changes to the estimator do not reach it.

    :param input_shape: That of one input.
    :param classes: For a classifier, ``S x C``: which of all its classes each class that had any weight is.
    """

    classes: Tensor | None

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

    def forward(self, x: Tensor, exposure: Tensor | None = None) -> Any:
        """:param exposure: For counts, one for each row. Default: 1."""
        if not isinstance(x, Tensor):
            check_tensor("x", x)
        if x.shape[1:] != self.input_shape:
            expected = " x ".join(map(str, self.input_shape))
            raise ValueError(f"x must be n x {expected}, as numeric_inputs gives it, but has shape {tuple(x.shape)}.")
        if is_export(x):
            if isinstance(self.frozen.posteriors[0], NeighborPosterior):
                raise TypeError(
                    'An estimator on route="neighbors" cannot be exported, since no graph can search. Fit it with '
                    f'route="variational", or for up to {MAX_DENSE_SIZE:,} rows with route="dense".'
                )
            with folding_constants(self) as real:
                return real._outputs(x, exposure)
        with full_precision():
            return self._outputs(x, exposure)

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

        def run(rows: Tensor) -> Outputs:
            rows = rows.to(like) if rows.is_floating_point() else rows.to(like.device)
            own = frozen._prediction(
                as_inputs(frozen._model, model_rows(rows, predictor.parts), "x"), frozen.likelihood
            )
            return outputs_of(own, predictor.parts)

        prediction = Prediction(predictor.observations(predictor.outputs(x, run), exposure=exposure))
        if is_traced(x):
            self._prepare_export(prediction.observations)
        is_valid = self._is_valid(x)
        if self.classes is not None:
            return (prediction.probs @ self.classes.to(prediction.probs)).where(is_valid.unsqueeze(-1), torch.nan)
        is_valid = is_valid.unsqueeze(-1) if prediction.latent.mean.size(-1) > 1 else is_valid
        moments = prediction.observed_mean, prediction.observed_variance.sqrt()
        return tuple(part.where(is_valid, torch.nan) for part in moments)
