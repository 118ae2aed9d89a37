"""`--cfg` and `--info`: print the settings, or have Hydra say how it composed them."""

import io
import logging
from contextlib import redirect_stdout
from typing import Any

import yaml
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf

from lexp.cli.compose import CONFIG_NAME, Composer, as_input_errors
from lexp.spec.schema import Request
from lexp.utils.errors import InputError, suggestion
from lexp.utils.printable import printable
from lexp.utils.secrets import redact, redact_override, redact_settings, secrets_in

INFO = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")


def print_config(composer: Composer, kind: str, package: str | None, resolve: bool) -> None:
    package = None if package == "_global_" else package
    if kind == "job":
        drawn = {axis.key: axis.values[0] for axis in composer.intervals()}
        trees = [_settings(request, drawn) for request in composer.requests(composer.jobs())]
    else:
        tree = _as_composed(composer, resolve)
        trees = [tree if kind == "all" else {"hydra": tree["hydra"]}]
    parts = [_select(redact_settings(tree), package) for tree in trees]
    if all(isinstance(part, dict) for part in parts):
        print(f"# @package {package}\n" if package else "", end="")
        print(yaml.safe_dump_all(parts, sort_keys=False, allow_unicode=True), end="")
    else:
        for part in parts:
            print(yaml.safe_dump(part, default_flow_style=True, allow_unicode=True).removesuffix("...\n"), end="")


def print_info(composer: Composer, kind: str) -> None:
    job, root = _first_job(composer), logging.getLogger()
    secrets = secrets_in(OmegaConf.to_container(composer.config(job)))
    level, handlers = root.level, list(root.handlers)
    try:
        with redirect_stdout(output := io.StringIO()), as_input_errors():
            composer.hydra.show_info(kind, CONFIG_NAME, [*composer.hydra_overrides, *job])
    finally:  # Hydra prints through the root logger, and leaves that at DEBUG.
        root.setLevel(level)
        root.handlers = handlers
    print(printable(redact(output.getvalue(), secrets).expandtabs(4), keep="\n"), end="")


def _settings(request: Request, drawn: dict[str, str]) -> dict[str, Any]:
    """A cell's settings. Those that a search has yet to choose are shown as they were asked for."""
    settings = request.spec.model_dump()
    auto = {key: "auto" for key, is_on in (("batch", request.tunes), ("lr", request.lr_auto)) if is_on}
    for key, text in (auto | drawn).items():
        *sections, name = key.split(".")
        parent = settings
        for section in sections:
            parent = parent.setdefault(section, {})
        parent[name] = text
    return settings


def _as_composed(composer: Composer, resolve: bool) -> Any:
    """The first cell's whole config. Hydra's `show_cfg` would drop `output_dir`, which its own folders refer to."""
    HydraConfig.instance().set_config(config := composer.config(_first_job(composer)))
    with as_input_errors():
        tree: Any = OmegaConf.to_container(config, resolve=resolve, enum_to_str=True)
    del tree["hydra"]["help"], tree["hydra"]["hydra_help"]
    return tree


def _first_job(composer: Composer) -> list[str]:
    """Its secrets are hidden before Hydra sees them, since Hydra repeats the overrides in several forms."""
    return [each if each.startswith("~") else redact_override(each) for each in composer.jobs()[0]]


def _select(tree: Any, package: str | None) -> Any:
    for name in package.split(".") if package else ():
        known = tree if isinstance(tree, dict) else {}
        if name not in known:
            hint = " Hydra's own are in --cfg hydra." if name == "hydra" else suggestion(name, map(str, known))
            raise InputError(f"--package {package}: these settings have no '{name}'.{hint}")
        tree = known[name]
    return tree
