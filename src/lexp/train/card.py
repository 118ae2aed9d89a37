"""The model card beside a cell's weights. It is made to be uploaded, so it has no secret and no absolute path."""

import re
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import Any

import yaml
from huggingface_hub import EvalResult, ModelCard, ModelCardData

from lexp.data.prompt_form import PromptForm
from lexp.data.sources import is_repository
from lexp.inputs import ModelFiles
from lexp.results.metrics import PREFERENCE_ERROR, set_of
from lexp.results.record import Result
from lexp.spec import keys
from lexp.spec.schema import Spec
from lexp.train.card_code import usage_code
from lexp.utils.printable import escape_markdown

CARD_FILE = "README.md"
_START, _END = "<!-- lexp merge rewrites from here -->", "<!-- lexp merge rewrites up to here -->"
_METRICS = {
    "eval_loss": "Held-out loss",
    PREFERENCE_ERROR: "Held-out preference error",
    "accuracy": "Accuracy",
    "accuracy_norm": "Normalised accuracy",
    "macro_f1": "Macro-F1",
}
_ALWAYS_SHOWN = ("lr", "steps", "epochs", "global_batch", "schedule", "warmup", "weight_decay", "seq_len", "seed")
_NOT_SHOWN = (
    "callbacks",
    "trainer",
    "memory",
    "strategy",
    "data.template",
    "model.id",
    "precision.",
    "optimizer.family",
)
_TEXT_KEYS = ("template", "new_tokens")
_PATH_KEYS = ("path", "id", "adapter", "continue_from")
_FORMS = {
    "chat": "It was trained on chats, in the tokenizer's chat template.",
    "prompt": "It was trained on plain prompts and their answers, with no chat template.",
    "text": "It was trained on plain text, which it continues.",
}


def model_card(result: Result, form: PromptForm | None, folder: Path, merged_in: str | None = None) -> str:
    """Describe the weights in `folder`. `merged_in` names a merged model's dtype."""
    spec = keys.validate(result.spec)
    sections = [
        f"# {_escaped(_title(spec))}",
        _usage(result, spec, form, folder, merged_in),
        *(["## Prompt", *_prompt(form)] if form else []),
        "## Data",
        *_data(result, spec),
        "## Results",
        *_results(result),
        "## Settings",
        _fenced(yaml.safe_dump(_settings(result, spec), sort_keys=False, allow_unicode=True).strip(), "yaml"),
        _escaped(_made_with(result)),
    ]
    metadata = _metadata(result, spec, is_adapter=_is_adapter(folder))
    return f"---\n{metadata.to_yaml()}\n---\n\n" + "\n\n".join(sections) + "\n"


def merged_card(earlier: str, result: Result, form: PromptForm | None, folder: Path, dtype: str | None) -> str:
    """Correct an adapter's card for the merged model in `folder`, and keep whatever its owner has added."""
    if _START not in earlier or _END not in earlier:
        return model_card(result, form, folder, dtype)
    usage = _usage(result, keys.validate(result.spec), form, folder, dtype)
    card = ModelCard(earlier.partition(_START)[0] + usage + earlier.rpartition(_END)[2])
    card.data["library_name"] = "transformers"
    if card.data.get("base_model_relation"):
        card.data["base_model_relation"] = "finetune"
    return str(card)


def _is_adapter(folder: Path) -> bool:
    return (folder / "adapter_config.json").exists()


def _hub_revision(result: Result, spec: Spec) -> str | None:
    revision = result.environment.get("model_revision")
    return revision if spec.model.pretrained and not ModelFiles(revision=revision).is_local else None


