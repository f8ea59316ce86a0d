"""Working ahead of a consumer: on a thread pool, and on a CUDA stream."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Executor, Future
from itertools import islice

import torch
from torch import Tensor

_MAX_PENDING_UPLOADS = 3


def prefetch[Item, Result](
    pool: Executor, function: Callable[[Item], Result], items: Iterable[Item], depth: int
) -> Generator[Result]:
    """`map` on `pool`, at most `depth` items ahead of the consumer."""
    remaining = iter(items)
    pending: deque[Future[Result]] = deque(pool.submit(function, item) for item in islice(remaining, depth))
    try:
        while pending:
            result = pending.popleft().result()
            pending.extend(pool.submit(function, item) for item in islice(remaining, 1))
            yield result
    finally:
        for future in pending:
            future.cancel()


class Uploader:
    """Copies pinned tensors to a GPU on a stream of its own, while the current stream runs earlier steps."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._events: deque[torch.cuda.Event] = deque()

    def upload(self, pinned: Tensor) -> Tensor:
        """Returns a tensor that the current stream may use. Blocks while that stream is several uploads behind."""
        consumer = torch.cuda.current_stream(self._device)
        self._events.append(consumer.record_event(torch.cuda.Event(blocking=True)))
        if len(self._events) >= _MAX_PENDING_UPLOADS:
            self._events.popleft().synchronize()
        with torch.cuda.stream(self._stream):
            tensor = pinned.to(self._device, non_blocking=True)
        consumer.wait_stream(self._stream)
        tensor.record_stream(consumer)  # Otherwise the next upload could reuse its memory too early.
        return tensor
