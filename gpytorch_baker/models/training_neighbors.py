"""The neighbours of the training rows, which follow the kernel as it is learned."""

import numpy as np
import torch
from gpytorch.kernels import Kernel
from torch import Tensor, nn

from ..bridge import bridges
from ..bridge.bridge import at_medians
from ..draws import held_copy
from ..posteriors.neighborhoods import Neighborhoods, Transient, embed

NUM_PROBES = 128
MAX_DRIFT = 0.2  # the standard deviation, over pairs of neighbours, of the change in their log distance


class TrainingNeighbors(nn.Module):
    """Searches in the space of the kernel as it once was, and anew when the distances between neighbours have changed.

    An old search gives a valid approximation too, only a coarser one. Random frequencies stand at their medians here.

    :ivar snapshot: The kernel's parameters at the time of the search, or zeros. The search itself is not stored.
    :ivar interval: The distances are compared at one in so many calls.
    """

    snapshot: Tensor
    interval = 1

    def __init__(self, kernel: Kernel) -> None:
        super().__init__()
        self.register_buffer("snapshot", torch.zeros_like(_flat_parameters(kernel)))
        self._cache = Transient()

    @torch.no_grad()
    def forward(self, kernel: Kernel, x: Tensor, batch_shape: torch.Size, index: Tensor, count: int) -> Tensor:
        """The earlier neighbours of the rows ``index`` of ``x``: see ``Neighborhoods``."""
        cache = self._cache
        if len(self.snapshot) != sum(map(torch.numel, kernel.parameters())) or not self.snapshot.any():
            self.snapshot = _flat_parameters(kernel)
        if cache.get("x") is not x or not torch.equal(cache["snapshot"], self.snapshot):
            self._search(kernel, x, batch_shape, count)
        if cache["calls"] % self.interval == 0 and self._has_drifted(kernel, batch_shape):
            self.snapshot = _flat_parameters(kernel)
            self._search(kernel, x, batch_shape, count)
        cache["calls"] += 1
        return cache["search"].of_rows(index, count)

    def _has_drifted(self, kernel: Kernel, batch_shape: torch.Size) -> bool:
        with at_medians(kernel):
            new, old = _distances(kernel, self._cache["pairs"], batch_shape), self._cache["distances"]
        changes = np.ma.log(np.ma.array(new, mask=(new <= 0) | (old <= 0)) / old)
        return bool((changes.std(-1).filled(0) > MAX_DRIFT).any())

    def _search(self, kernel: Kernel, x: Tensor, batch_shape: torch.Size, count: int) -> None:
        self._cache.clear()  # before the next takes as much memory again
        kernel = held_copy(kernel)
        nn.utils.vector_to_parameters(self.snapshot.clone(), kernel.parameters())
        for bridge in bridges(kernel):
            bridge.set_draw(torch.zeros_like(bridge.noise))
        search = Neighborhoods(kernel, x, batch_shape)
        probes = x[search.order[:NUM_PROBES]]
        neighbors = search.of_points(kernel, probes, count)[..., min(count, len(x)) - 1]  # the last of the nearest
        pairs = torch.stack([probes.expand(*batch_shape, -1, -1), x[neighbors.movedim(0, -1)]], -2).flatten(-3, -2)
        distances = _distances(kernel, pairs, batch_shape)
        self._cache.update(
            x=x, snapshot=self.snapshot.clone(), search=search, pairs=pairs, distances=distances, calls=0
        )


def _flat_parameters(kernel: Kernel) -> Tensor:
    parameters = list(kernel.parameters())
    return nn.utils.parameters_to_vector(parameters).detach() if parameters else torch.zeros(0)


def _distances(kernel: Kernel, pairs: Tensor, batch_shape: torch.Size) -> np.ndarray:
    """Between each even row and the next: ``T x m``."""
    points, _ = embed(kernel, pairs, batch_shape)
    return np.linalg.norm(points[:, ::2] - points[:, 1::2], axis=-1)
