"""How much each of the user's columns matters to a fitted model."""

import numpy as np
import torch
from torch import Tensor

from .encoding import Sphere
from .outputs import observations_of
from .predictor import Predictor

NUM_ROWS = 256


@torch.no_grad()
def importances(predictor: Predictor, num_columns: int) -> np.ndarray:
    """Sobol's total effects, scaled to sum to 1.

    That of a column is the mean squared change of the prediction at training rows, when the column takes the value of
    another row. The prediction is the latent mean in standard units, or the probabilities of the classes.
    """
    encoding = predictor.inputs
    assert encoding is not None and encoding.rows is not None
    rows, effects = encoding.rows[:NUM_ROWS], np.zeros(num_columns)

    def predictions(features: Tensor) -> Tensor:
        latent = predictor.corrected(predictor.run(features), features).latent
        if predictor.targets is not None:
            return latent.mean.mean(0)
        return observations_of(predictor.parts.likelihood, latent).approximate_log_probs().exp().mean(0)

    expected = predictions(rows)
    for column in encoding.source.unique().tolist():
        changed = torch.where(encoding.source == column, rows.roll(1, 0), rows)
        effects[column] = (predictions(changed) - expected).square().sum()
    for part in (part for part in encoding.parts if isinstance(part, Sphere)):
        effects[[part.column, part.latitude]] = effects[part.column] / 2
    return effects / (effects.sum() or 1)
