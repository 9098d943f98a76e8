"""Time our code and a peer alternately, each in its own process with its own allocator and peak memory."""

import multiprocessing
import resource
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from typing import Any

import torch

Result = dict[str, Any]
EndRound = Callable[[Result], None]
# A contender sets itself up, then works round after round, and passes each round's result to its argument.
# The first round is a warm-up and is not timed.
Contender = Callable[[EndRound], None]


@dataclass(frozen=True)
class Options:
    device: str
    rounds: int
    workdir: Path
    data: Path | None = None
    model: Path | None = None
    images: str | None = None
    limit: int | None = None


@dataclass(frozen=True)
class BenchmarkComparison:
    peer: Contender
    ours: dict[str, Contender]  # By case name.
    # Maps every round's results, ours and the peer's, to whether they agree and a description of the evidence.
    compare: Callable[[list[Result], list[Result]], tuple[bool, str]]
    units_per_round: int = 1  # Such as optimiser steps. Times are reported for one unit.
    # Runs in the parent. The product's jobs change the allocator's settings, which a peer must not inherit.
    prepare: Callable[[], object] = lambda: None


@dataclass
class _Measurements:
    connection: Connection
    seconds: list[float] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)
    peak_bytes: int = 0

    def receive_round(self) -> None:
        seconds, result, self.peak_bytes = self.connection.recv()
        self.seconds.append(seconds)
        self.results.append(result)

    def summarize(self, unit_count: int) -> Result:
        timed = [seconds / unit_count for seconds in self.seconds[1:]]
        return {"seconds": median(timed), "spread": [min(timed), max(timed)], "peak_memory_gb": self.peak_bytes / 1e9}


def run_comparison(comparison: BenchmarkComparison, round_count: int) -> dict[str, Result]:
    comparison.prepare()
    context, measurements, processes = multiprocessing.get_context("spawn"), [], []
    for contender in (comparison.peer, *comparison.ours.values()):
        parent_end, child_end = context.Pipe()
        processes.append(context.Process(target=_run_contender, args=(contender, child_end)))
        processes[-1].start()
        child_end.close()
        measurements.append(_Measurements(parent_end))
    try:
        for each in measurements:  # The warm-up rounds run concurrently.
            each.receive_round()
        for round_index in range(round_count):
            for each in measurements if round_index % 2 else reversed(measurements):
                each.connection.send(True)
                each.receive_round()
    finally:
        for each in measurements:
            each.connection.close()
        for process in processes:
            process.join()
    peer, cases = measurements[0], {}
    for name, ours in zip(comparison.ours, measurements[1:], strict=True):
        agree, evidence = comparison.compare(ours.results, peer.results)
        summaries = {
            "ours": ours.summarize(comparison.units_per_round),
            "peer": peer.summarize(comparison.units_per_round),
        }
        ratio = summaries["peer"]["seconds"] / summaries["ours"]["seconds"]
        cases[name] = {"ratio": ratio, **summaries, "agree": agree, "evidence": evidence}
    return cases


def _run_contender(contender: Contender, connection: Connection) -> None:
    start_time = time.perf_counter()

    def end_round(result: Result) -> None:
        nonlocal start_time
        peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
            peak_bytes = torch.cuda.max_memory_allocated()
        try:
            connection.send((time.perf_counter() - start_time, result, peak_bytes))
            connection.recv()
        except (EOFError, BrokenPipeError):
            raise SystemExit from None
        start_time = time.perf_counter()

    contender(end_round)
