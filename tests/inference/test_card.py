"""The model card is true, has the hub's metadata, and gives nothing of this machine away."""

import json
import re

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from support.saved import RUN, TEMPLATE, TINY, run_card, sums, write_rows


def test_a_card_has_the_results_and_no_path_or_secret(project, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", secret := "k3y-0f-mine")
    train, test = (write_rows(project, f"my data/{name}.jsonl", sums(range(20))) for name in ("train", "test"))
    project.succeed("model=tiny method=full steps=1 output_dir=start")
    base = project.cell(output_dir="start").path / "weights"
    data = f"'data.path={train}' 'data.test_path={{quiz:{test}}}' \"data.template='{secret} ``` {{q}}='\""
    project.succeed(f"model.id={base} {RUN} {data} lora.rank=4 tags.key={secret}")
    cell = project.cell()
    file = cell.path / "weights/README.md"
    card = ModelCard.load(file)
    assert (card.data.library_name, card.data.base_model, card.data.datasets) == ("peft", None, None)
    assert {each.metric_type: each.metric_value for each in card.data.eval_results} == {
        "loss": round(cell.metrics["eval_loss"], 4),
        "accuracy": round(cell.metrics["accuracy/quiz"], 4),
    }
    hubs_pattern = r"(?:[\w-]+/)?[\w.-]+"
    assert all(re.fullmatch(hubs_pattern, each.dataset_type, re.ASCII) for each in card.data.eval_results)
    assert f"| {cell.metrics['eval_loss_before']:.4f} | {cell.metrics['eval_loss']:.4f} |" in card.text
    assert all(part in card.text for part in ("train.jsonl", "lora.rank: 4", "lr: 0.01", "````text\n'*** ``` {q}='"))

    file.write_text(file.read_text().replace("---\n", "---\nlicense: mit\n", 1) + "\nMy own words.\n")
    project.succeed("merge best merged --no-eval")
    merged = ModelCard.load(project.path / "merged/README.md")
    assert (merged.data.library_name, merged.data.license) == ("transformers", "mit")
    assert merged.data.eval_results == card.data.eval_results
    assert "My own words." in merged.text
    assert "Peft" not in merged.text
    written = file.read_text() + str(merged) + (cell.path / "weights/prompt.json").read_text()
    assert [part for part in (secret, project.path.name, "my data", "/tmp") if part in written] == []


def test_a_files_name_stays_text_when_the_owner_defines_a_link(project):
    write_rows(project, "v2 [draft].jsonl", sums(range(20)))
    project.succeed(f"{TINY} \"data.path='v2 [draft].jsonl'\"")
    text = ModelCard.load(project.cell().path / "weights/README.md").text
    page = MarkdownIt().enable("table").render(text + "\n[draft]: https://example.com\n")
    assert "v2 [draft].jsonl" in page
    assert "example.com" not in page


@pytest.mark.hub
@pytest.mark.exhaustive
def test_a_base_on_the_hub_is_named_and_pinned(project):
    write_rows(project, "train.jsonl", [row | {"a": f"It is {row['a']}"} for row in sums(range(20))])
    project.succeed(f"model.id=EleutherAI/pythia-14m {RUN} lr=1e-3 data.path=train.jsonl {TEMPLATE}")
    project.succeed("merge best merged --no-eval")
    cell, said = project.cell(), project.succeed("chat best 'Your q' --max-new-tokens 8").out
    for folder, relation in ((cell.path / "weights", "adapter"), (project.path / "merged", "finetune")):
        card = ModelCard.load(folder / "README.md")
        assert (card.data.base_model, card.data.base_model_relation) == ("EleutherAI/pythia-14m", relation)
        assert cell.result["environment"]["model_revision"][:12] in card.text
        assert run_card(folder)[1] == said


def test_a_card_that_cannot_be_written_loses_no_cell(project):
    write_rows(project, "train.jsonl", sums(range(20)))
    project.write(
        "mine.py",
        """
        import os
        from lightning.pytorch import Callback
        import lexp.train.weights

        class Spoils(Callback):
            def on_train_end(self, trainer, module):
                os.remove("train.jsonl")
                lexp.train.weights.model_card = None
        """,
    )
    project.succeed(f"{TINY} data.path=train.jsonl callbacks.c._target_=mine.Spoils")
    cell = project.cell()
    assert all(f"saved with no {name}" in json.dumps(cell.result["notes"]) for name in ("README.md", "prompt.json"))
    assert not (cell.path / "weights/README.md").exists()
    assert (cell.path / "weights/adapter_model.safetensors").exists()
