"""`lexp FILE.yaml`: a cell's config.yaml repeats it, and a file of one's own works the same way."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
import yaml

from lexp.cell.cell import Cell
from lexp.cli.compose import composing
from lexp.cli.conf_folders import ConfFolders
from lexp.cli.tune import write_experiment
from lexp.inputs import Inputs, ModelFiles
from lexp.spec.keys import GROUPS
from lexp.utils.errors import InputError
from support.specs import CPU, asked, requests, resolved
from support.stored import CHECKPOINTED, MACHINE, checkpointed

STORED = Path(__file__).parents[1] / "stored"
SMALL = "model=tiny steps=2 warmup=0 data.train_size=8 data.eval_size=2"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def cell_of(request):
    return Cell(request, Inputs(model=ModelFiles(), train=[]), CPU, {})


def record(cell):
    """Write what a sweep leaves of a cell's settings, and return the file."""
    folder = cell.folder()
    folder.path.mkdir(parents=True, exist_ok=True)
    folder.config_file.write_text(yaml.safe_dump(cell.config(), sort_keys=False))
    folder.write_result(cell.draft(None).model_copy(update={"status": "ok"}))
    return shlex.quote(str(folder.config_file.relative_to(Path.cwd())))


def recorded(command):
    (request,) = requests(command)
    return record(cell_of(request))


def assert_repeats(request):
    cell = cell_of(request)
    (again,) = requests(record(cell))
    repeated = cell_of(again)
    assert repeated.identity == cell.identity
    assert repeated.spec == cell.spec.model_copy(update={"search": "grid", "budget": None, "rerun": False})


@pytest.mark.parametrize(
    "command",
    [
        "",
        "method=qlora lr_scale=3 batch=8 rerun=true",
        "method=full lr=1e-4 lr_scale=0.2 lr=auto search=race budget=2h model=tiny model.architecture.hidden_size=8",
        "task=kto task.beta=0.3 optimizer=muon data.path=pairs.jsonl epochs=2.5 precision=fp8",
        "task=classify 'data.path=[a.csv,{path:b.csv,label:kind}]' data.weights=[1,2] data.test_path=[x.csv,y.csv]",
        "model=tiny data=shapes vision.architecture={model_type:dinov2,hidden_size:16} vision.tokens=4",
        r"data.path=a.csv 'data.template=Is \${a price} \\\${b} *** {q}?' 'label=\${seed}' name=1.10 tags.a.b=1e3",
        "devices=2 memory=lean schedule=wsd 'model.new_tokens=[<a>,007]' lora.init=pissa trainer.limit_val_batches=1",
        "devices=4 strategy=deepspeed_z3 strategy.zero.overlap_comm=true callbacks.a._target_=json.loads",
    ],
)
def test_a_cells_file_gives_the_same_cell(command):
    assert_repeats(*requests(command))


@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.slow
@pytest.mark.exhaustive
def test_with_every_built_in_option(group):
    for request in requests(f"{group}={','.join(set(ConfFolders().options(group)) - {'peft'})}"):
        assert_repeats(request)


def test_ones_own_options_need_not_be_there_any_more(folder):
    for group, text in (("method", "_target_: lexp.methods.lora.Lora\nrates: {adam: 0.1}"), ("data", "path: a.csv")):
        (folder / "conf" / group).mkdir(parents=True)
        (folder / f"conf/{group}/mine.yaml").write_text(text)
    file, before = recorded("method=mine data=mine"), resolved("method=mine data=mine")
    shutil.rmtree(folder / "conf")
    assert resolved(file) == before


@pytest.mark.parametrize(
    ("first", "then"),
    [
        ("method=qlora", "method=lora"),
        ("method=lora", "method=qlora"),
        ("method=dora lora.rank=4", "method=full"),
        ("lr=0.01 seed=3", "method=full optimizer=sgd steps=7"),
        ("data.path=a.jsonl", "task=dpo"),
        ("model=tiny", "model=gpt2"),
        ("model=tiny", "model.id=some/model data.path=rows.jsonl"),
        ("data.path=a.csv data.prompt=q model.id=one/a", "data.path=b.csv model.id=two/b"),
        ("method=dora callbacks.a._target_=json.loads", "method.args.use_rslora=true ~callbacks.a"),
        ("eval_every=2 scorer=exact_match trainer.fast_dev_run=true", "trainer.fast_dev_run=false"),
    ],
)
def test_what_follows_it_acts_as_it_would_have_on_the_first_command(first, then):
    assert resolved(f"{recorded(first)} {then}") == resolved(f"{first} {then}")


