"""Turns a call of a decorated function into a job."""

import inspect
from collections.abc import Callable
from typing import Any, Unpack

from ._job import Job, Policy


class Declaration(Policy, total=False):
    """Each function takes the arguments of the decorated one."""

    tenant: Callable[..., str]
    payload: Callable[..., Any]
    recover: Callable[..., Any]


def job_maker(
    function: Callable[..., Any],
    operation: str,
    key: Callable[..., str],
    **declared: Unpack[Declaration],
) -> Callable[..., Job[Any]]:
    signature = inspect.signature(function)

    def every_argument(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return bound.arguments

    options: dict[str, Any] = dict(declared)
    tenant = options.pop("tenant", None)
    payload = options.pop("payload", every_argument)
    recover = options.pop("recover", None)

    def make(*args: Any, **kwargs: Any) -> Job[Any]:
        return Job(
            operation,
            key(*args, **kwargs),
            work=lambda _: function(*args, **kwargs),
            recover=(lambda _: recover(*args, **kwargs)) if recover else None,
            tenant=tenant(*args, **kwargs) if tenant else "",
            payload=payload(*args, **kwargs),
            **options,
        )

    return make
