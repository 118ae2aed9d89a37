"""Hydra's flags and grammar, as its users know them."""

import os
import re
import shlex
import subprocess
import sys
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import hydra.utils
import pytest
import yaml

from lexp.cli.completion import complete
from lexp.cli.conf_folders import ConfFolders
from lexp.cli.main import dispatch
from lexp.utils import user_code
from support.specs import asked, requests, resolved

PARAMS = "model: tiny\nhydra:\n  sweeper:\n    params: {batch: '1,2', +lora.rank: 'range(4,9,4)'}\n"


@pytest.fixture(autouse=True)
def write(tmp_path, monkeypatch):
    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    monkeypatch.chdir(tmp_path)
    return write


@pytest.fixture
def printed(capsys):
    def printed(command, status=0):
        assert dispatch(shlex.split(command)) == status
        out, err = capsys.readouterr()
        return err if status else out

    return printed


def test_cfg_and_package(printed):
    assert printed("--cfg job --package lora lora.rank=4").startswith("# @package lora\nrank: 4\n")
    assert printed("-c job -p lora.rank -m lora.rank=4,8") == "4\n8\n"
    assert yaml.safe_load(printed("--cfg hydra method=dora"))["hydra"]["runtime"]["choices"]["method"] == "dora"
    assert printed("--cfg hydra --resolve -p hydra.sweep.dir output_dir=there") == "there\n"
    everything = yaml.safe_load(printed("--cfg all --resolve seed=3 'data.split_seed=${seed}'"))
    assert (everything["data"]["split_seed"], everything["hydra"]["job"]["name"]) == (3, "lexp")


def test_info_shows_ones_own_files(printed, write):
    write("conf/method/wide.yaml", "defaults: [lora]")
    assert re.search(r"method: wide:\n +method/lora", printed("--info defaults-tree method=wide"))
    assert str(Path("conf").resolve()) in printed("--info searchpath")


@pytest.mark.parametrize("flag", ["--cfg hydra", "--cfg all", "--info config"])
def test_no_secret_is_shown(printed, write, flag):
    write("mine.yaml", "loggers: {w: {_target_: json.loads, token: hunter2222}}")
    assert not re.search("hunter2222|h5x", printed(f"{flag} mine.yaml loggers.w.api_key=h5x"))


def test_the_sweepers_params_are_axes(printed, write):
    write("conf/experiment/study.yaml", PARAMS)
    cells = yaml.safe_load_all(printed("--cfg job experiment=study"))
    assert [(cell["batch"], cell["lora"]["rank"]) for cell in cells] == [(1, 4), (1, 8), (2, 4), (2, 8)]
    assert [each.spec.batch for each in requests("experiment=study batch=4")] == [4, 4]
    typed = requests("\"+hydra.sweeper.params.seed='1,2'\" hydra.sweeper.params.lora.rank=4,8")
    assert [(each.spec.seed, each.spec.lora.rank) for each in typed] == [(1, 4), (1, 8), (2, 4), (2, 8)]


def test_resolvers(monkeypatch):
    monkeypatch.setenv("TEAM", "nlp")
    command = "seed=1,2 'output_dir=${now:%S.%f}' 'data.path=${hydra:runtime.cwd}/a.csv' 'tags.team=${oc.env:TEAM}'"
    first, second = (each.spec for each in requests(command))
    assert first.output_dir == second.output_dir
    assert (first.data.path, first.tags) == (str(Path.cwd() / "a.csv"), {"team": "nlp"})


def test_glob(write, capsys):
    write("conf/method/mine.yaml", "defaults: [lora]")
    write("conf/experiment/mine_1.yaml", "seed: 1")
    assert [each.spec.method.name for each in requests("'method=glob([m*,pe*],exclude=miss*)'")] == ["mine", "peanut"]
    assert "leaves out method=peft" in capsys.readouterr().err
    assert len(requests("'memory=glob(*)'")) == len(ConfFolders().options("memory"))
    assert asked("'experiment=glob(mine*)'").seed == 1


def test_a_tilde_removes_an_entry_or_restores_a_default(write):
    write(
        "conf/experiment/study.yaml",
        "method: dora\nlr: 0.1\nlora.rank: 2\ncallbacks: {a: {_target_: A}, b: {_target_: B}}\nsweep: {seed: [1, 2]}",
    )
    (request,) = requests("experiment=study ~seed ~lr ~lora ~callbacks.a ~method.args.use_dora ~neftune")
    spec = request.spec
    assert (spec.seed, spec.lr, spec.lora.rank, [*spec.callbacks], spec.method.args) == (0, None, 16, ["b"], {})
    assert asked(shlex.join(request.overrides)) == spec
    assert asked("experiment=study ~experiment") == asked("")
    assert asked("data=gsm8k ~data.template").data.template is None


def test_tags_stay_text(write):
    write("mine.yaml", "tags: {old: 1.50, on: no, gone: x}")
    (request,) = requests("mine.yaml tags.version=1.10 'tags={n:007,ok:True,by:Zoë}' tags.mlflow.user=me ~tags.gone")
    expected = {"old": "1.50", "version": "1.10", "n": "007", "ok": "True", "by": "Zoë", "mlflow.user": "me"}
    assert request.spec.tags == asked(shlex.join(request.overrides)).tags == expected | {"on": "no"}
    assert asked("mine.yaml ~tags").tags == {}


