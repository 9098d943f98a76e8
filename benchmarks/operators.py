"""`--profile`: the time of one of our rounds, by torch operator."""

import time
from contextlib import suppress

from torch.profiler import profile

from benchmarks.comparison import Contender, Result

_MATRIX_KERNELS = ("convolution", "aten::mm", "aten::addmm", "aten::bmm")
_LISTED_OPERATOR_COUNT = 6


class _Finished(Exception):
    """Ends a contender, which would otherwise run indefinitely."""


def measure_operator_percentages(contender: Contender) -> dict[str, float]:
    """Percentages of the round after the warm-up, on the host."""
    profiler, round_times = profile(), list[float]()

    def end_round(result: Result) -> None:
        if not round_times:
            profiler.start()
        round_times.append(time.perf_counter())
        if len(round_times) == 2:
            profiler.stop()
            raise _Finished

    with suppress(_Finished):
        contender(end_round)
    seconds: dict[str, float] = {}
    for event in profiler.key_averages():
        name = "convolutions and matrix products" if any(part in event.key for part in _MATRIX_KERNELS) else event.key
        seconds[name] = seconds.get(name, 0) + event.self_cpu_time_total / 1e6
    total_seconds = round_times[1] - round_times[0]
    largest = dict(sorted(seconds.items(), key=lambda item: -item[1])[:_LISTED_OPERATOR_COUNT])
    largest["other operators"] = sum(seconds.values()) - sum(largest.values())
    largest["Python and NumPy"] = total_seconds - sum(seconds.values())
    return {name: round(100 * part / total_seconds, 1) for name, part in largest.items()}
