"""Score each model in turn, and keep its scores and answers in a folder that no command takes for a cell."""

import gc
import re
import time
import traceback
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lexp.inference.load import load_saved, on_this_machine
from lexp.inference.saved import SavedModel
from lexp.inference.scoring.score import Progress, Scorer
from lexp.models.tokenizer import load_tokenizer
from lexp.results import atomic
from lexp.results.folder import CellFolder, cell_lock
from lexp.results.record import Result
from lexp.spec.schema import Spec
from lexp.train.failures import classify
from lexp.utils.digest import digest
from lexp.utils.secrets import redact, redact_settings

if TYPE_CHECKING:
    from lexp.inference.scoring.harness import Harness, TaskScore

EVALUATIONS = "evaluations"
_SCORED_WITH = {"task", "data", "seq_len", "scorer", "generation", "precision", "quantize", "batch"}


@dataclass
class Evaluation:
    saved: SavedModel
    spec: Spec
    result: Result
    scorer: Scorer | None
    harness: "Harness | None"
    tasks: list["TaskScore"] = field(default_factory=list)

    @property
    def scored_with(self) -> dict[str, Any]:
        settings = self.spec.model_dump(mode="json", include=_SCORED_WITH, exclude_defaults=True)
        found: dict[str, Any] = redact_settings(settings | ({"harness": asdict(self.harness)} if self.harness else {}))
        return found

    def folder(self, output_dir: Path) -> CellFolder:
        """The same model, files and settings lead to the same folder."""
        saved = self.saved
        name = re.sub(r"[^\w=.-]+", "-", (saved.cell.path.resolve() if saved.cell else Path(saved.name)).name)[:120]
        weights = [saved.folder.resolve(), saved.files.revision, saved.result and saved.result.uid]
        key = digest([weights, self.scored_with, self.scorer and self.scorer.content])[:8]
        return CellFolder(output_dir / EVALUATIONS / f"{name.strip('.-') or 'model'}.{key}")

    def run(self, output_dir: Path, progress: Progress) -> None:
        """A model that fails has that in its result, so that the others are still scored."""
        result, folder = self.result, self.folder(output_dir).path
        result.started_at, result.notes = time.time(), list(self.scorer.notes if self.scorer else ())
        folder.parent.mkdir(parents=True, exist_ok=True)
        with cell_lock(output_dir, folder.name), atomic.replacing(folder) as scratch:
            scratch.mkdir()
            try:
                self._score(CellFolder(scratch), progress)
                result.status = "ok"
            except Exception as error:
                status, reason = classify(error)
                result.status, result.error = "failed" if status == "diverged" else status, redact(reason)
                CellFolder(scratch).log_file.write_text(redact(traceback.format_exc()), encoding="utf-8")
            result.ended_at, result.notes = time.time(), list(map(redact, result.notes))
            record = result.model_copy(update={"model": redact(self.saved.name), "scored_with": self.scored_with})
            atomic.write_text(CellFolder(scratch).evaluation_file, record.model_dump_json(indent=2) + "\n")
        gc.collect()

    def _score(self, folder: CellFolder, progress: Progress) -> None:
        if self.scorer:
            held_out, scores, predictions = self.scorer.score(self.result, progress)
            atomic.write_text(folder.held_out_file, held_out.model_dump_json(exclude_defaults=True))
            atomic.write_text(folder.scores_file, scores.model_dump_json())
            if predictions:
                atomic.write_text(
                    folder.predictions_file, "".join(each.model_dump_json() + "\n" for each in predictions)
                )
            gc.collect()
        if self.harness:
            _, placement = on_this_machine(self.spec.hardware, self.spec.precision)
            loaded = load_saved(self.saved, placement, self.spec.quantization)
            tokenizer = load_tokenizer(self.saved.model, self.saved.tokenizer_files)
            self.tasks = self.harness.run(loaded, tokenizer, self.spec.batch, folder.path)