def test_instantiating_matches_hydras():
    power = {"_target_": "math.pow", "_partial_": True, "_args_": [2]}
    fraction = {"_target_": "fractions.Fraction", "numerator": 1, "denominator": 3, "_convert_": "all"}
    settings = {"_target_": "types.SimpleNamespace", "_convert_": "all", "power": power, "deep": {"list": [fraction]}}
    own, theirs = user_code.instantiate(settings), hydra.utils.instantiate(settings)
    assert isinstance(own.power, partial)
    assert (own.power(3), own.deep) == (theirs.power(3), theirs.deep)
    assert user_code.instantiate(settings | {"_recursive_": False}).power == power


def test_an_optimizer_in_the_form_of_a_partial(write):
    write("conf/optimizer/mine.yaml", "_target_: torch.optim.AdamW\n_partial_: true\nbetas: [0.8, 0.9]\neps: 1e-3")
    expected = resolved("optimizer.name=mine optimizer.args.betas=[0.8,0.9] optimizer.args.eps=1e-6")
    assert resolved("optimizer=mine optimizer.args.eps=1e-6") == expected


def test_a_partial_reaches_a_callback_and_editing_it_makes_a_new_cell(project):
    code = "def write(text, trainer, module):\n    open('seen', 'w').write(f'{text} {trainer.global_step}')\n"
    hook = "{_target_:hooks.write,_partial_:true,_args_:[step]}"
    command = (
        f"model=tiny steps=2 'callbacks.a={{_target_:lightning.pytorch.callbacks.LambdaCallback,on_train_end:{hook}}}'"
    )
    for cells, edit in ((1, ""), (2, "# Edited.\n")):
        project.write("hooks.py", code + edit)
        project.succeed(command)
        assert (Path("seen").read_text(), len(project.cells())) == ("step 2", cells)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("~method", "cannot be removed"),
        ("~bacth", "Did you mean 'batch'?"),
        ("~callbacks.missing", "'callbacks.missing' does not exist"),
        ("~seed=3", "with no value"),
        ("-m batch=glob(*)", "batch is no group"),
        ("-m method=glob(zz*)", "matches none"),
        ("--cfg job -p lroa", "Did you mean 'lora'?"),
        ("--cfg hydra -p hydra.sweper", "Did you mean 'sweeper'?"),
        ("-p lora", "Add --cfg job"),
        ("-m hydra.job.name=a,b", "cannot be swept"),
        ("hydra.searchpath=[file://x]", "--config-dir"),
        ("-sc install=csh", "bash, zsh or fish"),
    ],
)
def test_mistakes(printed, command, message):
    assert message in printed(command, status=2)


def test_what_is_completed(write):
    write("conf/method/qmine.yaml", "")
    write("rows/$(date).csv", "")
    write("rows/a.csv", "")
    assert complete([], "pre") == ["precision.", "precision=", "preview"]
    assert complete(["plan", "--json"], "method=full,q") == ["method=full,qlora", "method=full,qmine"]
    assert complete(["-m"], "trainer.det") == ["trainer.detect_anomaly=", "trainer.deterministic="]
    assert complete([], "search=") == ["search=grid", "search=race"]
    assert complete([], "data.path=rows/") == ["data.path=rows/a.csv"]
    assert complete([], "~neft") == ["~neftune"]
    assert complete(["merge"], "me") == []


@pytest.mark.slow
def test_completion_in_bash(write):
    write("bin/lexp", f'#!/bin/sh\nexec {sys.executable} -m lexp "$@"\n')
    Path("bin/lexp").chmod(0o755)
    script = """
        eval "$(lexp -sc install=bash)"
        function=$(complete -p lexp | awk '{print $(NF-1)}')
        for COMP_LINE in 'lexp -m optimizer=mu' 'lexp -m hydra/launcher=sl'; do
            COMP_POINT=${#COMP_LINE} COMP_CWORD=2 $function 2>/dev/null
            echo "${COMPREPLY[@]}"
        done
    """
    env = os.environ | {"PATH": f"{Path('bin').resolve()}:{os.environ['PATH']}"}
    done = subprocess.run(["bash", "-c", script], capture_output=True, text=True, env=env)
    assert done.stdout == "optimizer=muon\nhydra/launcher=slurm\n", done.stderr


@pytest.mark.skipif(not find_spec("optuna"), reason="needs hydra-optuna-sweeper")
def test_optuna(project):
    command = "-m hydra/sweeper=optuna hydra.sweeper.n_trials=3 model=tiny steps=2 'lr=tag(log,interval(1e-4,1e-2))'"
    assert project.succeed(f"{command} --cfg job -p lr").out == "tag(log,interval(1e-4,1e-2))\n"
    assert re.findall(r"(?m)^\[(\S+)\] lr=\S+: ok", project.succeed(command).err) == ["1/3", "2/3", "3/3"]
    best = min(project.cells(), key=lambda cell: cell.metrics["eval_loss"])
    found = yaml.safe_load((project.path / "multirun/optimization_results.yaml").read_text())
    assert (found["best_params"], found["best_value"]) == ({"lr": best.result["spec"]["lr"]}, best.metrics["eval_loss"])


@pytest.mark.skipif(not find_spec("optuna"), reason="needs hydra-optuna-sweeper")
def test_optuna_goes_on_after_a_cell_that_diverges(project):
    sweeper = "hydra/sweeper=optuna hydra.sweeper.n_trials=4 hydra.sweeper.sampler.seed=0"
    ran = project.succeed(f"-m {sweeper} model=tiny method=full steps=2 warmup=0 objective=tokens_per_sec lr=1e-3,1e30")
    assert sorted(cell.result["status"] for cell in project.cells()) == ["diverged", "ok"]
    assert re.search(r"\[4/4\] lr=\S+: drawn before", ran.err)
    assert "hydra.sweeper.direction=maximize" in ran.err
    assert yaml.safe_load((project.path / "multirun/optimization_results.yaml").read_text())["best_params"]["lr"] < 1
