"""A cell: settings resolved for this machine, with its inputs, identity and place on disk."""

import time
import uuid
from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from typing import Any

from lexp.cell.continuation import check_continuation
from lexp.cell.identity import identity, lineage, recipe, user_code_digests
from lexp.cell.legality import needs_reference, why_unsupported
from lexp.cell.naming import existing_folder, folder_name, title_settings
from lexp.cell.resolve import DEV_RUN, ignores, resolve
from lexp.devices.machine import Device
from lexp.inputs import Inputs
from lexp.optim.capabilities import borrows_adams_rate
from lexp.optim.schedule import pause_step
from lexp.results.folder import CellFolder
from lexp.results.labels import label
from lexp.results.record import REVISION, Pause, Result
from lexp.runtime.job import Job, JobKind, ReferenceTable
from lexp.spec.keys import SWEEP_WIDE
from lexp.spec.schema import Request
from lexp.utils.digest import digest
from lexp.utils.locations import user_path
from lexp.utils.secrets import redact_overrides, redact_settings

HANDED_OVER = "Steps 1 to"
"""The start of the note on a checkpoint that came from another cell."""

_OPTIONAL_OUTPUTS = ("save_weights", "keep_checkpoints", "profile")
_BASELINE_KEYS = {"task", "model", "vision", "data", "seq_len", "precision", "quantize", "scorer"}


