"""Run a function over items in worker threads, a bounded way ahead of the consumer."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Value = TypeVar("Value")


def prefetch(
    function: Callable[[Item], Value], items: Iterable[Item], *, workers: int, ahead: int
) -> Generator[Future[Value], None, None]:
    """Yield a future of `function(item)` for each item, in order.

    At most `ahead` items are submitted beyond those taken, which bounds the memory that results hold.
    `close()` cancels the ones not yet taken and does not wait for those that are running.
    """
    pool = ThreadPoolExecutor(max_workers=workers, thread_name_prefix="jaxmm-inputs")
    pending: deque[Future[Value]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > ahead:
                yield pending.popleft()
        while pending:
            yield pending.popleft()
    finally:
        for future in pending:
            future.cancel()
        # Futures already handed out still run: the consumer may be waiting for them.
        pool.shutdown(wait=False)
