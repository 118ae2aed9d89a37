"""Compose overrides into typed requests with Hydra. No DictConfig travels past this package."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf, errors

from lexp.cli import experiment
from lexp.cli.conf_folders import ConfFolders
from lexp.cli.overrides import for_hydra, option_name, parse_arguments, plain_values, to_text, unquote_literals
from lexp.cli.selection import NamedCells
from lexp.cli.yaml_files import OwnConfSource, check_interpolations, explain_interpolation
from lexp.data.source_settings import source_metrics
from lexp.results.metrics import METRICS, set_of
from lexp.spec import keys
from lexp.spec.limits import check_cell_count, check_limits
from lexp.spec.schema import Request
from lexp.utils.errors import InputError, suggestion

CONFIG_NAME = "config"
# Experiments reach Hydra through its config store, under a name that no file has.
_LOADED = ".loaded"
# Where lr=auto starts if the method names no learning rate for the optimizer.
_DEFAULT_LR = 1e-4
_NO_LOGGING = {"version": 1, "root": None, "disable_existing_loggers": False}


class _Composition(NamedTuple):
    """A composed config as plain data, with its interpolations unresolved."""

    settings: dict[str, Any]
    sweeps: dict[str, Any]
    hydra: dict[str, Any]

    @property
    def is_resolved(self) -> bool:
        """Whether no setting is missing or interpolated."""
        return not re.search(r"\$\{|\?\?\?", repr(self.settings))

    @property
    def configures_jobs(self) -> bool:
        """Whether it sets anything that Hydra's launcher does around a job."""
        hydra, job = self.hydra, self.hydra["job"]
        has_logging = hydra["job_logging"] != _NO_LOGGING or hydra["hydra_logging"] != _NO_LOGGING
        return bool(hydra["callbacks"] or job["env_set"] or job["chdir"] or hydra["output_subdir"] or has_logging)


@contextmanager
def composing(arguments: Sequence[str], config_dir: Path | None = None) -> Iterator["Composer"]:
    """Initialise Hydra, and yield a composer for a command's KEY=VALUE arguments."""
    folders = ConfFolders(config_dir)
    _register_with_hydra()
    with initialize_config_dir(str(folders.builtin), job_name="lexp", version_base="1.3"):
        try:
            yield Composer(folders, arguments)
        finally:  # Hydra copies its whole store for each composition, so leftovers would slow all later ones.
            stored = ConfigStore.instance().repo.get("experiment", {})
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
def _as_input_errors() -> Iterator[None]:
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
        message = str(error).partition("Config search path:")[0].partition("full_key:")[0]
        cause = str(error.__cause__ or "").partition("\n")[0]
        raise InputError(" ".join(f"{message} {cause if cause not in message else ''}".split())) from None


