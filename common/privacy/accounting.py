"""The epsilon of subsampled Gaussian steps, and the noise for an epsilon."""

import math
import warnings
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from umbel.common.errors import InputError
from umbel.common.privacy_schema import Accountant, Privacy

# Beyond these, PRV's grid takes gigabytes or minutes, and RDP's looser bound stands in.
_PRV_MOST_EPSILON, _PRV_MOST_KINDS = 200.0, 16
_LEAST_NOISE, _MOST_NOISE = 0.01, 1e6


class Spending(NamedTuple):
    """Steps alike: the noise multiplier, the chance of being in a step, and their number."""

    noise: float
    rate: float
    steps: int


History = tuple[Spending, ...]


def with_more(history: Sequence[Spending], more: Spending) -> History:
    alike = sum(each.steps for each in history if each[:2] == more[:2])
    others = [each for each in history if each[:2] != more[:2]]
    return tuple(each for each in (*others, more._replace(steps=more.steps + alike)) if each.steps)


@lru_cache(maxsize=4096)
def epsilon_of(history: History, delta: float, accountant: Accountant) -> float:
    if not history:
        return 0.0
    if any(each.noise < _LEAST_NOISE for each in history):
        return math.inf
    loose = _ask_opacus(history, delta, "rdp")
    if accountant == "rdp" or loose > _PRV_MOST_EPSILON or len(history) > _PRV_MOST_KINDS:
        return loose
    try:
        return _ask_opacus(history, delta, "prv")
    except (RuntimeError, ValueError):
        # Its grid cannot resolve a very small delta.
        return loose


def noise_for(settings: Privacy, rate: float, steps_per_job: int) -> float:
    """The multiplier that the experiment gives, or the least that keeps all jobs within epsilon."""
    if settings.noise is not None:
        return settings.noise
    assert settings.epsilon is not None
    steps = (settings.jobs or 1) * steps_per_job
    return _least_noise(settings.epsilon, settings.delta, settings.accountant, rate, steps)


@lru_cache(maxsize=4096)
def _least_noise(
    epsilon: float, delta: float, accountant: Accountant, rate: float, steps: int
) -> float:
    from scipy.optimize import brentq

    def excess(log_noise: float) -> float:
        spent = epsilon_of((Spending(math.exp(log_noise), rate, steps),), delta, accountant)
        return math.log(min(max(spent, 1e-9), 1e12) / epsilon)

    # From above, as little noise is dear to account for.
    high = 1.0
    while excess(high) > 0:
        if (high := high + 1) > math.log(_MOST_NOISE):
            raise InputError(
                f"privacy.epsilon: the {accountant} accountant cannot show {epsilon:g} at "
                f"delta {delta:g}, whatever the noise; raise either"
            )
    while excess(high - 0.5) <= 0:
        high -= 0.5
    noise = float(f"{math.exp(brentq(excess, high - 0.5, high, xtol=2e-4)):.4g}")
    while epsilon_of((Spending(noise, rate, steps),), delta, accountant) > epsilon:
        noise = float(f"{noise * 1.001:.4g}")
    return noise


def _ask_opacus(history: History, delta: float, name: Accountant) -> float:
    from umbel.common.privacy.library import create_accountant

    accountant = create_accountant(name)
    accountant.history = list(history)
    with warnings.catch_warnings():
        # They say that other orders might give a tighter bound, or that log(1 - rate) is -inf.
        warnings.simplefilter("ignore")
        return max(float(accountant.get_epsilon(delta)), 0.0)
