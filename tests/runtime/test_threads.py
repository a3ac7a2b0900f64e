import threading

import pytest
from threadpoolctl import threadpool_limits

from coview.runtime.threads import (
    get_blas_thread_count,
    limit_blas_threads,
    map_row_slices,
    parallel_map,
    prefetch_items,
)


@pytest.fixture(autouse=True)
def two_blas_threads():
    import scipy.linalg  # noqa: F401  The limit only reaches libraries that are loaded.

    with threadpool_limits(2, "blas"):
        if get_blas_thread_count() != 2:
            pytest.skip("the BLAS thread count cannot be set")
        yield


def test_parallel_map_divides_and_restores_the_blas_threads():
    barrier = threading.Barrier(2, timeout=30)

    def get_thread_count(item):
        barrier.wait()
        return item, get_blas_thread_count()

    assert parallel_map(get_thread_count, "ab") == [("a", 1), ("b", 1)]
    assert get_blas_thread_count() == 2


def test_nested_parallel_map_is_sequential():
    def stays_in_thread(_):
        return set(parallel_map(lambda _: threading.get_ident(), range(4))) == {threading.get_ident()}

    assert parallel_map(stays_in_thread, range(2)) == [True, True]


def test_parallel_map_uses_the_threads_that_a_limit_frees():
    barrier = threading.Barrier(2, timeout=30)
    with limit_blas_threads(1):
        assert sorted(parallel_map(lambda _: barrier.wait(), range(2))) == [0, 1]


def test_exception_in_a_worker_restores_the_blas_threads():
    with pytest.raises(ZeroDivisionError):
        parallel_map(lambda divisor: 1 / divisor, [1, 0])
    assert get_blas_thread_count() == 2


@pytest.mark.parametrize(
    ("max_threads", "expected"), [(0, [slice(0, 7)]), (1, [slice(0, 7)]), (8, [slice(0, 3), slice(3, 7)])]
)
def test_row_slices_cover_all_rows(max_threads, expected):
    assert map_row_slices(lambda rows: rows, 7, max_threads) == expected


@pytest.mark.parametrize("count", [0, 1, 5])
def test_prefetching_keeps_the_order(count):
    assert list(prefetch_items(str, range(count))) == [str(key) for key in range(count)]
