"""Whether a process that lasts the whole run holds more and more."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

import psutil

from chaos import ChaosError

# By then a process has made every kind of call over every kind of link, and its caches are full.
WARM_UP_EPOCHS = 100
_BLOCKS = 10
_BLOCK_SAMPLES_MIN = 4


class Limit(NamedTuple):
    """How much a measure may rise. What a process holds depends on its rank, its peers and its latest calls."""

    along_trend: float
    # For a run that is too short to show a trend.
    at_once: float


LIMITS = {"descriptors": Limit(4, 24), "threads": Limit(3, 8), "MiB": Limit(2, 16)}


class Sample(NamedTuple):
    epoch: int
    usage: dict[str, float]


def sample(process: psutil.Process, epoch: int) -> Sample:
    memory = process.memory_info()
    private_mib = (memory.rss - memory.shared) / 2**20
    return Sample(epoch, {"descriptors": process.num_fds(), "threads": process.num_threads(), "MiB": private_mib})


def check(name: str, samples: Sequence[Sample]) -> str:
    """Raises ChaosError if the process grew, and otherwise gives its figures."""
    warm = [each for each in samples if each.epoch >= WARM_UP_EPOCHS]
    has_trend = len(warm) >= _BLOCKS * _BLOCK_SAMPLES_MIN
    figures, grown = [], []
    for measure, limit in LIMITS.items():
        level, rise = _trend(warm, measure) if has_trend else _last_rise(samples, measure)
        figures.append(f"{level:.1f} {measure} ({rise:+.1f})")
        if rise > (limit.along_trend if has_trend else limit.at_once):
            grown.append(measure)
    span = f"the trend over {warm[-1].epoch - warm[0].epoch:,} epochs" if has_trend else "too few epochs for a trend"
    summary = f"{name}: {', '.join(figures)}; {span}"
    if grown:
        raise ChaosError(f"growth in {' and '.join(grown)} of {summary}")
    return summary


def _trend(samples: Sequence[Sample], measure: str) -> tuple[float, float]:
    """The last level, and the rise from the first epoch to the last along a line through the medians of blocks."""
    blocks = [samples[len(samples) * i // _BLOCKS : len(samples) * (i + 1) // _BLOCKS] for i in range(_BLOCKS)]
    epochs = [statistics.mean(each.epoch for each in block) for block in blocks]
    levels = [statistics.median(each.usage[measure] for each in block) for block in blocks]
    return levels[-1], statistics.linear_regression(epochs, levels).slope * (samples[-1].epoch - samples[0].epoch)


def _last_rise(samples: Sequence[Sample], measure: str) -> tuple[float, float]:
    """The median of the last third, and how far that is above all earlier samples."""
    series = [each.usage[measure] for each in samples]
    third = max(len(series) // 3, 1)
    level = statistics.median(series[-third:])
    return level, level - max(series[:-third] or series)
