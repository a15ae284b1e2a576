"""Runs checks in a worker process, since a faulty kernel can hang it or ruin its CUDA context."""

import multiprocessing
import time
import traceback
from collections.abc import Callable, Generator, Mapping
from multiprocessing.connection import Connection
from typing import Any

Outcome = dict[str, Any]  # "status" is "passed", "failed" or "not run"
Check = Callable[[], Outcome]  # must be picklable


def _work(checks: list[Check], connection: Connection) -> None:
    for check in checks:
        try:
            connection.send(check())
        except Exception as error:
            note = " ".join(f"{type(error).__name__}: {error}".split())[:200]
            connection.send({"status": "failed", "note": note, "traceback": traceback.format_exc()})


def run_checks(
    checks: Mapping[str, Check], *, total_seconds: float, seconds_each: float
) -> Generator[tuple[str, Outcome], None, None]:
    """Yield every check's name and outcome, in order. After a failure the rest get a fresh worker."""
    deadline = time.monotonic() + total_seconds
    context = multiprocessing.get_context("spawn")
    waiting = list(checks)
    while waiting and time.monotonic() < deadline:
        receiver, sender = context.Pipe(duplex=False)
        worker = context.Process(target=_work, args=([checks[name] for name in waiting], sender), daemon=True)
        worker.start()
        sender.close()  # so that the worker's death ends the pipe
        try:
            while waiting:
                seconds = max(0, min(seconds_each, deadline - time.monotonic()))
                try:
                    late = {"status": "failed", "note": f"no result after {seconds:.0f} s"}
                    outcome = receiver.recv() if receiver.poll(seconds) else late
                except EOFError:
                    worker.join(5)
                    outcome = {"status": "failed", "note": f"the process died with status {worker.exitcode}"}
                yield waiting.pop(0), outcome
                if outcome["status"] == "failed":
                    break
        finally:
            worker.kill()
            worker.join(10)
            receiver.close()
    for name in waiting:
        yield name, {"status": "not run", "note": "out of time; run it with --only"}
