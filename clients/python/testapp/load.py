"""The benchmark's closed loop, for the test apps and for the peer."""

import time
from concurrent.futures import ThreadPoolExecutor

PAYLOAD = {"amount": 100}
RESULT = "x" * 254


def in_threads(cycle, callers, seconds):
    latencies, start = [], time.monotonic()

    def caller(_number):
        while (began := time.monotonic()) < start + seconds or not latencies:
            cycle()
            latencies.append(time.monotonic() - began)

    with ThreadPoolExecutor(callers) as pool:
        list(pool.map(caller, range(callers)))
    return measured(latencies, time.monotonic() - start)


def measured(latencies, seconds):
    latencies.sort()
    return {
        "cycles": len(latencies),
        "seconds": seconds,
        "p50_ms": latencies[len(latencies) // 2] * 1000,
        "p99_ms": latencies[len(latencies) * 99 // 100] * 1000,
    }
