"""The objective of BaKer-Nets."""

from typing import Any

import gpytorch
import torch
from gpytorch import likelihoods
from torch import Tensor, nn

from .._utils.checks import check_count, check_kl_weight, check_tensor
from .._utils.precision import full_precision
from ..bridge import bridges
from ..bridge.kl_term import KLMarker, log_prior
from ..draws import RandomModule, clock
from ..likelihoods import observation_model
from ..likelihoods.classes import Classes
from ..linalg.moments import Moments
from ..nn.tempering import default_kl_weight

_MAX_GRADIENTS_PER_STEP = 100


class NetworkELBO(gpytorch.Module):
    r"""The evidence lower bound of a network with bridges, per data point (Xue and Wu, Eq. 15, for one draw).

    .. math:: \frac{1}{B} \sum_{i=1}^B \log p(y_i \mid f(x_i)) - \frac{\lambda_t}{n} KL(q \| p\, p')
        + \frac{1}{n} \log p(\text{hyperparameters}), \qquad \lambda_t = \lambda \min(1, (t + 1) / T)

    after :math:`t` optimizer steps. Each bridge's KL is also multiplied by its own ``kl_weight``. Maximize it.

    :param likelihood: A GPyTorch likelihood.
    :param model: Any module that returns ``... x B x num_outputs``.
    :param num_data: :math:`n`, the size of the whole training set.
    :param kl_weight: :math:`\lambda`. 1 is the true ELBO, which collapses a wide network onto its prior. The default
        is the weight of :func:`~gpytorch_baker.nn.temper`, or 1 if all the layers were given a ``kl_weight``.
    :param warmup_steps: :math:`T`, or 0 for none. The count :math:`t` is in this module's ``state_dict``.

    >>> from gpytorch_baker.nn import BaKerNet
    >>> net, x, y = BaKerNet(3, 1, widths=[50]), torch.randn(10, 3), torch.randn(10)
    >>> elbo = NetworkELBO(likelihoods.GaussianLikelihood(), net, num_data=10, kl_weight=0.1, warmup_steps=4)
    >>> (-elbo(net(x), y)).backward()
    >>> torch.optim.Adam(elbo.parameters()).step()
    >>> elbo.kl_factor
    0.05
    """

    _kl_weight: float

    def __init__(
        self,
        likelihood: likelihoods.Likelihood,
        model: nn.Module,
        num_data: int,
        *,
        kl_weight: float | None = None,
        warmup_steps: int = 0,
    ) -> None:
        super().__init__()
        if not isinstance(likelihood, likelihoods.Likelihood):
            raise TypeError(f"likelihood must be a GPyTorch likelihood, but got {type(likelihood).__name__}.")
        if not isinstance(model, nn.Module) or isinstance(model, gpytorch.models.GP):
            raise TypeError(
                f"model must be a network that returns a tensor, but got {type(model).__name__}. For a GP use "
                "VariationalELBO or ExactMarginalLogLikelihood, which count the KL of its layers too."
            )
        self.likelihood = likelihood
        self.model = model
        self.num_data = check_count("num_data", num_data)
        self.kl_weight = default_kl_weight(model, num_data) if kl_weight is None else kl_weight
        self.warmup = Warmup(check_count("warmup_steps", warmup_steps, minimum=0))

    @property
    def kl_weight(self) -> float:
        return self._kl_weight

    @kl_weight.setter
    def kl_weight(self, value: float) -> None:
        self._kl_weight = check_kl_weight(value)

    @property
    def kl_factor(self) -> float:
        r""":math:`\lambda_t`: the objective subtracts ``kl_factor * kl_divergence(model) / num_data``."""
        return self.kl_weight * self.warmup.progress

    def forward(self, output: Tensor, target: Tensor, **kwargs: Any) -> Tensor:
        """The objective, with the leading shape of ``output``.

        :param output: ``... x B x num_outputs``
        :param target: ``B`` for one output or for class labels, else ``B x num_outputs``; leading dimensions optional.
        :param kwargs: For the likelihood, such as the ``noise`` of a ``FixedNoiseGaussianLikelihood``.
        """
        check_tensor("The network's output", output, in_step=True)
        check_tensor("target", target, in_step=True)
        if output.dim() == 0 or output.numel() == 0:
            raise ValueError(f"The network's output needs a row for each point, but has shape {tuple(output.shape)}.")
        f = output.to(torch.promote_types(output.dtype, torch.float32))
        with full_precision():
            fit = self._log_likelihood(f.unsqueeze(-1) if f.dim() == 1 else f, target, kwargs).mean(-1)
            kl = sum(bridge.kl_weight * bridge.kl_divergence() for bridge in bridges(self.model, self.likelihood))
            added = sum(term.loss() for term in self.added_loss_terms() if not isinstance(term, KLMarker))
            value = fit + (log_prior(self) - self.kl_factor * kl) / self.num_data - added
        self.warmup.watch(value)
        return value

    def _log_likelihood(self, f: Tensor, y: Tensor, options: dict[str, Any]) -> Tensor:
        """Of each row, ``... x B``, for outputs ``... x B x T``."""
        if isinstance(self.likelihood, likelihoods.FixedNoiseGaussianLikelihood):
            noise = options.get("noise", self.likelihood.noise_covar.noise)
            if noise.shape not in (f.shape[:-1], f.shape[-2:-1]):
                raise ValueError(
                    f"The noise has shape {tuple(noise.shape)}. Pass noise=, one for each of the batch's rows."
                )
        latent = Moments(f.unsqueeze(0), torch.zeros_like(f).unsqueeze(0))
        model = observation_model(self.likelihood, latent, **options)
        if options and not model.takes_options:
            raise TypeError(f"A {type(self.likelihood).__name__} takes no {', '.join(options)}. Leave it out.")
        if y.is_floating_point() and not isinstance(model, Classes):
            check_tensor("target", y, f.dtype, in_step=True)
        return model.log_likelihood(f, y)


class Warmup(RandomModule):
    """Counts the optimizer steps that an objective has gone into, through the hook that also ends draws."""

    _counters = ("steps",)

    def __init__(self, length: int) -> None:
        super().__init__()
        self.length = length
        self.steps = self._gradients = 0

    @property
    def is_random(self) -> bool:
        return False

    @property
    def progress(self) -> float:
        return min(1.0, (self.steps + 1) / max(self.length, 1))

    def step(self) -> None:
        """Count a step. Only loops without a :mod:`torch.optim` optimizer, or with ``auto_redraw`` off, call this."""
        self.steps, self._gradients = self.steps + 1, 0

    def end_draw(self) -> None:
        self.step()

    def watch(self, objective: Tensor) -> None:
        if self.length and objective.requires_grad:
            objective.register_hook(self._on_gradient)
            clock.watch(self, objective)

    def _on_gradient(self, _: Tensor) -> None:
        self._gradients += 1
        if self._gradients > _MAX_GRADIENTS_PER_STEP and self.progress < 1:
            self.warn_once(
                "stalled",
                f"The KL's warm-up has seen no optimizer step in {_MAX_GRADIENTS_PER_STEP} gradients, so it stands "
                "still. If you update by hand or with auto_redraw off, call elbo.warmup.step() after each update.",
            )

    def extra_repr(self) -> str:
        return f"step {self.steps} of {self.length}"
