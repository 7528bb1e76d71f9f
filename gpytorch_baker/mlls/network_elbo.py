"""The objective of BaKer-Nets."""

from typing import Any

import gpytorch
import torch
from gpytorch import likelihoods
from torch import Tensor, nn

from .._checks import check_count, check_kl_weight, check_tensor
from .._data import full_precision
from .._host import GaussianLikelihoodBase, OneDimensionalLikelihood
from .._ledger import Ledger, log_prior
from ..bridge import bridges
from ..draws import RandomModule
from ..likelihoods import label_log_probs, softmax_logits, task_noise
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
        output, target = check_tensor("The network's output", output), check_tensor("target", target)
        if output.dim() == 0 or output.numel() == 0:
            raise ValueError(f"The network's output needs a row for each point, but has shape {tuple(output.shape)}.")
        f = output.to(torch.promote_types(output.dtype, torch.float32))
        with full_precision():
            fit = _log_prob(self.likelihood, f.unsqueeze(-1) if f.dim() == 1 else f, target, **kwargs).mean(-1)
            kl = sum(bridge.kl_weight * bridge.kl_divergence() for bridge in bridges(self.model))
            added = sum(term.loss() for term in self.added_loss_terms() if not isinstance(term, Ledger))
            value = fit + (log_prior(self) - self.kl_factor * kl) / self.num_data - added
        self.warmup.watch(value)
        return value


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

    def _on_gradient(self, _: Tensor) -> None:
        self.spend()
        self._gradients += 1
        if self._gradients > _MAX_GRADIENTS_PER_STEP and self.progress < 1:
            self.warn_once(
                "stalled",
                f"The KL's warm-up has seen no optimizer step in {_MAX_GRADIENTS_PER_STEP} gradients, so it stands "
                "still. If you update by hand or with auto_redraw off, call elbo.warmup.step() after each update.",
            )

    def extra_repr(self) -> str:
        return f"step {self.steps} of {self.length}"


def _log_prob(likelihood: likelihoods.Likelihood, f: Tensor, y: Tensor, **kwargs: Any) -> Tensor:
    """The log likelihood of each row, ``... x B``, for outputs ``... x B x T``."""
    is_softmax = isinstance(likelihood, likelihoods.SoftmaxLikelihood)
    is_probit = type(likelihood).forward is likelihoods.BernoulliLikelihood.forward
    is_multitask = isinstance(likelihood, likelihoods.MultitaskGaussianLikelihood)
    if kwargs and (is_softmax or is_probit or is_multitask or isinstance(likelihood, likelihoods.GaussianLikelihood)):
        raise TypeError(f"A {type(likelihood).__name__} takes no {', '.join(kwargs)}. Leave it out.")
    if isinstance(likelihood, (GaussianLikelihoodBase, OneDimensionalLikelihood)):
        expected = likelihood.num_tasks if is_multitask else 1
        if f.size(-1) != expected:
            raise ValueError(
                f"The network has {f.size(-1)} outputs, but its {type(likelihood).__name__} takes {expected}. For "
                "several outputs use a MultitaskGaussianLikelihood or a SoftmaxLikelihood of that size."
            )

    if is_softmax:
        return _pick(softmax_logits(likelihood, f).log_softmax(-1), y)
    if is_probit:
        return _pick(torch.special.log_ndtr(torch.cat([-f, f], -1)), y)
    y = check_tensor("target", y, f.dtype) if y.is_floating_point() else y.to(f.dtype)
    if is_multitask:  # its forward would drop the correlations between the tasks' noise, which predict uses
        _check_target(y, f.shape if f.size(-1) > 1 else f.shape[:-1], 2 if f.size(-1) > 1 else 1)
        return torch.distributions.MultivariateNormal(f, task_noise(likelihood, f)).log_prob(
            y if f.size(-1) > 1 else y.unsqueeze(-1)
        )

    if isinstance(likelihood, likelihoods.FixedNoiseGaussianLikelihood):
        noise = kwargs.get("noise", likelihood.noise_covar.noise)
        if noise.shape not in (f.shape[:-1], f.shape[-2:-1]):
            raise ValueError(
                f"The noise has shape {tuple(noise.shape)}. Pass noise=, one for each of the batch's rows."
            )
    given = likelihood.forward(f.squeeze(-1), **kwargs)
    if given.batch_shape != f.shape[:-1]:
        raise ValueError(
            f"The likelihood must give one distribution per row, {tuple(f.shape[:-1])}, but gave "
            f"{tuple(given.batch_shape)}. Check its batch_shape, and wrap several outputs in Independent."
        )
    _check_target(y, given.batch_shape + given.event_shape, 1 + len(given.event_shape))
    return given.log_prob(y)


def _pick(log_probs: Tensor, y: Tensor) -> Tensor:
    _check_target(y, log_probs.shape[:-1], 1)
    return label_log_probs(log_probs, y, "target")


def _check_target(y: Tensor, shape: torch.Size, min_dims: int) -> None:
    if y.dim() < min_dims or y.shape != shape[-y.dim() :]:
        raise ValueError(
            f"target must have shape {tuple(shape[-min_dims:])}, one for each row of the output, but got "
            f"{tuple(y.shape)}. Give one output, or class labels, as a vector."
        )
