"""Independent pieces of work, a core each.

torch splits a single operation over its threads, which gains little on tensors that fit in cache.
"""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

Item = TypeVar("Item")
Result = TypeVar("Result")
MOST_WORKERS = 8  # beyond which they mostly wait for Python's lock


def side_by_side(work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """`work` must not draw from torch's global stream, or its results would depend on timing."""
    items, threads, grad = list(items), torch.get_num_threads(), torch.is_grad_enabled()
    if (workers := min(threads, len(items), MOST_WORKERS)) < 2:
        return [work(item) for item in items]

    def start() -> None:
        torch.get_num_threads()  # a thread's first call would otherwise undo the next line
        torch.set_num_threads(threads // workers)
        torch.set_grad_enabled(grad)

    pool = ThreadPoolExecutor(workers, initializer=start)
    try:
        return list(pool.map(work, items))
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)  # what new threads start with
