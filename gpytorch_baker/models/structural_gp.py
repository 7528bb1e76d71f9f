"""A structural model of one series, whose variances are averaged over."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from gpytorch.constraints import Positive
from gpytorch.kernels import AdditiveKernel, ConstantKernel, CosineKernel, Kernel
from gpytorch.likelihoods import GaussianLikelihood
from scipy import stats
from torch import Tensor

from .._utils.host import clear_caches
from ..draws.variances import DrawnVariances
from ..kernels import CycleKernel, DampedSlopeKernel, JumpKernel, LogTrendKernel, RandomWalkKernel
from ..kernels.matern import MaternKernel
from ..kernels.structural import GOLDEN_RATIO
from ..kernels.terms import covariance_of_terms, terms_of
from ..kernels.wrapper_kernel import Decomposition, WrapperKernel
from ..likelihoods import HeteroskedasticLikelihood
from ..linalg.importance import importance_rounds, resample
from .field_gp import StandardizedMean, checked_rows, default_sizes
from .nearest_neighbor_gp import NearestNeighborGP
from .series import SHARP, SMOOTH, TREND, Name, Series

MAX_DRAWS, DRAWN_ROWS = 24, 6000  # the draws times the rows are at most the second
RECENT_ROWS, EARLIER_ROWS = 288, 96  # the evidence is that of the last rows, and of some spread over the others
NUM_ROUNDS, ROUND_SIZE, CHUNK_ENTRIES = 5, 48, 2**20
MAX_SLOPE_STEPS = 1000
DAMPINGS = (1 / 16, 1 / 3, 3)  # the slopes' lengthscales, over the length of the series
LEVEL_VARIANCE, MIN_NOISE = 1e3, 1e-6  # like all variances below, over a scale that they have in common
MIN_JUMP_ROWS = 3  # on either side. Fewer may be outliers


class Component(NamedTuple):
    """A kernel, and the mean and the deviation of the Normal prior on its log variance."""

    name: Name
    kernel: Kernel
    prior: tuple[float, float]


def _components(series: Series) -> Iterator[Component]:
    """The priors are of the variance that a term adds in one step, or for a season in one period."""
    step, last, column = series.step, series.last, {"active_dims": [series.column]}

    def with_lengthscale(kind: type[Kernel], lengthscale: float, *args: Any) -> Kernel:
        kernel = kind(*args, lengthscale_constraint=Positive(torch.exp, torch.log), **column)
        return kernel.double().initialize(lengthscale=torch.tensor(lengthscale, dtype=torch.float64))

    yield Component(TREND, JumpKernel(last, active_dims=[series.column]), (4.0, 2.0))
    yield Component(TREND, RandomWalkKernel(last, step, **column), (-2.5, 2.0))
    yield Component(TREND, with_lengthscale(MaternKernel, 4 * step, 0.5), (-2.0, 3.0))
    slowing = LogTrendKernel(series.first, series.span / 2, **column)  # its last slope is 1 / (1.5 span)
    yield Component(TREND, slowing, (2 * math.log(1.5 * series.span / step) - 2.5, 3.0))
    for steps in (damping * min(series.span / step, MAX_SLOPE_STEPS) for damping in DAMPINGS):
        yield Component(
            TREND, with_lengthscale(DampedSlopeKernel, steps * step, last), (2 * math.log(steps) - 6.5, 3.0)
        )
    for season in series.seasons:
        period, is_known = season.period, series.is_known(season)
        if not is_known:  # the periodogram is exact to about a quarter of a cycle over the whole series
            whole = step * round(period / step)
            period = whole if abs(series.span / period - series.span / whole) < 0.25 else period
            wave = CosineKernel(**column).double().initialize(period_length=period / 2)
            yield Component(season.period, wave * with_lengthscale(MaternKernel, 4 * period, 0.5), (-3.0, 3.0))
        for smoothness in (SMOOTH, SHARP):
            drifting = CycleKernel(period, smoothness, **column) * RandomWalkKernel(last, period, **column)
            yield Component(season.period, CycleKernel(period, smoothness, **column), (-1.0 if is_known else -3.0, 2.5))
            yield Component(season.period, drifting, (-4.0 if is_known else -6.0, 2.0))
    yield from (Component(name, kernel, (-4.0, 3.0)) for name, kernel in series.calendar_kernels().items())


class DrawnScaleKernel(WrapperKernel):
    """Any kernel times one of some drawn ``variances``."""

    def __init__(self, base_kernel: Kernel, variances: DrawnVariances, place: int) -> None:
        super().__init__()
        self.base_kernel, self.variances, self.place = base_kernel, variances, place

    def decompose(self, x: Tensor) -> Decomposition:
        log_amplitude = torch.zeros_like(x[..., :1]) + self.variances.current[self.place].log() / 2
        return Decomposition(x, log_amplitude)


class DrawnNoiseLikelihood(HeteroskedasticLikelihood):
    """Gaussian noise whose variance is the last of some drawn ``variances``."""

    def __init__(self, variances: DrawnVariances) -> None:
        GaussianLikelihood.__init__(self)
        self.variances, self.known_noise = variances, None

    def noise_at(self, x: Tensor) -> Tensor:
        return torch.zeros_like(x[..., 0]) + self.variances.current[-1]

    def initialize_from_inputs(self, x: Tensor, y: Tensor | None) -> None:
        """It has no field to start."""


class StructuralKernel(AdditiveKernel):
    """The sum of the components of a series, and last its level.

    :ivar names: For each of the ``kernels``, the part of the series that it belongs to.
    """

    def __init__(self, components: Sequence[Component], variances: DrawnVariances, series: Series) -> None:
        kernels = [*(each.kernel for each in components), ConstantKernel().initialize(constant=torch.ones(()))]
        super().__init__(*(DrawnScaleKernel(kernel, variances, place) for place, kernel in enumerate(kernels)))
        self.names, self.series = [*(each.name for each in components), TREND], series

    def stationary_inputs(self, x: Tensor) -> Tensor:
        """The rows of the last few cycles are near, and more so at the same phase."""
        t, periods = x[..., self.series.column, None], [season.period for season in self.series.seasons]
        unit = max(periods[:2], default=self.series.step)
        return torch.cat([t / unit, *(CycleKernel(period).stationary_inputs(t) for period in periods)], -1)


class StructuralGP(NearestNeighborGP):
    r"""A structural model of a series: a level that wanders and can jump, damped slopes, and seasons that drift.

    .. math:: k(t, t') = \sum_j v_j \, k_j(t, t'), \qquad \log v_j \sim N(m_j, s_j^2)

    A short series cannot decide the variances :math:`v_j`, so they are not fitted. :func:`~gpytorch_baker.fit` samples
    their posterior by importance sampling, with their common scale integrated out, and stores the result as the
    model's draws. That takes the last 288 rows and 96 earlier ones, so it costs the same for any longer series. Up to
    four jumps are placed where a step in the level is significant. Predictions use all rows: exactly up to 3,000, and
    beyond from neighbours. The times may repeat and have gaps.

    :param train_x: The times, ``n`` or ``n x 1``. Use float64.
    :param periods: Seasons that are always tried, in the units of the times. Others come from the periodogram.
    :param num_draws: Default: 6,000 over the number of rows, from 2 to 24.
    :param options: Those of :class:`NearestNeighborGP`, such as ``weights``.
    :ivar log_evidence: After a fit, that of those rows, up to a constant that depends only on their number.

    >>> from gpytorch_baker import fit, predict
    >>> t = torch.arange(48.0, dtype=torch.float64)
    >>> model = fit(StructuralGP(t[:40], (10 * (t % 4 == 0) + 0.1 * torch.randn(48))[:40], periods=[4]))
    >>> predict(model, t[40:44]).mean.round().abs()
    tensor([10.,  0.,  0.,  0.], dtype=torch.float64)
    """

    def __init__(
        self,
        train_x: Tensor,
        train_y: Tensor,
        *,
        periods: Sequence[float] = (),
        num_draws: int | None = None,
        series: Series | None = None,
        **options: Any,
    ) -> None:
        x, y = checked_rows(train_x, train_y)
        if y.dim() > 1 or (series is None and x.size(-1) > 1):
            raise ValueError("A StructuralGP takes one column of times, and one target. For more, use a FieldGP.")
        series = series or Series.of(x, y, 0, periods)
        components = list(_components(series))
        variances = DrawnVariances(len(components) + 2, num_draws or default_draws(len(x)))
        kernel, sizes = StructuralKernel(components, variances, series), default_sizes(4, 1)
        super().__init__(
            x, y, DrawnNoiseLikelihood(variances), kernel, mean=StandardizedMean(y, None), **sizes | options
        )
        self.register_buffer("prior", torch.tensor([*(each.prior for each in components), (-1.5, 2.0)]).mT, False)
        self.log_evidence = -math.inf
        self.requires_grad_(False).to(x.device, x.dtype)

    def evidence_rows(self) -> Tensor:
        """The rows that weigh the draws, with the latest last."""
        order = self.train_inputs[0][:, self.covar_module.series.column].argsort(stable=True)
        earlier = order[:-RECENT_ROWS]
        if len(earlier) > EARLIER_ROWS:  # even steps could meet a season at only one phase
            earlier = earlier[(torch.arange(EARLIER_ROWS).double() * GOLDEN_RATIO % 1 * len(earlier)).long().unique()]
        return torch.cat([earlier, order[-RECENT_ROWS:]])

    @torch.no_grad()
    def sample_draws(self, max_rounds: int | None, callback: Callable[[int, Tensor], None] | None) -> None:
        """Store draws from the posterior. :func:`~gpytorch_baker.fit` calls this."""
        x, jumps = self.train_inputs[0], self.covar_module.kernels[0].base_kernel
        rows, steps = self.evidence_rows(), itertools.count()
        num_rounds = NUM_ROUNDS * (1 + (len(rows) < len(x)))  # a long series moves the variances further from the prior

        def run() -> _Evidence:
            evidence = _Evidence(self, rows)
            rounds = importance_rounds(evidence, evidence.prior[0], ROUND_SIZE * (1 + (len(rows) < RECENT_ROWS // 2)))
            for points, log_weights in itertools.islice(rounds, min(num_rounds, max_rounds or num_rounds)):
                self.log_evidence = log_weights.logsumexp(0).item()
                self._store(evidence, points[resample(log_weights, len(self.likelihood.variances.table))])
                if callback is not None:
                    callback(next(steps), x.new_tensor(-self.log_evidence / len(rows)))
            return evidence

        jumps.set_jumps([], 0.0)
        if times := run().jump_times(self.likelihood.variances.table[0], len(jumps.times) - 1):
            jumps.set_jumps(times, len(times) / self.covar_module.series.span)
            run()

    def _store(self, evidence: "_Evidence", points: Tensor) -> None:
        """Given the others, the common scale is an inverse Gamma. Each draw takes another of its quantiles."""
        relative, variances = evidence.variances(points), self.likelihood.variances
        shares = (0.5 + GOLDEN_RATIO * np.arange(len(points))) % 1 * (1 - 1 / len(points)) + 0.5 / len(points)
        scales = evidence.solve(relative)[1] / relative.new_tensor(stats.chi2.ppf(shares, evidence.degrees))
        variances.table = (relative * scales.unsqueeze(-1)).to(variances.table)
        variances.redraw(0, index=0)
        clear_caches(self)


def default_draws(num_rows: int) -> int:
    return min(max(DRAWN_ROWS // num_rows, 2), MAX_DRAWS)


class _Evidence:
    """The marginal likelihood of some rows of a model, as a function of the standard scores of its log variances."""

    def __init__(self, model: StructuralGP, rows: Tensor) -> None:
        x, kernel, self.prior = model.train_inputs[0][rows], model.covar_module, model.prior.double()
        self.times, self.y = x[:, kernel.series.column], (model.train_targets[rows] - model.mean_module(x)).double()
        noise = torch.ones_like(self.y) if model.weights is None else 1 / model.weights[rows].double()
        matrices = [covariance_of_terms(terms_of(term.base_kernel, x)) for term in kernel.kernels]
        self.matrices, self.degrees = torch.stack([*matrices, noise.diag_embed()]), max(len(rows) - 1, 1)
        self.floor = MIN_NOISE**2 * model.get_buffer("mean_module.unit").double().square()  # for equal targets

    def __call__(self, points: Tensor) -> Tensor:
        log_roots, squares = self.solve(self.variances(points))
        return (-log_roots - self.degrees / 2 * squares.log()).nan_to_num(-1e30, -1e30, -1e30)

    def variances(self, points: Tensor) -> Tensor:
        """Over their common scale, with the level's before the noise's."""
        own = (self.prior[0] + self.prior[1] * points).exp()
        return torch.cat([own[:, :-1], torch.full_like(own[:, :1], LEVEL_VARIANCE), own[:, -1:] + MIN_NOISE], 1)

    def solve(self, variances: Tensor) -> tuple[Tensor, Tensor]:
        """Half the log determinant of each covariance, infinite if rounding has spoilt it, and the whitened squares."""
        results = []
        for chunk in variances.split(max(CHUNK_ENTRIES // self.matrices[0].numel(), 1)):
            factor, failed = torch.linalg.cholesky_ex(torch.tensordot(chunk, self.matrices, 1))
            squares = torch.linalg.solve_triangular(factor, self.y.unsqueeze(-1), upper=False).square().sum((1, 2))
            log_roots = factor.diagonal(dim1=1, dim2=2).log().sum(1).where(failed == 0, math.inf)
            results.append(torch.stack([log_roots, squares + self.floor]))
        return tuple(torch.cat(results, 1))  # type: ignore[return-value]

    def jump_times(self, variances: Tensor, count: int) -> list[float]:
        """Greedily, where a step explains more than chance would among all times, and more than one outlier does."""
        precision = torch.linalg.inv(torch.tensordot(variances.double(), self.matrices, 1))
        distinct, found = self.times.unique()[MIN_JUMP_ROWS - 1 : 1 - MIN_JUMP_ROWS], []
        times = distinct[:-1] / 2 + distinct[1:] / 2
        designs = torch.cat([self.times.unsqueeze(-1) > times, torch.eye(len(self.y), device=times.device)], 1).double()
        least = 1e-6 * (precision @ designs * designs).sum(0)  # of what has been taken, only rounding is left
        for _ in range(2 * count if len(times) else 0):
            weighted = precision @ designs
            information = (weighted * designs).sum(0).clamp_min(least)
            score, best = ((self.y @ weighted).abs() / information.sqrt()).max(0)
            if score < 1 + math.sqrt(2 * math.log(len(self.y))):
                break
            found += [times[best].item()] if best < len(times) else []
            precision = precision - weighted[:, best].outer(weighted[:, best]) / information[best]
        return found[:count]