def _metadata(result: Result, spec: Spec, is_adapter: bool) -> ModelCardData:
    base = spec.model.id if _hub_revision(result, spec) else None
    task = "image-text-to-text" if spec.vision.has_images else "text-generation"
    scored = [
        EvalResult(
            task_type=task,
            dataset_type=_as_id(name := _scored_on(metric, result, spec)),
            dataset_name=name,
            dataset_split="test" if _is_of_test(metric, result) else "validation",
            metric_type=metric.partition("/")[0].removeprefix("eval_"),
            metric_value=round(result.metrics[metric] or 0, 4),
            metric_name=title,
        )
        for metric, title in _measured(result).items()
    ]
    return ModelCardData(
        library_name="peft" if is_adapter else "transformers",
        pipeline_tag=task,
        base_model=base,
        base_model_relation=base and ("adapter" if is_adapter else "finetune"),
        datasets=[path for path in spec.data.paths if _is_on_hub(path)] or None,
        tags=["lexp", _public(spec.task.name), _public(spec.method.name)],
        model_name=_title(spec),
        eval_results=scored or None,
    )


def _title(spec: Spec) -> str:
    model = _named(spec.model.id) if spec.model.pretrained and spec.model.id else spec.model.name
    return f"{PurePath(model).name}, trained on {' + '.join(map(_named, spec.data.paths)) or _public(spec.data.name)}"


def _usage(result: Result, spec: Spec, form: PromptForm | None, folder: Path, merged_in: str | None) -> str:
    base, revision = _escaped(_named(spec.model.id or "")), _hub_revision(result, spec)
    if not spec.model.pretrained:
        base = "a randomly initialised model"
    elif revision:
        base = f"[{base}](https://huggingface.co/{spec.model.id}) at commit `{revision[:12]}`"
    else:
        base = f"the local model {base}"
    how = f"lexp's `method={_public(spec.method.name)}` and `task={_public(spec.task.name)}`"
    bits = f", with that model quantised to {spec.quantization}" * (spec.quantization != "none")
    if merged_in:
        what = f"This is a whole model, in {merged_in}: {base}, merged with an adapter that was trained by {how}{bits}."
        what += " The results below are the adapter's, before the merge."
    elif _is_adapter(folder):
        what = f"This is a PEFT adapter for {base}. It was trained by {how}{bits}."
    else:
        what = f"This is a whole model, trained from {base} by {how}."
    what += " The licences of that model and of the data apply." * spec.model.pretrained
    if spec.vision.has_images:
        code = "It takes images. `lexp caption` runs it, given its cell or a folder that `lexp merge` wrote."
    else:
        has_tokenizer = any(folder.glob("tokenizer*"))
        public = spec.model_copy(update={"model": spec.model.model_copy(update={"config": _public(spec.model.config)})})
        code = _fenced(usage_code(public, form if has_tokenizer else None, _is_adapter(folder), revision), "python")
    return "\n\n".join([_START, what, "## Use", code, _END])


def _prompt(form: PromptForm) -> list[str]:
    lines = [_FORMS[form.kind] + " It answers with one of the labels in `classifier.json`." * form.classifies]
    if form.template or form.ending:
        shown = form.text({column: f"{{{column}}}" for column in form.columns})
        lines += ["The template, as a Python string:", _fenced(repr(shown))]
    if form.system:
        lines += ["The system prompt:", _fenced(form.system)]
    return lines


def _data(result: Result, spec: Spec) -> list[str]:
    data = spec.data
    trained = " and ".join(map(_named, data.paths)) or f"lexp's generated {data.generator} data"
    rows = [["Training", trained], ["Held out", _scored_on("eval_loss", result, spec)]]
    rows += [["Test", _scored_on("accuracy", result, spec)]] * _has_test(result)
    rows += [[f"Test set {each['name']}", _named(each["path"])] for each in data.named_sets]
    seen = None if spec.early_stopping or spec.keep_best else result.environment.get("budget")
    return [_table(["Use", "Rows"], rows), *([f"It trained on {seen:,} examples, counting repeats."] if seen else [])]


def _has_test(result: Result) -> bool:
    return result.environment.get("questions") not in (None, result.environment.get("held_out"))


