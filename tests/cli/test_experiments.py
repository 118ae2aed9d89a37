import re
import shlex
import shutil
import subprocess
import sys

import pytest
from hydra.core.config_store import ConfigStore

from lexp.cli.compose import composing
from lexp.cli.conf_folders import ConfFolders
from lexp.plan.changes import Change
from lexp.spec.keys import GROUPS
from lexp.utils.errors import InputError
from support.specs import asked, requests

STUDY = """
    model: tiny
    steps: 2
    lora.alpha: 8
    sweep:
      batch: [1, 2]
    cells:
      - {method: lora, lora: {rank: 4}}
      - {method: full, lr: 1e-3}
"""


def test_one_file_is_a_whole_sweep(project):
    project.write("conf/experiment/study.yaml", STUDY)
    project.succeed("experiment=study")
    specs = [cell.result["spec"] for cell in project.cells()]
    found = {(s["method"]["name"], s["batch"], s["lr"], s["lora"]["rank"], s["lora"]["alpha"]) for s in specs}
    assert found == {(m, b, *rest) for b in (1, 2) for m, *rest in [("lora", 2e-4, 4, 8), ("full", 1e-3, 16, 32)]}
    assert project.cell("method=full", "batch=2").result["overrides"][0] == "experiment=study"


def test_the_command_line_wins_and_replaces_an_axis(project):
    project.write("conf/experiment/study.yaml", STUDY)
    specs = [request.spec for request in requests("+experiment=study batch=4 steps=9 model=gpt2 lr=0.5")]
    assert [(s.method.name, s.batch, s.steps, s.model.name, s.lr) for s in specs] == [
        ("lora", 4, 9, "gpt2", 0.5),
        ("full", 4, 9, "gpt2", 0.5),
    ]


def test_hydras_own_style_works_and_can_extend_another_experiment(project):
    project.write(
        "conf/experiment/base.yaml",
        """
        # @package _global_
        defaults:
          - override /method: qlora
          - _self_
        global_batch: ${batch}
        sweep:
          batch: [1, 2]
        """,
    )
    project.write("conf/experiment/longer.yaml", "# @package _global_\ndefaults: [base]\nsteps: 50\n")
    for name, steps in (("base", None), ("longer", 50)):
        specs = [request.spec for request in requests(f"experiment={name}")]
        assert [(s.method.name, s.global_batch, s.steps) for s in specs] == [("qlora", n, steps) for n in (1, 2)]


def test_a_built_in_study_can_be_moved_to_ones_own_model_and_data(project):
    project.write("conf/experiment/mine.yaml", "defaults: [method_comparison]\nmodel: tiny\ndata.path: mine.jsonl")
    specs = [request.spec for request in requests("experiment=mine")]
    assert len(specs) == 26
    assert {(s.model.name, s.precision.name, s.steps, s.data.path) for s in specs} == {
        ("tiny", "bf16", 5000, "mine.jsonl")
    }
    assert {(s.data.test_path, s.data.template, s.data.max_characters) for s in specs} == {(None, None, None)}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_works(project, encoding):
    project.write("conf/experiment/study.yaml", "").write_bytes("name: étude\r\nsteps: 7\r\n".encode(encoding))
    spec = asked("experiment=study")
    assert (spec.name, spec.steps) == ("étude", 7)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("bacth: 2", "study.yaml: Unknown key 'bacth'. Did you mean 'batch'?"),
        ("defaults: [study]", "study.yaml extends itself"),
        ("defaults: [method_comparisn]", "Did you mean 'method_comparison'?"),
        ("sweep: {bacth: [1]}", "Did you mean 'batch'?"),
        ("cells: [{lora: {rnak: 1}}]", "Did you mean 'lora.rank'?"),
        ("sweep: {batch: 4}", "should be a list"),
        ("sweep: {method: [lora, nope]}", "method=nope is not an option"),
        ("method: nope", "method=nope is not an option"),
        ("sweep: {batch: [1]}\ncells: [{batch: 2}]", "both sweep and cells"),
        ("batch: [1,\n", "line 2"),
        ("batch: 1\nbatch: 2", "duplicate key"),
    ],
)
def test_mistakes_in_the_file(project, text, message):
    project.write("conf/experiment/study.yaml", text)
    assert message in project.refuse("experiment=study")


def test_ones_own_options_are_found_and_checked(project):
    project.write("conf/method/wide.yaml", "defaults: [lora, _self_]\nargs: {use_rslora: true}\n")
    method = asked("method=wide").method
    assert (method.name, method.args, method.uses_lora) == ("wide", {"use_rslora": True}, True)
    project.write("conf/hardware/mine.yaml", "capcity: 8GiB\n")
    assert "Did you mean 'hardware.capacity'?" in project.refuse("hardware=mine")


def test_a_file_named_like_a_built_in_is_not_ignored_silently(project):
    project.write("conf/method/lora.yaml", "rates: {adam: 1.0}\n")
    assert "has the same name" in project.refuse("batch=1")


def test_ones_own_model_or_data_discards_the_presets():
    spec = asked("model=tiny model.id=some/model data.path=rows.jsonl data.eval_size=16")
    assert (spec.model.pretrained, spec.model.architecture, spec.model.name) == (True, {}, "model")
    assert (spec.data.generator, spec.data.train_size, spec.data.eval_size) == (None, None, 16)


@pytest.mark.parametrize("path", ["données/été (2).jsonl", "a=b.jsonl", "it's.jsonl", "[draft] rows.jsonl"])
def test_paths_need_no_quotes(path):
    assert asked(f'"data.path={path}"').data.path == path


