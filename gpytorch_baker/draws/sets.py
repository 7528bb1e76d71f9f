"""K draws of everything that is random in a model."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch.distributed as dist
from torch import nn

from .._utils.checks import check_count
from .._utils.host import ModuleT, replicate
from .._utils.ranks import check_process_group
from .._utils.seeds import generator_for, new_seed
from .module import Draw, RandomModule, random_modules

DEFAULT_NUM_DRAWS = 32


class DrawSet:
    """K draws of every random module in ``model``. This is the one way to run a model under several draws.

    Training goes through the model itself (:meth:`using`). Prediction goes through copies (:meth:`copies`), so that it
    changes nothing while it runs.

    :param seed: Where the draws come from. By default they are the modules' own, which last for one optimizer step.
    :param stratified: With a seed, take the modules' ``stratified_draws`` where they have any.

    >>> import torch
    >>> from gpytorch_baker.kernels import BaKerKernel
    >>> kernel, x = BaKerKernel(2), torch.randn(5, 2)
    >>> draws = DrawSet(kernel, 3)
    >>> with draws.using(1):
    ...     torch.equal(kernel.features(x), list(draws.copies())[1].features(x))
    True
    """

    def __init__(self, model: nn.Module, num_draws: int, seed: int | None = None, stratified: bool = False) -> None:
        self.model, self.num_draws, self.modules = model, num_draws, random_modules(model)
        if seed is None:
            self.draws = [module.draw_set(num_draws, place) for place, module in enumerate(self.modules)]
            for module in self.modules:
                module.draws_per_step = num_draws
        else:
            generator = generator_for(seed)
            seeds = [[new_seed(generator) for _ in self.modules] for _ in range(num_draws)]
            self.draws = [[Draw(each, k) for k, each in enumerate(column)] for column in zip(*seeds, strict=True)]
            for place, module in enumerate(self.modules if stratified else ()):
                if (draws := module.stratified_draws(num_draws, seeds[0][place])) is not None:
                    self.draws[place] = draws

    @property
    def can_batch(self) -> bool:
        """Whether all the draws can be evaluated at once, as a batch."""
        return all(module.batches_draws for module in self.modules)

    def using(self, index: int) -> AbstractContextManager[None]:
        """Within a block, put the model under one of the draws."""
        return using_each(self.modules, [draws[index] for draws in self.draws])

    def copies(self) -> Iterator[Any]:
        """A copy of the model under each draw. They share its parameters and its data."""
        for index in range(self.num_draws):
            replica = replicate(self.model, share_tensors=True)
            for module, draws in zip(random_modules(replica), self.draws, strict=True):
                module.set_draw(draws[index])
            yield replica


@contextmanager
def using_each(modules: Sequence[RandomModule], draws: Sequence[Any]) -> Iterator[None]:
    with ExitStack() as stack:
        for module, draw in zip(modules, draws, strict=True):
            stack.enter_context(module.using(draw))
        yield


def held_copy(model: ModuleT) -> ModuleT:
    """A private copy of ``model`` to predict with: in eval mode, and without gradients. Raise if it cannot predict."""
    model = replicate(model)
    for part in model.modules():
        if isinstance(part, RandomModule):
            part.check_load()
    for module in random_modules(model):
        module.hold()
    model.requires_grad_(False).eval()
    for module in random_modules(model):
        module.accelerate()
    return model


def stored_draws(model: nn.Module) -> int | None:
    """How many different draws ``model`` has, if some are stored rather than sampled."""
    return min((module.max_draws for module in random_modules(model) if module.max_draws is not None), default=None)


def count_draws(model: nn.Module, num_draws: int | None) -> int:
    """``num_draws`` if the model has that many. By default all stored draws; else 32; and 1 if nothing is random."""
    stored = stored_draws(model)
    if num_draws is None:
        return stored or (DEFAULT_NUM_DRAWS if random_modules(model) else 1)
    if stored is not None and check_count("num_draws", num_draws) > stored:
        raise ValueError(
            f"num_draws is {num_draws}, but the model stores {stored} sets of batch-norm statistics or variances. "
            f"Ask for fewer, or build the extractor or the model with num_draws={num_draws}."
        )
    return check_count("num_draws", num_draws)


def synchronize(module: nn.Module) -> None:
    """Give every rank the state of rank 0, with its current draws and the seeds of the next."""
    check_process_group()
    for part in random_modules(module):
        part.refresh()
    state = module.state_dict()
    device = next(module.parameters()).device
    for name, value in state.items():
        received = value.to(device, copy=True)
        dist.broadcast(received, 0)
        state[name] = received
    if dist.get_rank() > 0:
        module.load_state_dict(state)