class Cell:
    def __init__(
        self,
        request: Request,
        inputs: Inputs,
        device: Device,
        versions: dict[str, str],
        only_planned: bool = False,
        swept: Collection[str] = (),
    ) -> None:
        self._swept = swept
        self.request, self.asked = request, request.spec
        self.inputs = inputs
        self.versions = versions
        self.device = device
        self.spec = resolve(request.spec, self.device, inputs.adapter, inputs.model)
        check_continuation(self.spec, inputs)
        self.identity = identity(self.spec, inputs, self.device)
        self.why_unsupported = why_unsupported(self.spec, inputs.model, device, only_planned)
        self.output_dir = user_path(self.spec.output_dir).absolute()
        self.overrides = redact_overrides(
            override
            for override in request.overrides
            if not ignores(self.spec, override) and override.partition("=")[0] not in SWEEP_WIDE
        )

    @cached_property
    def lineage(self) -> str:
        return lineage(self.spec, self.inputs, self.device)

    @cached_property
    def recipe(self) -> str:
        return recipe(self.spec, self.inputs, self.device)

    @cached_property
    def key(self) -> tuple[object, ...]:
        """What makes requests the same row of the table."""
        return self.identity, self.output_dir, self.spec.name, self.spec.timeout

    def raised_batch(self) -> dict[str, int]:
        """The `global_batch` that was asked for, if it had to be raised, as an entry for the result's environment."""
        asked = self.asked.global_batch
        return {} if asked == self.spec.global_batch else {"global_batch_asked": asked}

    def folder(self) -> CellFolder:
        """The cell's folder, found by the identity that ends its name, whichever command first named it."""
        found = existing_folder(self.output_dir, self.identity)
        return CellFolder(found or self.output_dir / folder_name(self.spec.method.name, self._title, self.identity))

    @cached_property
    def _title(self) -> dict[str, str]:
        return title_settings(self.request, self.overrides, self._swept)

    def finished_result(self) -> Result | None:
        """The stored `ok` result, if it can be reused."""
        result = self.folder().result()
        if result is None or result.status != "ok" or self.spec.rerun:
            return None
        # A cell that saved no weights, checkpoint or profile cannot stand in for one that is asked to.
        lacks = any(getattr(self.spec, key) and not result.spec.get(key) for key in _OPTIONAL_OUTPUTS)
        return None if lacks else result

    def pause_at(self, share: float, result: Result) -> Pause | None:
        """The pause after this share of the steps, if the cell paused exactly there."""
        return next((pause for pause in result.pauses if pause.step == self.pause_step(share, pause.steps)), None)

    def has_reached(self, share: float) -> bool:
        """Whether a search needs no more training up to this share of the steps: it is done, or cannot go on."""
        if (result := self.folder().result()) is None:
            return False
        if result.status == "diverged" or (result.status == "oom" and self.spec.memory_limit):
            return True
        return self.has_passed(share, result)

    def has_passed(self, share: float, result: Result) -> bool:
        return any(pause.step >= self.pause_step(share, pause.steps) for pause in result.pauses)

    def pause_step(self, share: float, steps: int) -> int:
        return pause_step(self.spec, share, steps, self.inputs.continued.step if self.inputs.continued else 0)

    def notes(self) -> list[str]:
        """How the settings in use differ from those asked for."""
        notes = list(self.request.notes)
        if self.asked.lr is None and borrows_adams_rate(self.spec.optimizer):
            notes.append(
                f"{self.spec.optimizer.target} has no default learning rate of its own, so it got Adam's, "
                f"{self.spec.lr:g}. Set lr, or lr=auto."
            )
        if self.spec.trial and needs_reference(self.spec) and not self.request.timed_for:
            notes.append("A trial computes no reference, so its losses and rewards mean nothing.")
        if (limit := self.spec.trainer.limit_val_batches) and not self.spec.trial:
            rows = f"{limit * 100:g}% of the" if limit < 1 else f"{limit * self.spec.global_batch:,}"
            notes.append(f"trainer.limit_val_batches={limit} evaluates on at most {rows} held-out rows of a source.")
        for flag in ("detect_anomaly", "deterministic", "profiler"):
            if getattr(self.spec.trainer, flag):
                notes.append(f"Speed and memory were measured with trainer.{flag}, which can cost both.")
        if not self.raised_batch():
            return notes
        return [
            *notes,
            f"global_batch was raised from {self.asked.global_batch} to {self.spec.global_batch} to hold one "
            f"batch{' on each replica' * (self.spec.replicas > 1)}, so this cell's loss is not comparable.",
        ]

    def draft(self, earlier: Result | None) -> Result:
        """The result record that an attempt starts from. A retry keeps the earlier attempt's id and start time."""
        draft = Result(
            revision=REVISION,
            overrides=self.overrides,
            notes=self.notes(),
            spec=self.recorded_spec(),
            environment={
                "device": self.device.name,
                "threads": self.device.threads,
                "model_revision": self.inputs.model.revision,
                **({"encoder_revision": self.inputs.encoder.revision} if self.inputs.encoder else {}),
                "versions": self.versions,
                **self.raised_batch(),
            },
            pauses=earlier.pauses if earlier else [],
            lr_auto=self.request.lr_auto or bool(earlier and earlier.lr_auto),
            timed_for=self.request.timed_for,
            cell=self.identity,
            lineage=self.lineage,
            title=label(self._title),
            uid=earlier.uid if earlier else uuid.uuid4().hex,
            started_at=earlier.started_at if earlier else time.time(),
        )
        if earlier and any(self.folder().checkpoints.glob("*")):
            draft.measure({"total_time_sec": earlier.metrics["total_time_sec"]})
            draft.notes += [note for note in earlier.notes if note.startswith(HANDED_OVER)]
        return draft

    def job(self, kind: JobKind, folder: Path, peak_tflops: float | None, share: float = 1) -> Job:
        return Job(
            kind=kind,
            spec=self.spec,
            inputs=self.inputs,
            folder=folder,
            peak_tflops=peak_tflops,
            pause_at=share if share < 1 else None,
            baseline=self._baseline_key(),
            reference=self._reference_table(CellFolder(folder).reference_file),
            threads=self.device.threads,
        )

    def _reference_table(self, file: Path) -> ReferenceTable | None:
        """The key covers the starting model alone. Sequences are found by their tokens, whatever data they are from."""
        spec, adapter = self.spec, self.inputs.adapter
        if spec.trial or not needs_reference(spec):
            return None
        settings = spec.model.model_dump(exclude={"name", "id", "revision", "adapter"})
        base = [self.inputs.model.revision, settings, None if spec.model.pretrained else spec.seed]
        is_rounded_by_merge = spec.method.trains_base and spec.precision.dtype != "fp32"
        weights = [base, spec.quantization, adapter and [adapter.digest, is_rounded_by_merge]]
        arithmetic = [spec.precision.dtype, spec.precision.mixed, self.device.name, self.versions, REVISION]
        return ReferenceTable(key=digest([weights, arithmetic]), file=file)

    def _baseline_key(self) -> str | None:
        """The cache key of the untrained model's scores, if the cell needs them."""
        spec = self.spec
        if spec.trial or not (spec.generates or spec.data.forgetting_path):
            return None
        drawn_by = None if spec.model.pretrained and not spec.vision.is_on else spec.seed
        used = spec.model_dump(include=_BASELINE_KEYS, exclude={"data": {"weights"}})
        settings: list[object] = [used, spec.generation.max_new_tokens, drawn_by]
        if spec.trainer.limit_val_batches:
            settings += [spec.trainer.limit_val_batches, spec.global_batch]
        code = [REVISION, user_code_digests(spec).get(spec.scorer), self.versions]
        return digest([settings, code, self.inputs.content(), self.device.name])

    def recorded_spec(self) -> dict[str, Any]:
        recorded: dict[str, Any] = redact_settings(self.spec.model_dump(mode="json"))
        return recorded

    def config(self) -> dict[str, Any]:
        """The settings for `config.yaml`, where `lr` has `lr_scale` multiplied in. They repeat the cell."""
        settings = self.recorded_spec()
        if self.spec.trainer.fast_dev_run:  # So that trainer.fast_dev_run=false gives the run that was tried.
            settings |= redact_settings(self.asked.model_dump(mode="json", include=set(DEV_RUN)))
        if self.asked.vision.native is False:  # Unset, it would let the model see the images.
            settings["vision"]["native"] = False
        return settings | {"lr": float(f"{self.spec.learning_rate:.12g}"), "lr_scale": 1.0}
