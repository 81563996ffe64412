"""The client's errors. Their codes are the same in every language."""

import math
from typing import Any, ClassVar


class OncewardError(Exception):
    code: ClassVar[str]


class Permanent(OncewardError):
    """Raise this from the work for a final refusal. It is stored, and raised on every repeat."""

    code = "permanent"

    def __init__(self, message: str, details: Any = None) -> None:
        super().__init__(message)
        self.details = details


class Retryable(OncewardError):
    """Raise this from the work when it left nothing half done. The next call runs it again."""

    code = "retryable"
    # When it last passed out of a guarded call, by `time.perf_counter`.
    _passed_at = -math.inf


class Conflict(OncewardError):
    """The key belongs to a different request."""

    code = "conflict"


class InProgress(OncewardError):
    """Another attempt holds the key. Ask again in `retry_after` seconds."""

    code = "in_progress"

    def __init__(self, message: str, retry_after: float = 0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class InDoubt(OncewardError):
    """An earlier attempt may have had its effect."""

    code = "in_doubt"

    def __init__(self, message: str, attempt_number: int = 0, checkpoint: bytes = b"") -> None:
        super().__init__(message)
        self.attempt_number = attempt_number
        self.checkpoint = checkpoint


class LeaseLost(OncewardError):
    """Another attempt or an operator took the key while the work ran."""

    code = "lease_lost"


class ResultOmitted(OncewardError):
    """The work is done, but its result could not be stored."""

    code = "result_omitted"


class ResultUnreadable(OncewardError):
    """The work is done, but the codec can't decode its stored result."""

    code = "result_unreadable"


class Unavailable(OncewardError):
    """The service gave no answer in time."""

    code = "unavailable"


class Rejected(OncewardError):
    """The service refused the call. `reason` is the service's, such as `INVALID_FIELD`."""

    code = "rejected"

    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.reason = reason
