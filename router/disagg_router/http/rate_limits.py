"""Each key's limits on requests and on tokens, as token buckets that hold a minute's worth."""

import math
import time
from collections import defaultdict
from dataclasses import dataclass

from disagg_api.errors import Code, RequestError
from disagg_api.security.keys import Key

_MINUTE_S = 60.0


@dataclass(slots=True)
class _Bucket:
    # When it will be full again. What is spent moves this on, so it may go into debt.
    full_at: float = 0.0

    def wait_s(self, per_minute: int | None, now: float) -> float:
        """Until it holds one unit."""
        return self.full_at + _MINUTE_S / per_minute - _MINUTE_S - now if per_minute else 0.0

    def spend(self, amount: int, per_minute: int | None, now: float) -> None:
        if per_minute:
            self.full_at = max(self.full_at, now) + amount * _MINUTE_S / per_minute


class RateLimits:
    def __init__(self) -> None:
        self._requests: defaultdict[bytes, _Bucket] = defaultdict(_Bucket)
        self._tokens: defaultdict[bytes, _Bucket] = defaultdict(_Bucket)

    def admit(self, key: Key | None) -> None:
        """Counts a request, or raises RequestError."""
        if key is not None:
            now, bucket = time.monotonic(), self._requests[key.digest]
            _check(bucket, key.requests_per_minute, "requests", now)
            self.check_tokens(key)
            bucket.spend(1, key.requests_per_minute, now)

    def check_tokens(self, key: Key | None) -> None:
        if key is not None:
            _check(self._tokens[key.digest], key.tokens_per_minute, "tokens", time.monotonic())

    def charge(self, key: Key | None, tokens: int) -> None:
        """An answer's length is not known beforehand, so the key's next requests wait for it."""
        if key is not None:
            self._tokens[key.digest].spend(tokens, key.tokens_per_minute, time.monotonic())


def _check(bucket: _Bucket, per_minute: int | None, unit: str, now: float) -> None:
    if (wait_s := math.ceil(bucket.wait_s(per_minute, now))) > 0:
        message = f"this key is limited to {per_minute} {unit} a minute; try again in {wait_s} s"
        raise RequestError(Code.RATE_LIMITED, message, retry_after_s=wait_s)
