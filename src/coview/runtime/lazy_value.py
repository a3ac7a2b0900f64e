"""Values that are computed on first use."""

from collections.abc import Callable
from threading import Lock
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class LazyValue(Generic[T]):
    """Calls `factory` once and then releases it. Copying or pickling yields the value itself."""

    def __init__(self, factory: Callable[[], T]) -> None:
        self._factory: Callable[[], T] | None = factory
        self._lock = Lock()

    def __call__(self) -> T:
        with self._lock:
            if self._factory is not None:
                self._value = self._factory()
                self._factory = None
        return self._value

    def __reduce__(self) -> Any:
        return resolve_lazy_value, (self(),)


def resolve_lazy_value(value: "T | LazyValue[T]") -> T:
    return value() if isinstance(value, LazyValue) else value
