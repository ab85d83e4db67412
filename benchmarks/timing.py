"""Timing calls that run in this process."""

import statistics
import time


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def times_in_turns(calls, rounds):
    """For each call, the median over the rounds of its best of three."""
    times = [[min(seconds(call) for _ in range(3)) for call in calls] for _ in range(rounds)]
    return list(map(statistics.median, zip(*times, strict=True)))