def _is_of_test(metric: str, result: Result) -> bool:
    return bool(set_of(metric)) or (metric in ("accuracy", "macro_f1") and _has_test(result))


def _scored_on(metric: str, result: Result, spec: Spec) -> str:
    if name := set_of(metric):
        return name
    data, is_test = spec.data, _is_of_test(metric, result)
    path, split = (data.test_path, data.test_split) if is_test else (data.eval_path, data.eval_split)
    if isinstance(path, str):
        return _named(path) + f" ({split})" * bool(split)
    return f"{' + '.join(map(_named, data.paths)) or data.generator} ({split or ('test' if is_test else 'held out')})"


def _as_id(name: str) -> str:
    """The hub takes only what could be a data set's id."""
    bare = name.partition(" (")[0]
    return bare if re.fullmatch(r"([\w-]+/)?[\w.-]+", bare, re.ASCII) else re.sub(r"[^A-Za-z0-9_.]+", "-", bare)


def _measured(result: Result) -> dict[str, str]:
    return {
        metric: _METRICS[whole] + f" on {name}" * bool(name)
        for metric, value in result.metrics.items()
        for whole, _, name in [metric.partition("/")]
        if whole in _METRICS and value is not None and not (name and whole == "eval_loss")
    }


def _results(result: Result) -> list[str]:
    def shown(metric: str) -> str:
        value = result.metrics.get(metric)
        return "" if value is None else f"{value:.4f}" if metric.startswith("eval_loss") else f"{value:.1%}"

    rows = [
        [title, shown("{}_before{}{}".format(*metric.partition("/"))), shown(metric)]
        for metric, title in _measured(result).items()
    ]
    said = "These are of one run, with one seed."
    if scorer := result.environment.get("scorer"):
        said += f" Answers were greedy, and scored by `{scorer}`."
    return [_table(["Metric", "Before training", "After"], rows), said]


def _settings(result: Result, spec: Spec) -> dict[str, Any]:
    """The groups' options, the main settings, and any others that are not at their default."""
    defaults = keys.flatten(keys.defaults()) | {"quantize": "none"}
    return {
        key: _public(value, key)
        for key, value in keys.flat_settings(result.spec).items()
        if not (key.startswith(_NOT_SHOWN) or key.endswith("._target_") or key in ("hardware", "model", "data"))
        and (key in _ALWAYS_SHOWN or key in ("lora.rank", "lora.alpha", "lora.targets") or value != defaults.get(key))
    } | ({} if spec.model.pretrained else {"model.architecture": _public(spec.model.architecture)})


def _made_with(result: Result) -> str:
    versions = result.environment.get("versions", {})
    named = ", ".join(
        f"{name} {versions[name]}" for name in ("lexp", "torch", "transformers", "peft") if name in versions
    )
    return f"Trained on {result.environment.get('device')}, with {named}."


def _is_on_hub(path: str) -> bool:
    return not path.startswith(".") and is_repository(path, None)


def _named(path: str) -> str:
    """A hub id, or the last part of a path. A cell's weights are called after the cell."""
    own = PurePath(path)
    return path if _is_on_hub(path) else own.parent.name if own.name == "weights" and own.parent.name else own.name


def _public(value: Any, key: str = "") -> Any:
    """Reduce each path in a setting to its last part."""
    if isinstance(value, dict):
        return {name: _public(each, str(name)) for name, each in value.items()}
    if isinstance(value, list):
        return [_public(each, key) for each in value]
    if not isinstance(value, str) or key.endswith(_TEXT_KEYS):
        return value
    return _named(value) if key.endswith(_PATH_KEYS) or value.startswith(("/", "~", "file:")) else value


def _table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(map(_escaped, row))} |" for row in (headings, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(headings), *lines[1:]])


def _fenced(text: str, language: str = "text") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"


def _escaped(text: str) -> str:
    return escape_markdown(text, every_bracket=True)
