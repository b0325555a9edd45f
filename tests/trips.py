"""Counts round trips among the emulator's calls, after ``cloud.latency(LATENCY)``."""

LATENCY = 0.15


def round_trips(calls, latency=LATENCY):
    """The longest chain of calls of which each could have waited for the reply to the one before.

    A busy machine can only raise the count, by spreading out calls that were sent together.
    """
    trips, free_at = 0, float("-inf")
    for time in sorted(call.time for call in calls):
        if time >= free_at:
            trips, free_at = trips + 1, time + latency
    return trips
