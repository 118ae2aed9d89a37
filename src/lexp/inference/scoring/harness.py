"""Run lm-evaluation-harness on a loaded model."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lm_eval import simple_evaluate
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from lm_eval.utils import handle_non_serializable

from lexp.inference.load import LoadedModel
from lexp.results import atomic
from lexp.utils.errors import InputError, suggestion
from lexp.utils.secrets import redact

RESULTS_FILE = "lm_eval.json"


@dataclass(frozen=True)
class TaskScore:
    task: str
    metric: str
    value: float
    stderr: float | None


@dataclass
class Harness:
    tasks: Sequence[str]
    """Names, or YAML files."""
    include_path: str | None = None
    num_fewshot: int | None = None
    limit: int | None = None
    apply_chat_template: bool = False

    def __post_init__(self) -> None:
        names = [task for task in self.tasks if not Path(task).is_file()]
        # Indexing its own tasks takes seconds.
        self._manager = TaskManager(include_path=self.include_path, include_defaults=bool(names))
        for name in (name for name in names if name not in self._manager.all_tasks):
            hint = suggestion(name, self._manager.all_tasks) or " lm-eval ls tasks lists them."
            raise InputError(f"--tasks: '{name}' is neither a file nor a task of lm-evaluation-harness.{hint}")

    def run(self, loaded: LoadedModel, tokenizer: Any, batch: int, folder: Path) -> list[TaskScore]:
        """Score the model, and keep the harness's whole output, with every answer, in `folder`."""
        model, placement = loaded
        autocast = placement.compute_dtype if placement.mixed else None
        output = simple_evaluate(
            HFLM(model, backend="causal", tokenizer=tokenizer, batch_size=batch, mixed_precision_dtype=autocast),
            tasks=list(self.tasks),
            num_fewshot=self.num_fewshot,
            limit=self.limit,
            apply_chat_template=self.apply_chat_template,
            fewshot_as_multiturn=self.apply_chat_template,
            task_manager=self._manager,
        )
        atomic.write_text(folder / RESULTS_FILE, redact(json.dumps(output, default=handle_non_serializable, indent=2)))
        return [score for task, metrics in output["results"].items() for score in _scores(task, metrics)]


def _scores(task: str, metrics: dict[str, Any]) -> list[TaskScore]:
    """The harness names a metric `NAME,FILTER`, and its standard error `NAME_stderr,FILTER`."""
    found = []
    for key, value in metrics.items():
        name, _, way = key.partition(",")
        if way and not name.endswith("_stderr") and isinstance(value, int | float):
            error = metrics.get(f"{name}_stderr,{way}")
            found.append(TaskScore(task, key.removesuffix(",none"), value, error if isinstance(error, float) else None))
    return found
