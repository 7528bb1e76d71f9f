"""What a model may declare about itself. Generic code asks through these, and names no concrete model.

A class declares a protocol by having its methods, so a subclass declares whatever its base does.
"""

from collections.abc import Callable
from typing import Any, Protocol, TypeGuard, TypeVar

from torch import Tensor, nn

ProtocolT = TypeVar("ProtocolT")


class HasPosterior(Protocol):
    """A model that names its own posterior."""

    def build_posterior(self) -> nn.Module:
        """The ``Posterior`` under the current draw. Called on a private copy in eval mode, which it may change."""


class HasExtractor(Protocol):
    """A GP on the features of a network. The network can then run under all draws at once, before the GP does."""

    extractor: Any

    def can_drop_extractor(self) -> bool:
        """Whether the GP and its likelihood see nothing of the inputs but ``extractor(inputs)``."""

    def head_depends_on_extractor(self) -> bool:
        """Whether the GP itself changes with the extractor's draw, as its training or inducing inputs then move."""

    def drop_extractor(self) -> None:
        """Turn a private copy into a GP that takes features, under the extractor's current draw."""


class HasBackbone(Protocol):
    """A model that may begin with a network that no draw changes."""

    def input_embedder(self) -> Callable[[Any], Tensor] | None:
        """If it does, a function that runs that network. The model takes the result in the place of its inputs."""


class RunsAllDraws(Protocol):
    """A model whose draws share most of their work."""

    def draw_moments(self, x: Tensor, num_draws: int) -> Any:
        """The latent ``Moments`` of a held copy under its first stored draws, ``num_draws x n x T``."""


class HasStart(Protocol):
    """A model that has its own part in ``initialize_from_data``."""

    def start_actions(self) -> dict[nn.Module, Callable[[Tensor], None]]:
        """What to do, instead of the default, with the first input that reaches each of these submodules."""

    def complete_start(self, x: Tensor, y: Tensor, is_regression: bool, likelihood: nn.Module | None) -> None:
        """Called last, when all parts are set. ``y`` holds the targets or labels of the rows ``x``, ``... x n x T``."""


class StartsFromInputs(Protocol):
    """A part of a model, such as a kernel or a layer, that ``initialize_from_data`` sets from what reaches it."""

    def initialize_from_inputs(self, x: Tensor, y: Tensor | None) -> None:
        """:param y: Regression targets, ``... x n x T``, unless a network has run on the way here."""


class FinishesStart(Protocol):
    """A model, or a part of one, that adjusts what ``initialize_from_data`` has set."""

    def finish_start(self) -> None:
        """Called when all parts are set."""


class ChoosesDraws(Protocol):
    """A model that knows how many draws a prediction needs."""

    def default_draws(self) -> int:
        """That many stratified draws, or with 0 the medians of the random weights."""


class SamplesDraws(Protocol):
    """A model that has no parameters to train, but stores draws from their posterior."""

    def sample_draws(self, max_rounds: int | None, callback: Callable[[int, Tensor], None] | None) -> None:
        """:param callback: Gets the number of each round, and the negative log evidence for each row."""


class CanCollapse(Protocol):
    """A GP on a network's features, which training can move out of the reach of its inducing points."""

    def has_collapsed(self, output: Any) -> bool:
        """Whether it has, by the extractor's output for one batch of training inputs."""


class SumsOverRows(Protocol):
    """A GP whose log marginal likelihood is a sum with a term for each training row."""

    def log_densities(self, index: Tensor) -> Tensor:
        """The terms of these ``m`` rows: ``m x batch_shape``."""

    def row_prior(self, x: Tensor) -> Any:
        """The prior's mean and its kernel's terms at ``x``, with several outputs as a batch."""


class HasRowDim(Protocol):
    """A model whose inputs have their rows elsewhere than in dimension -2 (for a GP) or 0 (for a network)."""

    def row_dim(self, x: Tensor) -> int:
        """The dimension of ``x`` that counts points."""


class FlattensInputs(Protocol):
    """A GP whose ``__call__`` only reshapes the inputs before it does what GPyTorch's does."""

    def as_rows(self, x: Tensor) -> Tensor:
        """``x`` as ``... x n x d``."""


def declares(model: object, protocol: Callable[..., ProtocolT]) -> TypeGuard[ProtocolT]:
    """Whether the class of ``model`` has the methods of ``protocol``."""
    return all(
        hasattr(type(model), name) for name, value in vars(protocol).items() if callable(value) and name[0] != "_"
    )


def inherits(instance: object, base: type, *methods: str) -> bool:
    """Whether ``instance`` is a ``base`` whose class overrides none of these methods."""
    return isinstance(instance, base) and all(getattr(type(instance), m) is getattr(base, m) for m in methods)
