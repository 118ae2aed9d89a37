"""The Python in a model card, which loads the weights with stock libraries and asks them as they were trained."""

from collections.abc import Sequence
from typing import Any

from lexp.data.prompt_form import PromptForm
from lexp.spec.schema import Spec

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_GENERATE = """\
config = GenerationConfig.from_pretrained(folder)
output = model.generate(**inputs.to(model.device), generation_config=config, max_new_tokens=256, do_sample=False)
print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))"""
_CLASSIFY = """\
form = json.loads(Path(cached_file(folder, "classifier.json")).read_bytes())
prompt = form["prompt"].format(**{values})
ids = form["start"] + tokenizer(prompt, add_special_tokens=False).input_ids
if len(ids) > form["max_tokens"]:
    del ids[form["max_tokens"] - form["keep_last"] : -form["keep_last"]]
left = form["labels"]
while len(left) > 1:  # Greedy, among the tokens that continue some label.
    logits = model(torch.tensor([ids], device=model.device)).logits[0, -1]
    ids.append(max((tokens[0] for tokens in left.values()), key=logits.__getitem__))
    left = {{label: tokens[1:] for label, tokens in left.items() if tokens[0] == ids[-1]}}
print(*left)"""


def usage_code(spec: Spec, form: PromptForm | None, is_adapter: bool, revision: str | None) -> str:
    """With no `form`, the model has no tokenizer, and is only loaded. `revision` is the base's commit on the hub."""
    lines = ['folder = "."  # This folder, or its id on the hub.']
    lines += ["tokenizer = AutoTokenizer.from_pretrained(folder)"] if form else []
    lines += _adapter(spec, revision) if is_adapter else ["model = AutoModelForCausalLM.from_pretrained(folder)"]
    body = "\n".join([*lines, *(["", *_asking(form)] if form else [])])
    return "\n\n".join(filter(None, [*_imports(body), body]))


def _adapter(spec: Spec, revision: str | None) -> list[str]:
    dtype = f"torch.{_DTYPES[spec.precision.dtype]}"
    options = [*([f"revision={revision!r}"] if revision else []), f"dtype={dtype}"]
    options += [f"{key}={value!r}" for key, value in spec.model.config.items() if not key.startswith("_")]
    options += ["trust_remote_code=True"] * spec.model.trust_remote_code
    lines = ["name = PeftConfig.from_pretrained(folder).base_model_name_or_path"]
    if spec.quantization != "none":
        four_bits = f"load_in_4bit=True, bnb_4bit_quant_type={spec.quantization!r}, bnb_4bit_use_double_quant=True"
        bits = "load_in_8bit=True" if spec.quantization == "int8" else f"{four_bits}, bnb_4bit_compute_dtype={dtype}"
        lines.append(f"bits = BitsAndBytesConfig({bits})")
        options.append("quantization_config=bits")
    lines.append(f"base = AutoModelForCausalLM.from_pretrained(name, {', '.join(options)})")
    if spec.model.new_tokens:
        lines.append("base.resize_token_embeddings(max(len(tokenizer), base.get_input_embeddings().num_embeddings))")
    return [*lines, "model = PeftModel.from_pretrained(base, folder)"]


def _asking(form: PromptForm) -> list[str]:
    values = {column: f"Your {column}" for column in form.columns}
    if form.classifies:
        return [_CLASSIFY.format(values=values)]
    text = "Once upon a time" if form.kind == "text" else form.text(values)
    if form.kind != "chat":
        if text.endswith(" ") and not form.keeps_space:
            remark = "  # The space after it is part of the answer's first token."
            return [f"prompt = {text[:-1]!r}{remark}", 'inputs = tokenizer(prompt, return_tensors="pt")', _GENERATE]
        return [f"prompt = {text!r}", 'inputs = tokenizer(prompt, return_tensors="pt")', _GENERATE]
    system: list[dict[str, Any]] = [{"role": "system", "content": form.system}] if form.system else []
    tools = "tools=tools, " * bool(form.tools)
    return [
        *([f"tools = {form.tools!r}"] if tools else []),
        f"messages = {[*system, {'role': 'user', 'content': text}]!r}",
        f'inputs = tokenizer.apply_chat_template(messages, {tools}add_generation_prompt=True, return_tensors="pt")',
        _GENERATE,
    ]


def _imports(body: str) -> list[str]:
    def used(module: str, names: Sequence[str]) -> list[str]:
        found = [name for name in names if f"{name}(" in body or f"{name}." in body]
        return [f"from {module} import {', '.join(found)}"] if found else []

    libraries = ["import torch"] * ("torch." in body) + used("peft", ["PeftConfig", "PeftModel"])
    libraries += used(
        "transformers", ["AutoModelForCausalLM", "AutoTokenizer", "BitsAndBytesConfig", "GenerationConfig"]
    )
    libraries += used("transformers.utils", ["cached_file"])
    return ["\n".join(["import json"] * ("json.loads" in body) + used("pathlib", ["Path"])), "\n".join(libraries)]