def test_a_new_lr_replaces_the_scaled_one():
    file = recorded("lr_scale=3")
    assert (asked(f"{file} lr=0.5").learning_rate, asked(f"{file} lr_scale=2").learning_rate) == (0.5, 0.0012)


def test_images_that_were_ignored_stay_ignored():
    assert asked(recorded("vision.native=false")).vision.native is False


def test_a_secret_is_asked_for_again():
    logger = "loggers.w._target_=json.loads loggers.w.api_key=hunter2222 loggers.w.uri=https://me:pass4444@host.org/x"
    file = recorded(logger)
    with pytest.raises(InputError, match=r"after the file: loggers\.w\.api_key=\.\.\. loggers\.w\.uri=\.\.\.$"):
        asked(file)
    assert resolved(f"{file} {logger}") == resolved(logger)
    assert asked(f"{file} ~loggers.w").loggers == {}
    with pytest.raises(InputError, match=r"data\.template=\.\.\.$"):
        asked(recorded("data.path=a.csv 'data.template=Bearer abc {q}'"))


@pytest.mark.parametrize(
    "file",
    [file for name in CHECKPOINTED for file in sorted(STORED.glob(f"release-*/{name}/*/config.yaml"))],
    ids=lambda file: f"{file.parents[2].name}-{file.parents[1].name}",
)
def test_the_files_of_a_release(file):
    name = file.parents[1].name
    again = resolved(f"{shlex.quote(str(file))} ~loggers")
    assert again == resolved(checkpointed(name))


def test_a_released_cell_resumes_from_its_file(project, workers, monkeypatch):
    shutil.copytree(STORED / "release-0.2.0/lora", project.path / "lora")
    monkeypatch.setitem(vars(workers), "machine", MACHINE)
    file = project.cell(output_dir="lora").path / "config.yaml"
    assert "resuming from its checkpoint" in project.succeed(f"{file} ~loggers").err
    unbroken = json.loads((STORED / "release-0.2.0/unbroken_losses.json").read_text())["lora"]
    assert project.cell(output_dir="lora").series("loss") == pytest.approx(unbroken, rel=1e-4)


def test_the_winner_is_skipped_trained_again_and_swept(project):
    project.succeed(f"-m {SMALL} name=study method=lora lr=1e-3 lr_scale=1,30")
    winner = project.cell("lr_scale=30")
    loss, identity = winner.metrics["eval_loss"], winner.result["cell"]
    for name in ("best", "study/best", identity[:6], winner.path):
        assert "skipped, already done" in project.succeed(f"{name}/config.yaml").err
    project.succeed("best/config.yaml output_dir=again")
    again = project.cell(output_dir="again")
    assert (again.result["cell"], again.metrics["eval_loss"]) == (identity, loss)
    assert "skipped" not in project.succeed(f"{winner.path} rerun=true").err
    assert winner.metrics["eval_loss"] == loss

    out = project.succeed("-m best/config.yaml seed=0,1").out
    commands = [line.partition("lexp ")[2] for line in out.splitlines() if line.startswith("  ") and "lexp " in line]
    assert commands
    assert not any("best/" in command for command in commands)
    alone = out.partition("To train it alone:")[2].splitlines()[1].partition("lexp ")[2]
    assert "skipped, already done" in project.succeed(alone).err
    assert len(project.plan("best/config.yaml")) == 1
    assert "Data arithmetic" in project.succeed("preview best/config.yaml").out


def test_a_repeated_command_means_the_same_best(project):
    project.succeed(f"{SMALL} seed=5")
    project.succeed(f"{SMALL} lr=1e-3")
    for _ in range(2):  # Its sweep has the same cells as the latest, and takes that one's record over.
        assert project.cell("lr=1e-3").path.name in project.succeed("best/config.yaml").err
    for _ in range(2):
        project.succeed("-m best/config.yaml lr_scale=2,3")
        assert len(project.cells()) == 4


