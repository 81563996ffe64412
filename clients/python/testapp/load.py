"""The benchmark's closed loop, for the test apps and for the peer."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

PAYLOAD = {"amount": 100}
RESULT = "x" * 254


def in_threads(cycle, callers, seconds):
    latencies, starts = [], []
    all_there = threading.Barrier(callers, lambda: starts.append(time.monotonic()))

    def caller(_number):
        all_there.wait()
        while (began := time.monotonic()) < starts[0] + seconds or not latencies:
            cycle()
            latencies.append(time.monotonic() - began)

    with ThreadPoolExecutor(callers) as pool:
        list(pool.map(caller, range(callers)))
    return measured(latencies, time.monotonic() - starts[0])


def measured(latencies, seconds):
    latencies.sort()
    return {
        "cycles": len(latencies),
        "seconds": seconds,
        "p50_ms": latencies[len(latencies) // 2] * 1000,
        "p99_ms": latencies[len(latencies) * 99 // 100] * 1000,
    }
