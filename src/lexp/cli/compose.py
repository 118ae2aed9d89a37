"""Compose overrides into typed requests with Hydra. No DictConfig travels past this package."""

import argparse
import pickle
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf, errors

from lexp.cli import experiment
from lexp.cli.conf_folders import ConfFolders
from lexp.cli.output import remark
from lexp.cli.overrides import (
    Axis,
    experiment_names,
    experiment_text,
    for_hydra,
    option_name,
    parse_arguments,
    plain_values,
    to_text,
    unquote_literals,
)
from lexp.cli.selection import NamedCells
from lexp.cli.settings_files import SettingsFiles
from lexp.cli.yaml_files import OwnConfSource, check_interpolations, explain_interpolation
from lexp.compat.hydra import BUILT_IN_PLUGINS
from lexp.data.source_settings import source_metrics
from lexp.results.metrics import METRICS, set_of
from lexp.spec import keys
from lexp.spec.limits import check_cell_count, check_limits
from lexp.spec.schema import Request
from lexp.utils.digest import digest
from lexp.utils.errors import InputError, suggestion

CONFIG_NAME = "config"
# Experiments, and a cell's recorded options, reach Hydra through its config store, under names that no file has.
_LOADED = ".loaded"
# Where lr=auto starts if the method names no learning rate for the optimizer.
_DEFAULT_LR = 1e-4
_NO_LOGGING = {"version": 1, "root": None, "disable_existing_loggers": False}


@dataclass(frozen=True)
class _Composition:
    """A composed config as plain data, with its interpolations unresolved."""

    settings: dict[str, Any]
    sweeps: dict[str, Any]
    hydra: dict[str, Any]

    @cached_property
    def is_resolved(self) -> bool:
        """Whether no setting is missing or interpolated."""
        return not re.search(r"\$\{|\?\?\?", repr(self.settings))

    @property
    def configures_jobs(self) -> bool:
        """Whether it sets anything that Hydra's launcher does around a job."""
        hydra, job = self.hydra, self.hydra["job"]
        has_logging = hydra["job_logging"] != _NO_LOGGING or hydra["hydra_logging"] != _NO_LOGGING
        return bool(hydra["callbacks"] or job["env_set"] or job["chdir"] or hydra["output_subdir"] or has_logging)


def add_config_flags(parser: argparse.ArgumentParser) -> None:
    """Add Hydra's flags that say where settings are. `composing` takes their values."""
    parser.add_argument(
        "-cd", "--config-dir", "-cp", "--config-path", type=Path, metavar="DIR", help="look here too, after ./conf"
    )
    parser.add_argument("-cn", "--config-name", metavar="NAME", help="start from the settings in conf/NAME.yaml")


@contextmanager
def composing(
    arguments: Sequence[str], config_dir: Path | None = None, config_name: str | None = None
) -> Iterator["Composer"]:
    """Initialise Hydra, and yield a composer for a command's files of settings and KEY=VALUE arguments."""
    folders = ConfFolders(config_dir)
    _register_with_hydra()
    with initialize_config_dir(str(folders.builtin), job_name="lexp", version_base="1.3"):
        try:
            yield Composer(folders, arguments, config_name)
        finally:  # Hydra copies its whole store for each composition, so leftovers would slow all later ones.
            for group in ("experiment", *keys.GROUPS):
                stored = ConfigStore.instance().repo.get(group, {})
                for name in [name for name in stored if _LOADED in name]:
                    del stored[name]


@cache
def _register_with_hydra() -> None:
    ConfigStore.instance().store("schema", keys.defaults(), package="_global_")
    Plugins.instance().register(OwnConfSource)


@lru_cache(maxsize=32)
def _process_wide_cache(builtin_digest: str, experiments: str) -> dict[tuple[str, ...], _Composition]:
    """Compositions by their overrides, for commands that have the same built-in files and experiments."""
    return {}


@contextmanager
def as_input_errors() -> Iterator[None]:
    """Turn Hydra's, OmegaConf's and YAML's errors into short messages."""
    try:
        yield
    except errors.MissingMandatoryValue as error:
        raise InputError(f"{error.full_key} has no default. Give it a value.") from None
    except (HydraException, errors.OmegaConfBaseException, yaml.YAMLError, UnicodeError) as error:
        for found in (error, error.__cause__):
            if isinstance(found, errors.InterpolationResolutionError | errors.GrammarParseError):
                raise InputError(explain_interpolation(found)) from None
        missing = isinstance(error, MissingConfigException) and error.missing_cfg_file
        if missing and missing.endswith("submitit_slurm") and not find_spec("submitit"):
            raise InputError(
                "Slurm needs hydra-submitit-launcher. Install lexp with its slurm extra: pip install '.[slurm]'."
            ) from None
        if missing and missing.endswith("sweeper/optuna"):
            raise InputError("hydra/sweeper=optuna needs its plugin: pip install hydra-optuna-sweeper.") from None
        message = str(error).partition("Config search path:")[0].partition("full_key:")[0]
        cause = str(error.__cause__ or "").partition("\n")[0]
        raise InputError(" ".join(f"{message} {cause if cause not in message else ''}".split())) from None


