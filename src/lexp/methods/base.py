"""What lexp asks of a method."""

from pathlib import Path
from typing import Any

from lexp.spec.schema import Spec


class Method:
    """Subclass this, and name the class as `_target_` in conf/method/. `args` go to the constructor."""

    def prepare(self, model: Any, spec: Spec) -> Any:
        """Return the model to train. What has `requires_grad` afterwards is trained and checkpointed.

        Before a sweep starts, this is also tried on a model with no weights. An InputError there stops the sweep.
        """
        raise NotImplementedError

    def prepare_from(self, model: Any, adapter: Path, spec: Spec) -> Any:
        """As `prepare`, but starting from a PEFT adapter. By default that is merged into the model first."""
        from lexp.methods.saved import merged, with_adapter

        return self.prepare(merged(with_adapter(model, adapter)).requires_grad_(), spec)

    def save(self, model: Any, folder: Path) -> None:
        model.save_pretrained(folder)