class Composer:
    """Expand a command's arguments and experiments into jobs, and each job into a validated `Request`."""

    def __init__(self, folders: ConfFolders, arguments: Sequence[str]) -> None:
        axes = parse_arguments(arguments, GlobalHydra.instance().config_loader())
        self.arguments = list(arguments)
        self._folders, self._named_cells = folders, NamedCells(arguments)
        self._experiments = [option_name(text) for a in axes if a.key == "experiment" for text in a.values]
        self.axes = [axis for axis in axes if not axis.is_hydra and axis.key != "experiment"]
        self.is_sweep = any(axis.is_sweep for axis in axes)
        self.hydra_overrides = [
            f"hydra.searchpath={to_text([f'{OwnConfSource.scheme()}://{folder}' for folder in folders.own])}",
            *(f"{axis.key}={axis.values[0]}" for axis in axes if axis.is_hydra),
        ]
        self.needs_launcher = False
        """Whether any job composed so far would run differently without Hydra's launcher."""
        self._check_options([(axis.key, text) for axis in self.axes for text in axis.values])
        self._loaded = {name + _LOADED: self._store_experiment(name) for name in self._experiments}
        is_builtin = not folders.own and not any(axis.is_hydra for axis in axes)
        self._compositions = _process_wide_cache(folders.builtin_digest(), repr(self._loaded)) if is_builtin else {}

    def use_basic_launcher(self) -> None:
        others = [o for o in self.hydra_overrides if not o.lstrip("+").startswith(("hydra/launcher", "hydra.launcher"))]
        self.hydra_overrides = [*others, "hydra/launcher=basic"]

    def experiment_overrides(self) -> list[list[str]]:
        return [[f"experiment={to_text(name + _LOADED)}"] for name in self._experiments] or [[]]

    def config(self, overrides: Sequence[str]) -> DictConfig:
        with _as_input_errors():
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

    def jobs(self) -> list[list[str]]:
        """Each cell's overrides, in Hydra's grammar."""
        jobs = []
        for name, chosen in zip(self._experiments or [""], self.experiment_overrides(), strict=True):
            file = self._folders.file("experiment", name) if name else None
            sweeps = self._composition(chosen).sweeps if name else {}
            for point in experiment.points(sweeps, self.axes, file):
                self._check_options(list(point.items()))
                jobs.append([*chosen, *(for_hydra(key, text) for key, text in point.items())])
            check_cell_count(len(jobs))
        return jobs

    def require_multirun(self, is_given: bool) -> None:
        if self.is_sweep and not is_given:
            raise InputError("Several values for a key make a sweep: add -m. For one list, write key=[a,b].")

    def listed_requests(self) -> list[Request]:
        """Every job's request, where there is no sweeper plugin to draw from an interval."""
        for axis in self.axes:
            if axis.continuous:
                raise InputError(f"{axis.key}={axis.values[0]} needs a sweeper plugin. List the values instead.")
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
            config = self.config(job)
            return self.request(config, config.hydra)
        tree = deepcopy(shared.settings)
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
        with _as_input_errors():
            tree = OmegaConf.to_container(settings, resolve=True, throw_on_missing=True)
        # Hydra fills in the overrides too, so any ${ that is left in one was escaped.
        return self._request(tree, hydra.runtime.choices, [each.replace("${", r"\${") for each in hydra.overrides.task])

    def _request(self, tree: dict[str, Any], choices: Mapping[str, str], job: Sequence[str]) -> Request:
        files = {group: self._folders.file(group, choices[group]) for group in keys.GROUPS}
        for group in keys.GROUPS:
            if not isinstance(tree[group], dict):
                raise InputError(f"{group} is a config group: choose its option with `override /{group}` in defaults.")
            tree[group]["name"] = tree[group].get("name") or choices[group]

        overrides = [_as_typed(override) for override in job]
        explicit = {override.partition("=")[0] for override in overrides}
        set_by_experiment = keys.flatten(self._loaded.get(choices["experiment"], {}))
        experiment.discard_replaced_presets(tree, files, explicit | set(set_by_experiment))
        for given, other in (("steps", "epochs"), ("epochs", "steps")):
            if given in explicit and other not in explicit and tree[given] is not None:
                tree[other] = None  # A typed length replaces a file's, whichever key that used.
        tunes, lr_auto = tree["batch"] == "auto", tree["lr"] == "auto"
        spec = keys.validate(tree | ({"batch": 1} if tunes else {}) | ({"lr": _DEFAULT_LR} if lr_auto else {}))
        check_limits(spec)
        if lr_auto:
            spec = spec.model_copy(update={"lr": spec.default_lr or _DEFAULT_LR})
        if spec.objective not in (metrics := ["auto", *METRICS, *source_metrics(spec.data)]) and not set_of(
            spec.objective
        ):
            raise InputError(f"objective={spec.objective} is not a metric.{suggestion(spec.objective, metrics)}")
        return self._named_cells.resolve(Request(spec=spec, overrides=overrides, tunes=tunes, lr_auto=lr_auto))

    def _check_options(self, settings: list[tuple[str, str]]) -> None:
        for key, text in settings:
            if key in keys.GROUPS:
                self._folders.file(key, option_name(text))

    def _store_experiment(self, name: str) -> dict[str, Any]:
        file = self._folders.file("experiment", name)
        with _as_input_errors():
            config = experiment.load_experiment(file, [axis.key for axis in self.axes], self._folders)
        for entry in config["defaults"]:
            if isinstance(entry, dict):
                self._check_options([(key.rpartition("/")[2], str(option)) for key, option in entry.items()])
        ConfigStore.instance().store(name + _LOADED, config, group="experiment", package="_global_")
        return config


def _as_typed(override: str) -> str:
    """The override as a person would type it."""
    key, _, text = override.lstrip("+").partition("=")
    if key == "experiment":
        text = option_name(text).removesuffix(_LOADED)
    return f"{key}={unquote_literals(key, text)}"