class Composer:
    """Expand a command's arguments and experiments into jobs, and each job into a validated `Request`."""

    def __init__(self, folders: ConfFolders, arguments: Sequence[str], config_name: str | None = None) -> None:
        hydra = GlobalHydra.instance().hydra
        assert hydra is not None
        self.hydra, self.files = hydra, SettingsFiles(arguments, folders, config_name)
        self.arguments = self.files.arguments
        self._folders, self._named_cells = folders, NamedCells(self.arguments)
        self._option_file = cache(folders.file)
        self._said: set[str] = set()
        axes = self._parse(self.arguments)
        if any(axis.key.lstrip("+") == "hydra.searchpath" for axis in axes):
            raise InputError("lexp sets hydra.searchpath itself. Name your folder with --config-dir.")
        self.axes = [axis for axis in axes if not axis.is_hydra and axis.key != "experiment"]
        self.is_sweep = any(axis.is_sweep for axis in axes)
        self.hydra_overrides = [
            f"hydra.searchpath={to_text([f'{OwnConfSource.scheme()}://{folder}' for folder in folders.own])}",
            *(for_hydra(axis.key, axis.values[0]) for axis in axes if axis.is_hydra),
        ]
        self.needs_launcher = False
        """Whether any job composed so far would run differently without Hydra's launcher."""
        self._check_options([(axis.key, text) for axis in self.axes for text in axis.values])
        self._loaded: dict[str, experiment.Experiment] = {}
        self._recorded_options: dict[str, dict[str, Any]] = {}
        self._typed_names: dict[str, str] = {}
        self._experiments = [self._store(text) for axis in axes if axis.key == "experiment" for text in axis.values]
        self._resolved = OmegaConf.get_cache(OmegaConf.create())
        """What resolvers have cached, so that `${now:...}` is one time for all the cells."""
        self._sets_hydra = any(axis.is_hydra for axis in axes)
        is_builtin = not folders.own and not self._sets_hydra
        self._compositions = _process_wide_cache(folders.builtin_digest(), repr(self._loaded)) if is_builtin else {}

    def use_basic_launcher(self) -> None:
        others = [o for o in self.hydra_overrides if not o.lstrip("+").startswith(("hydra/launcher", "hydra.launcher"))]
        self.hydra_overrides = [*others, "hydra/launcher=basic"]

    def experiment_overrides(self) -> list[list[str]]:
        return [[f"experiment={to_text(name)}"] if name else [] for name in self._experiments] or [[]]

    def config(self, overrides: Sequence[str]) -> DictConfig:
        with as_input_errors():
            return compose(CONFIG_NAME, [*self.hydra_overrides, *overrides], return_hydra_config=True)

    def primary_config(self) -> DictConfig:
        """The first experiment's config, without the command line's settings."""
        return self.config(self.experiment_overrides()[0])

    def hydra_settings(self) -> dict[str, Any]:
        """The `hydra` section of the primary config, unresolved."""
        return self._composition(self.experiment_overrides()[0]).hydra

    def _composition(self, overrides: Sequence[str]) -> _Composition:
        """`config` as plain data, cached, since Hydra takes a tenth of a second."""
        if (key := tuple(overrides)) not in self._compositions:
            tree: Any = OmegaConf.to_container(self.config(overrides))
            hydra, sweeps = tree.pop("hydra"), {name: tree.pop(name, None) for name in experiment.SWEEP_KEYS}
            self._compositions[key] = _Composition(tree, sweeps, hydra)
        return self._compositions[key]

    @property
    def has_sweeper_plugin(self) -> bool:
        return not self.hydra_settings()["sweeper"]["_target_"].startswith(BUILT_IN_PLUGINS)

    def _axes_of(self, chosen: list[str]) -> list[Axis]:
        """The axes of an experiment's `hydra.sweeper.params`, and those of the command line, which replace them."""
        if not (chosen or self._sets_hydra) or not self._composition(chosen).hydra["sweeper"].get("params"):
            return self.axes
        if any(self._composition(chosen).sweeps.values()):
            raise InputError("An experiment's sweep and cells cannot be combined with hydra.sweeper. Keep one.")
        with as_input_errors():
            params = self._parse([f"{key}={text}" for key, text in self.config(chosen).hydra.sweeper.params.items()])
        if any(axis.key == "experiment" for axis in params):
            raise InputError("hydra.sweeper.params cannot choose the experiment. Give it on the command line.")
        return list({axis.key: axis for axis in (*params, *self.axes)}.values())

    def intervals(self) -> list[Axis]:
        """The axes that only a sweeper plugin can draw from. `jobs` leaves them out."""
        found = [axis for chosen in self.experiment_overrides() for axis in self._axes_of(chosen) if axis.continuous]
        if found and not self.has_sweeper_plugin:
            raise InputError(f"{found[0].key}={found[0].values[0]} needs a sweeper plugin. List the values instead.")
        return found

    def jobs(self) -> list[list[str]]:
        """Each cell's overrides, in Hydra's grammar."""
        jobs = []
        for name, chosen in zip(self._experiments or [""], self.experiment_overrides(), strict=True):
            file, sweeps = (self._loaded[name].file, self._composition(chosen).sweeps) if name else (None, {})
            for point in experiment.points(sweeps, [a for a in self._axes_of(chosen) if not a.continuous], file):
                self._check_options(list(point.items()))
                jobs.append([*chosen, *(for_hydra(key, text) for key, text in point.items())])
            check_cell_count(len(jobs))
        return jobs

    def require_multirun(self, is_given: bool) -> None:
        if self.is_sweep and not is_given and "MULTIRUN" not in str(self.hydra_settings()["mode"]):
            raise InputError("Several values for a key make a sweep: add -m. For one list, write key=[a,b].")

    def listed_requests(self) -> list[Request]:
        """Every job's request, where there is no sweeper plugin to draw from an interval."""
        for axis in self.intervals():
            raise InputError(
                f"{axis.key}={axis.values[0]} is drawn from only as a sweep runs. Give {axis.key} a value."
            )
        return self.requests(self.jobs())

    def requests(self, jobs: Sequence[list[str]]) -> list[Request]:
        """Each job's request. Jobs with a new value are composed first, so that a bad value is found at once."""
        seen: set[str] = set()
        early = {}
        for position, job in enumerate(jobs):
            if not seen.issuperset(job):
                early[position] = self._request_for(job)
                seen.update(job)
        return [early.get(position) or self._request_for(job) for position, job in enumerate(jobs)]

    def _request_for(self, job: list[str]) -> Request:
        """Jobs that differ only in plain values share one composition, to which those values are then applied."""
        values = {key: value for key, value in plain_values(job).items() if not self._folders.has_own_group(key)}
        shared = self._composition([override for override in job if override.partition("=")[0] not in values])
        self.needs_launcher |= shared.configures_jobs or not shared.is_resolved
        if not shared.is_resolved:  # A missing or interpolated setting may depend on the plain values.
            HydraConfig.instance().set_config(config := self.config(job))  # For ${hydra:...}.
            return self.request(config, config.hydra)
        tree = pickle.loads(pickle.dumps(shared.settings))  # Several times as fast as deepcopy.
        for key, value in values.items():
            section, _, name = key.rpartition(".")
            if isinstance(parent := tree[section] if section else tree, dict):
                parent[name] = value
        return self._request(tree, shared.hydra["runtime"]["choices"], job)

    def request(self, config: DictConfig, hydra: Any) -> Request:
        """The request for a config that Hydra has composed in full."""
        own_keys = [str(key) for key in config if key not in ("hydra", *experiment.SWEEP_KEYS)]
        settings = OmegaConf.masked_copy(config, own_keys)
        tree: Any = OmegaConf.to_container(settings)
        check_interpolations(tree)
        OmegaConf.set_cache(settings, self._resolved)
        with as_input_errors():
            tree = OmegaConf.to_container(settings, resolve=True, throw_on_missing=True)
        self._resolved = OmegaConf.get_cache(settings)
        # Hydra fills in the overrides too, so any ${ that is left in one was escaped.
        return self._request(tree, hydra.runtime.choices, [each.replace("${", r"\${") for each in hydra.overrides.task])

    def _request(self, tree: dict[str, Any], choices: Mapping[str, str], job: Sequence[str]) -> Request:
        options = {
            group: self._recorded_options.get(choices[group]) or self._option_file(group, choices[group])
            for group in keys.GROUPS
        }
        for group in keys.GROUPS:
            if not isinstance(tree[group], dict):
                raise InputError(f"{group} is a config group: choose its option with `override /{group}` in defaults.")
            tree[group]["name"] = tree[group].get("name") or choices[group]

        overrides = [self._as_typed(override) for override in job]
        explicit = {override.partition("=")[0] for override in overrides}
        loaded = self._loaded.get(choices["experiment"])
        set_by_experiment = keys.flatten(loaded.settings) if loaded else {}
        experiment.discard_replaced_presets(tree, options, explicit | set(set_by_experiment), self._folders)
        if loaded and loaded.recorded:
            loaded.recorded.complete(tree, explicit)
        for given, other in (("steps", "epochs"), ("epochs", "steps")):
            if given in explicit and other not in explicit and tree[given] is not None:
                tree[other] = None  # A typed length replaces a file's, whichever key that used.
        tunes, lr_auto = tree["batch"] == "auto", tree["lr"] == "auto"
        spec = keys.validate(tree | ({"batch": 1} if tunes else {}) | ({"lr": _DEFAULT_LR} if lr_auto else {}))
        check_limits(spec)
        if lr_auto:
            spec = spec.model_copy(update={"lr": spec.default_lr or _DEFAULT_LR})
        if spec.trainer.fast_dev_run:  # It tries each setting once, at the rate that a search would start from.
            spec, tunes, lr_auto = spec.model_copy(update={"search": "grid"}), False, False
        if spec.objective not in (metrics := ["auto", *METRICS, *source_metrics(spec.data)]) and not set_of(
            spec.objective
        ):
            raise InputError(f"objective={spec.objective} is not a metric.{suggestion(spec.objective, metrics)}")
        return self._named_cells.resolve(Request(spec=spec, overrides=overrides, tunes=tunes, lr_auto=lr_auto))

    def _check_options(self, settings: list[tuple[str, str]]) -> None:
        for key, text in settings:
            if key in keys.GROUPS:
                self._option_file(key, option_name(text))

    def _parse(self, arguments: Sequence[str]) -> list[Axis]:
        """Parse arguments. A glob leaves out an option such as `method=peft`, unless its `???` may be filled in."""
        axes = parse_arguments(arguments, self._folders)
        changed = {axis.key.partition(".")[0] for axis in axes if "." in axis.key}
        for position, axis in enumerate(axes):
            if axis.is_glob and axis.key not in changed:
                files = {text: self._folders.file(axis.key, option_name(text)) for text in axis.values}
                whole = [text for text, file in files.items() if not re.search(rb": +\?\?\?", file.read_bytes())]
                axes[position] = replace(axis, values=whole or axis.values)
                for text in (text for text in files if text not in axes[position].values):
                    if (
                        line := f"The glob leaves out {axis.key}={text}, which needs further settings."
                    ) not in self._said:
                        self._said.add(line)
                        remark(line)
        return axes

    def _store(self, text: str) -> str:
        """Give Hydra one value of `experiment`, and return the name that it then has there."""
        names = [name if self._folders.is_path(name) else option_name(name) for name in experiment_names(text)]
        if not names:
            return ""
        with as_input_errors():
            files = [self._folders.experiment(name) for name in names]
            loaded = experiment.load_experiment(files, [axis.key for axis in self.axes], self._folders)
        overrides = []
        for group, option in loaded.options.items():
            if isinstance(option, dict):
                self._recorded_options[stored := _stored_name(option["name"], [group, option])] = option
                ConfigStore.instance().store(stored, option, group=group)
            else:
                self._check_options([(group, str(stored := option))])
            overrides.append({f"override /{group}": stored})
        name = _stored_name(files[-1].stem, names)
        config = {"defaults": [*loaded.included, "_self_", *overrides], **loaded.settings}  # Overrides must be last.
        ConfigStore.instance().store(name, config, group="experiment", package="_global_")
        self._loaded[name] = loaded
        # A cell's folder has an = in its name, which lexp takes with no quotes.
        self._typed_names[name] = re.sub(r"^'([\w./=+-]+)'$", r"\1", experiment_text(names))
        return name

    def _as_typed(self, override: str) -> str:
        """The override as a person would type it."""
        key, _, text = override.lstrip("+").partition("=")
        if key == "experiment":
            return f"{key}={self._typed_names.get(option_name(text), text)}"
        return key if key.startswith("~") else f"{key}={unquote_literals(key, text)}"


def _stored_name(title: object, content: object) -> str:
    return f"{re.sub(r'[^A-Za-z0-9_-]+', '_', str(title))}-{digest(content)[:8]}{_LOADED}"