def test_named_paths_need_no_quotes():
    named = asked("'data.test_path={a:été (2).jsonl,arc-easy:my rows.jsonl}' data.path=a.jsonl").data.test_path
    assert {each["name"]: each["path"] for each in named} == {"a": "été (2).jsonl", "arc-easy": "my rows.jsonl"}


@pytest.mark.parametrize("group", [*GROUPS, "experiment"])
@pytest.mark.slow
def test_every_built_in_option_composes(group):
    options = [option for option in ConfFolders().options(group) if option not in ("peft", "shapes")]
    composed = requests(f"{group}={','.join(options)}")  # Those two need a type and an encoder.
    assert {request.overrides[0] for request in composed} == {f"{group}={option}" for option in options}


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("settings", "metric"),
    [("objective=trainable_params", "trainable_params"), ("task=dpo data.path=pairs.jsonl", "preference_error")],
)
def test_a_sweeper_plugin_gets_the_objective(project, settings, metric):
    project.write("pairs.jsonl", "".join(f'{{"prompt": "{n}", "chosen": "a", "rejected": "b"}}\n' for n in range(40)))
    project.write(
        "hydra_plugins/halving.py",
        """
        from hydra.core.config_store import ConfigStore
        from hydra.core.plugins import Plugins
        from hydra.plugins.sweeper import Sweeper

        class Halving(Sweeper):
            def setup(self, **parts):
                self.launcher = Plugins.instance().instantiate_launcher(**parts)

            def sweep(self, arguments):
                for index, rank in enumerate((8, 4)):
                    (job,) = self.launcher.launch([[*arguments, f"lora.rank={rank}"]], initial_job_idx=index)
                    print("objective", job.return_value)

        ConfigStore.instance().store("halving", {"_target_": f"{__name__}.Halving"}, group="hydra/sweeper")
        """,
    )
    arguments = ["-m", "hydra/sweeper=halving", "model=tiny", "steps=1", *settings.split()]
    done = subprocess.run([sys.executable, "-m", "lexp", *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    first, second = (project.cell(f"lora.rank={rank}").metrics[metric] for rank in (8, 4))
    assert f"objective {first}\nobjective {second}\n" in done.stdout
    assert re.findall(r"(?m)^\[(\S+)\] .*: ok", done.stderr) == ["1", "2"]
    assert len(project.runs()) == 2


@pytest.mark.parametrize(
    "command",
    [
        "seed=0,10 lr=1e-4,0.5 lora.rank=4 method=dora label=7x warmup=0",
        "data=gsm8k data.train_size=5 model.id=someone/something memory_limit=1000",
        "experiment=method_comparison_small method=ia3 steps=3 lora.rank=2",
        "seed=1,2 'data.split_seed=${seed}'",
        "fast=false clip=null schedule=linear label=true,null,nan.x,_1 data.path=/a/b-c.jsonl lr=auto",
    ],
)
def test_jobs_that_share_a_composition_are_what_hydra_makes_of_each(command):
    with composing(shlex.split(command)) as composer:
        configs = map(composer.config, composer.jobs())
        assert composer.listed_requests() == [composer.request(config, config.hydra) for config in configs]


def test_a_group_of_ones_own_may_be_named_like_a_key(project):
    for name, warmup in (("cosine", 0.2), ("linear", 0.3)):
        project.write(f"conf/schedule/{name}.yaml", f"# @package _global_\nschedule: {name}\nwarmup: {warmup}")
    project.write("conf/experiment/study.yaml", "defaults: [/schedule: cosine]")
    spec = asked("experiment=study schedule=linear")
    assert (spec.schedule, spec.warmup) == ("linear", 0.3)


@pytest.mark.parametrize("is_builtin", [False, True])
def test_an_edited_file_is_read_again_in_the_same_process(tmp_path, monkeypatch, is_builtin):
    monkeypatch.chdir(tmp_path)
    conf = shutil.copytree(ConfFolders().builtin, tmp_path / "conf")
    if is_builtin:
        monkeypatch.setattr("lexp.cli.conf_folders.builtin_conf", conf.resolve)
    for rows in (16, 32):
        (conf / "memory/mine.yaml").write_text(f"head_chunk: {rows}")
        assert asked("memory=mine").memory.head_chunk == rows


def test_hydras_callbacks_and_job_settings_reach_each_cell(project, monkeypatch):
    project.write(
        "job_log.py",
        """
        import os

        class JobLog:
            def on_job_start(self, config, **_):
                print("job", config.quantize, os.environ["JOB_NOTE"])

            def on_multirun_start(self, **_): ...
            def on_multirun_end(self, **_): ...
            def on_job_end(self, **_): ...
        """,
    )
    monkeypatch.syspath_prepend(project.path)
    hydra = "+hydra.callbacks.log._target_=job_log.JobLog +hydra.job.env_set.JOB_NOTE=noted"
    ran = project.lexp(f"-m model=tiny method=full quantize=nf4,fp4 {hydra}")  # Unsupported, so nothing trains.
    assert "job nf4 noted\njob fp4 noted\n" in ran.out


def test_applying_a_change_leaves_the_built_in_option_as_it_was():
    (request,) = requests("")
    Change.of({"memory": "recompute", "memory.head_chunk": 8}).applied(request)
    assert Change.of({"memory": "recompute"}).applied(request).spec.memory == asked("memory=recompute").memory


def test_a_missing_slurm_plugin_is_named(monkeypatch):
    requests("")  # Loads Hydra's plugins.
    monkeypatch.setattr("lexp.cli.compose.find_spec", lambda _: None)
    monkeypatch.delitem(ConfigStore.instance().repo["hydra"]["launcher"], "submitit_slurm.yaml", raising=False)
    with pytest.raises(InputError, match="Slurm needs hydra-submitit-launcher"):
        requests("hydra/launcher=slurm")