@pytest.mark.exhaustive
def test_the_cells_of_a_race(project):
    project.succeed(f"-m {SMALL} steps=16 batch=2,4 lr=1e-5,1e-2 search=race")
    kinds = {(cell.result["status"], bool(cell.result["timed_for"])): cell for cell in project.cells()}
    assert kinds.keys() == {("ok", False), ("ok", True), ("pruned", False)}
    for cell in kinds.values():
        project.succeed(f"{cell.path}/config.yaml")
    assert [cell.result["status"] for cell in project.cells()] == ["ok"] * 3
    assert len(kinds["pruned", False].lines()) == 16


def test_what_cfg_job_prints_can_be_run(project):
    command = r"method=dora lr=auto search=race batch=auto 'label=\${x}'"
    project.write("mine.yaml", project.succeed(f"--cfg job {command}").out)
    (written,), (typed,) = requests("mine.yaml"), requests(command)
    assert written.model_dump(exclude={"overrides"}) == typed.model_dump(exclude={"overrides"})


def test_a_copy_among_the_experiments(folder):
    (folder / "conf/experiment").mkdir(parents=True)
    shutil.copy(shlex.split(recorded("model.id=some/model"))[0], folder / "conf/experiment/copy.yaml")
    assert resolved("experiment=copy") == resolved("model.id=some/model")


def test_ones_own_file_by_path_and_by_config_name(folder):
    (folder / "conf/experiment").mkdir(parents=True)
    (folder / "conf/base.yaml").write_text("defaults: [config, {method: qlora}, _self_]\nsteps: 9\nseed: 1")
    (folder / "conf/mine.yaml").write_text("defaults: [base]\nglobal_batch: ${batch}\nsweep: {batch: [1, 2]}")
    (folder / "conf/experiment/short.yaml").write_text("steps: 3")
    expected = [each.spec for each in requests("method=qlora steps=9 seed=1 batch=1,2 'global_batch=${batch}'")]
    assert [each.spec for each in requests("conf/mine.yaml")] == expected
    with composing(["experiment=short", "batch=2"], config_name="mine") as composer:
        (request,) = composer.listed_requests()
    assert request.spec == expected[1].model_copy(update={"steps": 3})
    assert asked(shlex.join(request.overrides)) == request.spec


def test_a_primary_config_with_a_group_of_ones_own(folder):
    (folder / "conf/site").mkdir(parents=True)
    (folder / "conf/site/lab.yaml").write_text("# @package _global_\nseed: 4")
    text = (ConfFolders().builtin / "config.yaml").read_text()
    (folder / "conf/config.yaml").write_text(text.replace("method: lora", "method: dora\n  - site: lab"))
    with composing([], config_name="config") as composer:
        (request,) = composer.listed_requests()
    assert request.spec == asked("method=dora seed=4")


def test_a_file_is_not_taken_for_the_experiment_of_its_name(folder):
    (folder / "optimizers.yaml").write_text("seed: 7")
    (request,) = requests("optimizers.yaml")
    assert request.spec == asked(shlex.join(request.overrides)) == asked("seed=7")


def test_several_files_are_a_sweep_and_tune_extends_one():
    files = [recorded(f"seed={seed} method=dora") for seed in (1, 2)]
    first, second = requests(" ".join(files))
    assert (first.spec.seed, second.spec.seed) == (1, 2)
    paths = ",".join(each.overrides[0].partition("=")[2] for each in (first, second))
    assert requests(f"experiment={paths}") == [first, second]
    (typed,) = requests(f"{files[0]} memory=lean ~method.args.use_dora")
    assert asked(f"experiment={write_experiment(typed.overrides, None).stem}") == typed.spec


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("missing.yaml", "missing.yaml: no such file"),
        ("best/config.yaml", "there is no such folder"),
        ("best", "write best/config.yaml"),
        ("--config-name missing", "there is no missing.yaml"),
        ("--config-name a a.yaml", "Keep one"),
        ("a.yaml b.yaml", "add -m"),
        ("b.yaml", "b.yaml: Unknown key 'bacth'"),
    ],
)
def test_mistakes(project, command, message):
    project.write("a.yaml", "seed: 1")
    project.write("b.yaml", "bacth: 1" if command == "b.yaml" else "")
    assert message in project.refuse(command)
