"""The slots of a week at which a series never has a value, too regularly for that to be chance."""

import numpy as np

from gatewise.data.series.frequency import DAY, MONDAY, WEEK, FixedStep, Frequency, OpeningHours

_MOST_SLOTS_OF_ONE_SERIES = 7 * 24 * 60


def closed_slots(present: np.ndarray, passed: np.ndarray, starts: np.ndarray, risk: float) -> np.ndarray:
    """For each slot, from how often it had a value, how often it came round, and its start in the week.

    `risk` is the chance to accept that values which are missing at random pass for a closure.
    """
    is_used = present > 0
    missing = (passed[is_used].sum() - present.sum() + 0.5) / (passed[is_used].sum() + 1)
    days, clocks = (np.unique(own, return_inverse=True)[1] for own in np.divmod(starts, DAY))

    def is_proven(trials: np.ndarray) -> np.ndarray:
        return (trials >= 2) & (len(trials) * missing ** trials.astype(np.float64) < risk)

    # A whole day may be missing at once, so its slots are one trial.
    day_trials = np.zeros(days.max() + 1, np.int64)
    np.maximum.at(day_trials, days, passed)
    is_closed = ((np.bincount(days, present) == 0) & is_proven(day_trials))[days]
    clock_trials = np.bincount(clocks, passed * (np.bincount(days, present) > 0)[days])
    is_closed |= ((np.bincount(clocks, present) == 0) & is_proven(clock_trials))[clocks]
    rest = np.flatnonzero(~is_closed)
    is_closed[rest] = ~is_used[rest] & is_proven(passed[rest])
    return is_closed


def times_passed(first: int, count: int, slots: int) -> np.ndarray:
    """How often each slot comes round in `count` steps from the slot `first`."""
    return count // slots + ((np.arange(slots) - first) % slots < count % slots)


def find_opening_hours(times: np.ndarray, slot: int, must_be_full: bool) -> OpeningHours | None:
    """For distinct times in order, in microseconds, and a slot that divides a day.

    Where they `must_be_full`, an open slot has to be in use most of the time, so that one stray time is none.
    """
    clock, count = int(times[0] % slot), WEEK // slot
    steps = (times - MONDAY - clock) // slot
    present, starts = np.bincount(steps % count, minlength=count), np.arange(count) * slot + clock
    passed = times_passed(steps[0], steps[-1] - steps[0] + 1, count)
    is_closed = closed_slots(present, passed, starts, 0.05)
    is_weekend = starts >= 5 * DAY
    # So many series keep to Monday to Friday that one weekend is enough.
    if len(times) >= 10 and passed[is_weekend].all() and (present == passed * ~is_weekend)[~is_closed].all():
        is_closed |= is_weekend
    clocks = np.arange(count) % (DAY // slot)
    is_rare = (2 * present < passed) & (present > 0)
    is_rare |= (2 * np.bincount(clocks, present) < np.bincount(clocks, passed * ~is_closed))[clocks]
    if not is_closed.any() or (must_be_full and is_rare.any()):
        return None
    edges = np.flatnonzero(np.diff(is_closed, prepend=True, append=True)).reshape(-1, 2)
    return OpeningHours(slot=slot, clock=clock, runs=tuple((int(a), int(b - a)) for a, b in edges))


def own_closures(frequency: Frequency, first_tick: int, is_known: np.ndarray) -> np.ndarray | None:
    """Where one series is closed while others are open: a mask over a week of steps from its first."""
    if isinstance(frequency, OpeningHours):
        count = len(frequency.starts)
    elif isinstance(frequency, FixedStep) and DAY % frequency.size == 0:
        count = WEEK // frequency.size
    else:
        return None
    if not 1 < count <= _MOST_SLOTS_OF_ONE_SERIES:
        return None
    steps = np.flatnonzero(is_known)
    starts = (
        frequency.dates(first_tick + np.arange(count) * frequency.size).astype(np.int64) - MONDAY
    ) % WEEK
    passed = times_passed(steps[0], steps[-1] - steps[0] + 1, count)
    # There may be thousands of series, and each is a chance to be wrong.
    is_closed = closed_slots(np.bincount(steps % count, minlength=count), passed, starts, 0.001)
    return is_closed if is_closed.any() else None
