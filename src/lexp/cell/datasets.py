"""List the data sets that a cell reads, for its result."""

from collections.abc import Iterator, Mapping
from os.path import commonpath
from pathlib import Path
from typing import Any

from lexp.inputs import DataFile, DataFiles, SplitFiles
from lexp.results.labels import short_path
from lexp.results.record import DataUse
from lexp.spec.groups import DataSpec
from lexp.utils.digest import digest
from lexp.utils.locations import cache_dir, user_path
from lexp.utils.secrets import redact_settings

_SPLITS = {
    "train": ("training", "", "train"),
    "held_out": ("validation", "eval_", "validation"),
    "test": ("test", "test_", "test"),
    "unrelated": ("forgetting", "forgetting_", None),
}
"""For each split: its context in MLflow, the prefix of its `data` keys, and its usual name on the hub."""


def datasets_of(data: DataSpec, files: DataFiles) -> list[DataUse]:
    """Held-out rows that are split off the training data are no data set of their own."""
    sources: list[tuple[DataSpec, SplitFiles]] = [(each.data, each) for each in files.sources] or [(data, files)]
    uses = [use for source in sources for use in _of_source(*source)]
    entries = {entry["name"]: entry for entry in data.named_sets}
    for each in files.test_sets:
        use = _use("test", {"split": "test"} | entries.get(each.name, {"path": each.data.path}), each.files)
        uses.append(use.model_copy(update={"name": each.name}))
    return [DataUse(**redact_settings(use.model_dump())) for use in uses]


def _of_source(data: DataSpec, files: SplitFiles) -> Iterator[DataUse]:
    for split, (context, prefix, usual) in _SPLITS.items():
        if not (found := getattr(files, split)):
            continue
        own = {key: getattr(data, prefix + key, None) for key in ("path", "config", "split")}
        shares_path = not isinstance(own["path"], str) or own["path"] == data.path
        shared = data.model_dump(include={"path", "config", "revision", "generator"}) if shares_path else {}
        yield _use(context, {"split": usual} | shared | {k: v for k, v in own.items() if isinstance(v, str)}, found)


def _use(context: str, where: Mapping[str, Any], files: list[DataFile]) -> DataUse:
    content = (files[0].digest if len(files) == 1 else digest([file.digest for file in files]))[:16]
    location = Path(commonpath([file.path for file in files]))
    source: dict[str, Any]
    if not (path := where.get("path")):
        name, kind, source = f"{where['generator']} ({context})", "code", {"tags": {"generator": where["generator"]}}
    elif location.is_relative_to(cache_dir() / "hub"):
        name, kind = f"{path} ({where['split']})", "hugging_face"
        source = {"path": path, "config_name": where.get("config")} | {k: where.get(k) for k in ("split", "revision")}
    else:
        if any(file.path.is_relative_to(cache_dir()) for file in files):  # Unpacked from an archive.
            location = user_path(path).absolute()
        name, kind, source = short_path(location), "local", {"uri": str(location)}
    return DataUse(name=name, context=context, digest=content, source_type=kind, source=source)
