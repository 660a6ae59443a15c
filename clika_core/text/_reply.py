"""The iterator of a reply's tokens."""

import contextlib
import weakref
from collections import deque
from typing import Self

from clika_core.text._request import Request
from clika_core.text._scheduler import Scheduler
from clika_core.text._token import Token

#: A loop's variable holds the last token while it asks for the next, so only older ones count as kept.
_TOKENS_IN_PASSING = 2


class Reply:
    """The tokens that `generate` or `chat` produce, for `for` or `async for`, each as soon as it is known.

    Closing it, dropping it or cancelling the task that awaits it stops the request and frees its cache. An error of
    the request is raised after the tokens before it, and only here.
    """

    def __init__(self, scheduler: Scheduler, request: Request) -> None:
        scheduler.submit(request)
        self._scheduler, self._request = scheduler, request
        self._given: deque[weakref.ref[Token]] = deque()

    @property
    def prompt_tokens(self) -> int:
        """The length of the prompt."""
        return self._request.prompt_length

    @property
    def reused_tokens(self) -> int:
        """How many of the prompt's tokens were not computed again. Known once the first token has come."""
        return self._request.reused_length

    @property
    def finish_reason(self) -> str | None:
        """Why it ended: "stop", "length" (`max_tokens`, or the context), "closed" or "error". None until then."""
        return None if self._request.ready else self._request.finish_reason

    def close(self) -> None:
        """Stop the request and free its cache. Any thread may call this, and a second call changes nothing."""
        self._request.end("closed")
        self._request.ready.clear()
        self._settle_given(0)

    async def aclose(self) -> None:
        """`close`, for `contextlib.aclosing`."""
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Token:
        while self._must_wait():
            self._scheduler.work_for(self._request)
        if (token := self._take()) is None:
            raise StopIteration
        return token

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Token:
        import asyncio  # Slow to import, and only this method needs it.

        try:
            while self._must_wait():
                await asyncio.wrap_future(self._scheduler.work_in_background_for(self._request))
        except asyncio.CancelledError:
            self.close()
            raise
        if (token := self._take()) is None:
            raise StopAsyncIteration
        return token

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _must_wait(self) -> bool:
        return not self._request.finish_reason and not self._request.ready

    def _take(self) -> Token | None:
        request = self._request
        with contextlib.suppress(IndexError):  # It has ended, perhaps by another thread's `close`.
            token = request.ready.popleft()
            if request.finish_reason != "closed":
                self._given.append(weakref.ref(token))
                self._settle_given(_TOKENS_IN_PASSING)
                return token
        self._settle_given(0)
        error, request.error = request.error, None
        if error is not None:
            raise error
        return None

    def _settle_given(self, spared: int) -> None:
        """A token that its reader keeps must not keep a row of logits alive."""
        with contextlib.suppress(IndexError):  # Another thread's `close` may come between.
            while len(self._given) > spared:
                if (token := self._given.popleft()()) is not None:
                    token._settle()
