"""Predictions at rows with unknown values, as averages over what those values may be."""

from collections.abc import Callable

import torch
from torch import Tensor

from .._utils.host import is_traced
from .encoding import CHUNK_ROWS, NUM_DONORS, Encoding
from .outputs import Outputs


def with_unknowns(
    model: Callable[[Tensor], Outputs], encoding: Encoding, values: Tensor, features: Tensor, widens: bool
) -> Outputs:
    """``model(features)``, widened at the rows where some of the ``values`` are unknown.

    Where training had too few gaps in a column to learn what they mean, the outputs are averaged over its donors, and
    the variance between those is added. Where it had enough, the model's own outputs stand, but if it ``widens``, as a
    regression does, they are made at least as wide as that average.
    """
    outputs, is_unknown = model(features), encoding.is_unknown(values)
    is_learned = torch.isin(encoding.source, torch.tensor(encoding.learned_gaps, dtype=torch.long))

    def averaged(is_drawn: Tensor, rows: Tensor | slice) -> Outputs:
        donors = torch.where(is_drawn[rows], encoding.donors(features[rows], values[rows]), features[rows])
        mean, variance, noise = (p.unflatten(1, (-1, NUM_DONORS)) for p in model(donors.transpose(0, 1).flatten(0, 1)))
        spread = (mean - mean.mean(2, keepdim=True)).square().mean(2) * (NUM_DONORS + 1) / (NUM_DONORS - 1)
        return Outputs(mean.mean(2), variance.mean(2) + spread, noise.mean(2))

    def where_drawn(is_drawn: Tensor, needs_it: Tensor) -> Outputs:
        if is_traced(values):  # a graph cannot choose rows, so it averages all
            pairs = zip(averaged(is_drawn, slice(None)), outputs, strict=True)
            return Outputs(*(torch.where(needs_it.unsqueeze(-1), new, old) for new, old in pairs))
        result = outputs
        for rows in needs_it.nonzero()[:, 0].split(CHUNK_ROWS // NUM_DONORS) if needs_it.any() else ():
            pairs = zip(averaged(is_drawn, rows), result, strict=True)
            result = Outputs(*(old.index_copy(1, rows, new) for new, old in pairs))
        return result

    if not is_traced(values) or set(encoding.has_gaps) - set(encoding.learned_gaps):
        outputs = where_drawn(is_unknown & ~is_learned, (is_unknown & ~is_learned).any(1))
    if widens and encoding.learned_gaps:
        lacking = where_drawn(is_unknown, (is_unknown & is_learned).any(1)).total_variance - outputs.total_variance
        outputs = outputs._replace(variance=outputs.variance + lacking.clamp_min(0))
    return outputs
