"""The passes that a fit makes over a dataset."""

from typing import Any

import numpy as np
import torch
from narwhals.stable.v2.dependencies import is_into_dataframe
from scipy import sparse

from .._utils.source import Source
from ..nn.backbone import Backbone
from .arrays import as_inputs, as_numpy, joined_targets

NUM_VIEWS = 4


def backbone_inputs(X: Any) -> Any:
    """A table or a list of rows as an array. A tuple is the backbone's arguments, and a dict its keywords."""
    return np.asarray(as_inputs(X)) if is_table(X) or isinstance(X, list) else X


def is_table(X: Any) -> bool:
    """Whether ``X`` has columns that scikit-learn should check. Tokens may come in any length."""
    is_real = isinstance(X, np.ndarray) and X.ndim == 2 and X.dtype.kind == "f"
    return is_real or is_into_dataframe(X) or sparse.issparse(X)


def targets_of(source: Source, verbose: bool) -> np.ndarray | None:
    return joined_targets([y for _, y in source.epoch(verbose=verbose)])


@torch.no_grad()
def embedded(backbone: Backbone, source: Source, is_augmented: bool, verbose: bool) -> tuple[np.ndarray, Any]:
    """The embeddings, ``n x d`` or if augmented ``n x NUM_VIEWS x d``, and the targets or None."""
    views = []
    for _ in range(NUM_VIEWS if is_augmented else 1):
        embeddings, targets = zip(*((backbone(x).cpu(), y) for x, y in source.epoch(verbose=verbose)), strict=True)
        views.append(as_numpy("X", torch.cat(embeddings).float()))
    return np.stack(views, 1) if is_augmented else views[0], joined_targets(targets)
