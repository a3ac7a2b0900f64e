"""Every thread pool of the package, and the BLAS thread limit that keeps them from oversubscribing cores."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import pairwise
from threading import Lock, current_thread
from typing import Self, TypeVar

from threadpoolctl import ThreadpoolController

Item = TypeVar("Item")
Result = TypeVar("Result")

_WORKER_NAME = "coview-worker"


class _BlasThreadLimiter:
    """The limit is process-wide, so among overlapping blocks the first sets it and the last restores it."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._reference_count = 0
        self._exit_stack = ExitStack()
        #: The number of BLAS threads before the active limit.
        self.original_thread_count = 1

    @property
    def is_active(self) -> bool:
        return self._reference_count > 0

    @contextmanager
    def __call__(self, thread_count: int) -> Iterator[None]:
        with self._lock:
            if not self._reference_count:
                self.original_thread_count = get_blas_thread_count()
                self._exit_stack.enter_context(_get_blas_controller().limit(limits=thread_count))
            self._reference_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._reference_count -= 1
                if not self._reference_count:
                    self._exit_stack.close()


limit_blas_threads = _BlasThreadLimiter()


@cache
def _get_blas_controller() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def get_blas_thread_count() -> int:
    return min((library["num_threads"] for library in _get_blas_controller().info()), default=1)


def parallel_map(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Map over `items` in threads that divide the BLAS threads; sequentially inside another such map.

    Factorizations and element-wise operations gain little from BLAS threads.
    """
    items = list(items)
    thread_count = _count_available_threads() if len(items) > 1 else 1
    worker_count = min(len(items), thread_count)
    if worker_count < 2:
        return list(map(function, items))
    with (
        limit_blas_threads(thread_count // worker_count),
        ThreadPoolExecutor(worker_count, _WORKER_NAME) as pool,
    ):
        return list(pool.map(function, items))


def map_small_problems(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """`parallel_map` while BLAS is limited, as it is for small problems. Large ones run one at a time."""
    return parallel_map(function, items) if limit_blas_threads.is_active else list(map(function, items))


def map_row_slices(function: Callable[[slice], Result], row_count: int, max_threads: int) -> list[Result]:
    """Split `row_count` rows into one slice per thread, and return `function` of each, in order.

    NumPy and SciPy run everything but dense matrix products on one core, which this spreads over all.
    """
    count = min(max_threads, _count_available_threads()) if max_threads > 1 else 1
    bounds = [row_count * index // count for index in range(count + 1)]
    return parallel_map(function, [slice(start, stop) for start, stop in pairwise(bounds)])


def _count_available_threads() -> int:
    if current_thread().name.startswith(_WORKER_NAME):
        return 1
    return (
        limit_blas_threads.original_thread_count if limit_blas_threads.is_active else get_blas_thread_count()
    )


def prefetch_items(read: Callable[[Item], Result], keys: Iterable[Item]) -> Iterator[Result]:
    """Yield `read(key)` for each key, from a thread that stays one key ahead."""
    with ThreadPoolExecutor(1) as reader:
        pending = []
        for key in keys:
            pending.append(reader.submit(read, key))
            if len(pending) > 1:
                yield pending.pop(0).result()
        if pending:
            yield pending.pop().result()


class ViewThreadPool:
    """Runs one task per view concurrently, each on an equal share of PyTorch's threads.

    The layers of one network are too small to parallelize well, but the views' networks are independent.
    """

    def __init__(self, view_count: int, parallel: bool) -> None:
        self._view_count = view_count
        self._parallel = parallel
        self._executor: ThreadPoolExecutor | None = None
        self._exit_stack = ExitStack()

    def __enter__(self) -> Self:
        import torch

        # After each small solve, idle BLAS threads would spin on the cores that PyTorch needs.
        self._exit_stack.enter_context(limit_blas_threads(1))
        thread_count = torch.get_num_threads()
        if self._parallel and thread_count >= self._view_count > 1:
            # The calling thread runs view 0, so it is limited like the workers.
            threads_per_view = thread_count // self._view_count
            torch.set_num_threads(threads_per_view)
            self._exit_stack.callback(torch.set_num_threads, thread_count)
            executor = ThreadPoolExecutor(
                self._view_count - 1, "view", torch.set_num_threads, (threads_per_view,)
            )
            self._executor = self._exit_stack.enter_context(executor)
        return self

    def __exit__(self, *_: object) -> None:
        self._executor = None
        self._exit_stack.close()

    def map_once(self, task: Callable[[int], Result], count: int) -> list[Result]:
        """`map` for use outside a `with` block."""
        with self:
            return self.map(task, count)

    def map(self, task: Callable[[int], Result], count: int | None = None) -> list[Result]:
        """Return `task(view)` for the first `count` views; by default for all."""
        count = self._view_count if count is None else count
        if self._executor is None:
            return [task(view) for view in range(count)]
        futures = [self._executor.submit(task, view) for view in range(1, count)]
        try:
            return [task(0), *(future.result() for future in futures)]
        finally:
            wait(futures)
