"""Change how a module computes, and nothing else about it: names, weights and saved files stay as they were."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

from torch import nn


class Extension(nn.Module):
    """Goes before a module's own class, whose forward is then `super().forward`."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A pickle or a copy is of the plain layer, since this class is made at run time and has no name to find."""
        own = next(kind for kind in type(self).__mro__ if not issubclass(kind, Extension))
        return object.__new__, (own,), {name: value for name, value in vars(self).items() if name != "compiled"}


def extend(module: nn.Module, extension: type[Extension]) -> None:
    bases: Any = extension, type(module)
    module.__class__ = _extended(*bases)


def retract(module: nn.Module) -> None:
    """Undo the last `extend`."""
    module.__class__ = type(module).__bases__[-1]


@cache
def _extended(extension: type, own: type) -> type[nn.Module]:
    return type(own.__name__, (extension, own), {"__module__": own.__module__})


def computes_as(module: nn.Module, reference: Callable[..., Any]) -> bool:
    """Whether the module's forward is a copy of `reference`. Transformers repeats Llama's layers in many models."""
    ours, theirs = (inspect.unwrap(forward).__code__ for forward in (type(module).forward, reference))
    return all(getattr(ours, part) == getattr(theirs, part) for part in ("co_code", "co_names", "co_consts"))
