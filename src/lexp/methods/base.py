"""What lexp asks of a method."""

from pathlib import Path
from typing import Any

from lexp.spec.schema import Spec


class Method:
    """Subclass this, and name the class as `_target_` in conf/method/. `args` go to the constructor."""

    def check(self, model: Any, spec: Spec) -> None:
        """Raise InputError for settings that do not suit `model`, which has no weights yet."""

    def prepare(self, model: Any, spec: Spec) -> Any:
        """Return the model to train. What has `requires_grad` afterwards is trained and checkpointed."""
        raise NotImplementedError

    def save(self, model: Any, folder: Path) -> None:
        model.save_pretrained(folder)
