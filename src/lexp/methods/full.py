from typing import Any

from lexp.methods.base import Method
from lexp.spec.schema import Spec


class Full(Method):
    """Train every weight."""

    def prepare(self, model: Any, spec: Spec) -> Any:
        return model
