"""What Transformers can load from a hub, lexp finds too, whether or not the hub lists a repository's files."""

import json
import re
import threading
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import constants, hf_api
from transformers import AutoModelForCausalLM, AutoTokenizer

from lexp.inference.saved import find_saved
from lexp.models.fetch import fetch_adapter, fetch_encoder, fetch_model, fetch_outline
from lexp.models.hub import USUAL_NAMES
from lexp.models.tokenizer import byte_tokenizer
from lexp.spec.groups import ModelSpec, VisionSpec
from lexp.utils.digest import digest, file_digest
from lexp.utils.errors import InputError
from support.hub import COMMITS, Hub
from support.models import tiny_model, with_lora

MODEL = ModelSpec(id="org/model")
NO_API = {"^/api/": 404}
HUBS = {"listed": {}, "no api": NO_API, "no tree": {"/tree/": 404}, "broken api": {"^/api/": 500}, "bare": NO_API}


@pytest.fixture
def hub(request, tmp_path, monkeypatch):
    kind = getattr(request, "param", "no api")
    with Hub(tmp_path / "served") as served:
        served.refused, served.gives_reasons = dict(HUBS[kind]), kind != "bare"
        # The hub's library reads HF_ENDPOINT and HF_HOME once, as it is imported.
        monkeypatch.setattr(constants, "ENDPOINT", served.url)
        monkeypatch.setattr(hf_api.api, "endpoint", served.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", served.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=served.serve_forever, args=[0.01], daemon=True).start()
        yield served
        served.shutdown()


def on(*kinds):
    return pytest.mark.parametrize("hub", kinds, indirect=True)


def publish(hub, files, repo="model", branch="main"):
    folder = hub.root / repo / branch
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


def publish_model(hub, branch="main", **options):
    folder = publish(hub, {"chat_template.jinja": "{{ messages }}"}, branch=branch)
    tiny_model(vocab_size=258).save_pretrained(folder, **options)
    byte_tokenizer().save_pretrained(folder)
    return folder


def names(folder):
    return {file.name for file in folder.iterdir()}


@on(*HUBS)
def test_a_model_has_the_same_files_and_identity_on_any_hub(hub):
    served = publish_model(hub, max_shard_size="40KB")
    found = fetch_model(MODEL)
    assert names(found.folder) == names(served)
    settings = {file.name: file_digest(file) for file in served.iterdir() if file.suffix != ".safetensors"}
    assert (found.revision, found.tokenizer) == (COMMITS["main"], digest(settings)[:16])
    assert AutoTokenizer.from_pretrained(found.folder).chat_template == "{{ messages }}"
    assert torch.equal(*(AutoModelForCausalLM.from_pretrained(f).lm_head.weight for f in (served, found.folder)))


@on("listed")
def test_a_listed_settings_file_of_any_name_is_in_the_digest_and_nothing_else_is(hub):
    served = publish(hub, {"config.json": {}, "notes.txt": "", "bpe.codes": "", "model.safetensors": ""})
    settings = {name: file_digest(served / name) for name in ("config.json", "notes.txt")}
    assert fetch_model(MODEL).tokenizer == digest(settings)[:16]


@on("listed", "bare")
@pytest.mark.parametrize(
    ("files", "unused"),
    [
        ({"model.safetensors": ""}, {"pytorch_model.bin": ""}),
        ({"pytorch_model.bin": ""}, {"training_args.bin": ""}),
        ({"pytorch_model.bin.index.json": {"weight_map": {"a": "1.bin", "b": "2.bin"}}, "1.bin": "", "2.bin": ""}, {}),
        (
            {"config.json": {"transformers_weights": "own.safetensors"}, "own.safetensors": ""},
            {"model.safetensors": ""},
        ),
        ({"model.safetensors": "", "vocab.json": "", "merges.txt": "", "spiece.model": "", "bpe.codes": ""}, {}),
    ],
)
def test_each_layout_is_fetched_with_one_set_of_weights(hub, files, unused):
    publish(hub, {"config.json": {}} | files | unused)
    assert names(fetch_model(MODEL).folder) == {"config.json", *files}


def test_the_usual_names_cover_every_tokenizer_in_transformers():
    sources = (file.read_text() for file in Path(transformers.__file__).parent.glob("models/*/tokenization_*.py"))
    tables = [table for text in sources for table in re.findall(r"VOCAB_FILES_NAMES = \{(.*?)\}", text, re.DOTALL)]
    assert {"vocab.json"} < set(re.findall(r': "(.+?)"', "".join(tables))) <= USUAL_NAMES


def test_a_models_own_code_is_followed_only_if_trusted(hub):
    settings = {
        "config.json": {"auto_map": {"AutoConfig": "shape.Config", "AutoModel": "org/other--far.Model"}},
        "tokenizer_config.json": {"auto_map": {"AutoTokenizer": ["cut.Tokenizer", None]}},
        "model.safetensors": "",
    }
    code = {"shape.py": "from .parts import x", "parts.py": "from .shape import y", "cut.py": "F = 'own.tiktoken'"}
    served = publish(hub, settings | code | {"own.tiktoken": ""})
    assert names(fetch_model(MODEL).folder) == set(settings)
    assert names(fetch_model(ModelSpec(id="org/model", trust_remote_code=True)).folder) == names(served)


@on("listed", "no api", "no tree")
def test_an_outline_has_no_weights_and_does_not_stand_in_for_the_model(hub):
    served = publish_model(hub)
    outline = fetch_outline(MODEL)
    assert names(outline.folder) == names(served) - {"model.safetensors"}
    assert fetch_model(MODEL) == outline
    assert names(outline.folder) == names(served)


def test_an_adapter_to_run_comes_with_its_base_tokenizer_and_prompt(hub):
    publish_model(hub)
    adapter = publish(hub, {"prompt.json": {"kind": "prompt", "template": "Q: {q}"}}, "adapter")
    model = with_lora(tiny_model())
    model.active_peft_config.base_model_name_or_path = "org/model"
    model.save_pretrained(adapter, save_embedding_layers=False)
    byte_tokenizer().save_pretrained(adapter)
    found = find_saved("org/adapter", {})
    assert (found.model.id, found.form.template) == ("org/model", "Q: {q}")
    assert names(found.tokenizer_files.folder) == names(adapter) - {"README.md"}


def test_an_encoder_and_an_adapter(hub):
    encoder = publish(hub, {"config.json": {}, "preprocessor_config.json": {}, "model.safetensors": ""}, "encoder")
    assert names(fetch_encoder(VisionSpec(id="org/encoder"), with_weights=True).folder) == names(encoder)
    adapter = publish(hub, {"projection.safetensors": "", "vision.json": ""}, "adapter")
    with_lora(tiny_model()).save_pretrained(adapter)
    found = fetch_adapter("org/adapter")
    assert names(found.folder) == names(adapter) - {"README.md"}
    assert found.digest == fetch_adapter(str(adapter)).digest
    with pytest.raises(InputError, match=r"For a whole model, use model\.id"):
        fetch_adapter("org/encoder")


@pytest.mark.parametrize("revision", ["v1", COMMITS["v1"]])
@pytest.mark.parametrize("outage", ["offline", "failing"])
def test_a_revision_is_found_and_then_served_by_the_cache(hub, monkeypatch, revision, outage):
    publish_model(hub, "v1")
    model = ModelSpec(id="org/model", revision=revision)
    found = fetch_model(model)
    assert found.revision == COMMITS["v1"]
    hub.refused = {"": 503}
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", outage == "offline")
    assert fetch_model(model) == found


def test_a_file_that_fails_does_not_pass_for_a_missing_one(hub):
    publish_model(hub)
    hub.refused["chat_template.jinja"] = 400
    with pytest.raises(InputError, match="cannot be reached"):
        fetch_model(MODEL)


@on("listed", "no api")
@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"id": "org/absent"}, "does not offer it"),
        ({"id": "org/no such"}, "does not offer it"),
        ({"id": "org/gated"}, "is gated.*hf auth login"),
        ({"id": "org/model", "revision": "v2"}, "no such revision"),
        ({"id": "org/model"}, "lacks config.json or weights"),
        ({"id": "org/empty"}, "lacks config.json or weights"),
    ],
)
def test_mistakes_are_named(hub, settings, said):
    index = {"weight_map": {"a": "model-1.safetensors", "b": "model-2.safetensors"}}
    publish(hub, {"config.json": {}, "model.safetensors.index.json": index, "model-1.safetensors": ""})
    publish(hub, {}, "empty")
    with pytest.raises(InputError, match=said):
        fetch_model(ModelSpec(**settings))


def test_a_hub_that_is_down(hub):
    hub.shutdown()
    hub.server_close()
    with pytest.raises(InputError, match="not in the cache, and the hub cannot be reached"):
        fetch_model(MODEL)


@on("bare")
def test_a_sweep_runs_from_a_mirror(project, hub, warm_start):
    publish_model(hub)
    mirror = {"HF_ENDPOINT": hub.url, "HF_HOME": str(project.path / "home"), "HF_HUB_OFFLINE": "0"}
    sweep = project.spawn("model.id=org/model steps=2 data=synthetic seq_len=16", env=warm_start | mirror)
    output, _ = sweep.communicate()
    assert sweep.returncode == 0, output
    assert project.cell().result["environment"]["model_revision"] == COMMITS["main"]
