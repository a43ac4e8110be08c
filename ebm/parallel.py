"""Independent pieces of work, a core each.

torch splits a single operation over its threads, which gains little on tensors that fit in cache.
"""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

import torch

Item = TypeVar("Item")
Result = TypeVar("Result")
MOST_WORKERS = 8  # beyond which they mostly wait for Python's lock


def _as_here(work: Callable[..., Result]) -> Callable[..., Result]:
    """With the caller's gradient modes, which each thread has its own of."""
    inference, grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()

    def there(*arguments: object) -> Result:
        with torch.inference_mode(inference), torch.set_grad_enabled(grad):
            return work(*arguments)

    return there


@contextmanager
def _pool(workers: int, threads_each: int) -> Iterator[ThreadPoolExecutor]:
    threads = torch.get_num_threads()

    def start() -> None:
        torch.get_num_threads()  # a thread's first call would otherwise undo the next line
        torch.set_num_threads(threads_each)

    pool = ThreadPoolExecutor(workers, initializer=start)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)  # also what new threads start with


def side_by_side(work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """`work` must not draw from torch's global stream, or its results would depend on timing."""
    items, threads = list(items), torch.get_num_threads()
    if (workers := min(threads, len(items), MOST_WORKERS)) < 2:
        return [work(item) for item in items]
    with _pool(workers, threads // workers) as pool:
        return list(pool.map(_as_here(work), items))


@contextmanager
def second_thread() -> Iterator[Callable[[Callable[[], Result]], Callable[[], Result]]]:
    """A function that starts some work there, and returns one that waits for its result.

    Meanwhile each side has half of torch's threads. With only one, the work is done when awaited.
    """
    if (threads := torch.get_num_threads()) < 2:
        yield lambda work: work
        return
    with _pool(1, threads // 2) as pool:
        torch.set_num_threads(threads - threads // 2)
        yield lambda work: pool.submit(_as_here(work)).result
