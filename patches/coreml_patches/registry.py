"""Our lowerings, by the target of the FX node."""

from collections.abc import Callable
from typing import Any, TypeVar

Handler = TypeVar("Handler", bound=Callable[..., Any])

LOWERINGS: dict[object, Callable[..., Any]] = {}


def lowers(*targets: object) -> Callable[[Handler], Handler]:
    """Record `handler(node, *args, **kwargs)` as the lowering of `targets`: op overloads or Python functions.

    The handler gets the node's own arguments with a MIL Var in place of each FX node, and returns a Var, or one for
    each result. coremltools sees it only inside `applied()`.
    """

    def record(handler: Handler) -> Handler:
        LOWERINGS.update(dict.fromkeys(targets, handler))
        return handler

    return record
