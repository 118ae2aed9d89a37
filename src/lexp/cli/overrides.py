"""Parse KEY=VALUE arguments in Hydra's grammar, and write values back in it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, Override, Quote, QuotedString, RangeSweep
from hydra.errors import HydraException

from lexp.cli.conf_folders import ConfFolders
from lexp.spec import keys
from lexp.spec.limits import MAX_CELLS
from lexp.utils.errors import InputError

_PARAMS = "hydra.sweeper.params."
_CONSTANTS = {"null": None, "true": True, "false": False}
_NUMBER = re.compile(r"(0|[1-9][0-9]*)(\.[0-9]+)?(e-?[0-9]+)?")
_PLAIN_WORD = re.compile(r"(?!(true|false|null|inf|nan)$)[A-Za-z_/][\w./-]*", re.ASCII | re.IGNORECASE)
# These stay as they were typed. Hydra would print true as True, and 1e-3 as 0.001.
_PLAIN_LIST = re.compile(r"[\w./+-]+(,[\w./+-]+)*", re.ASCII)
_SWEEP_FUNCTION = re.compile(r"(choice|range|interval|glob|sort|shuffle|tag|int|float|str|bool)\(")
_LITERAL = r"(?i:[+-]?(?:[\d_.]+(?:e[+-]?[\d_]+)?|inf|nan)|true|false)"
# A value or an item of a list. Quoted text is matched too, so that nothing inside it is.
_BARE_LITERAL = re.compile(rf"""'(?:\\.|[^'])*'|"(?:\\.|[^"])*"|(?<![^,\[(])\s*({_LITERAL})\s*(?![^,\])])""")
_MAPPED_LITERAL = re.compile(rf"""'(?:\\.|[^'])*'|"(?:\\.|[^"])*"|(?<=:)\s*({_LITERAL})\s*(?=[,}}])""")
# A path in a list or a mapping, after its key if it has one. Quoted text is matched too, so that nothing inside it is.
_BARE_PATH = re.compile(r"""'(?:\\.|[^'])*'|"(?:\\.|[^"])*"|(?<=[\[{,])(\s*\w\w+:)?\s*([^\[\]{},'"\s][^\[\]{},]*)""")
_NAMED_PATH = re.compile(r"""'(?:\\.|[^'])*'|"(?:\\.|[^"])*"|(?<=[{,])(\s*[\w.-]+:)\s*([^\[\]{},'"\s][^\[\]{},]*)""")
_NEEDS_QUOTES = re.compile(r"[^\w\s/:.+$%*@?|\\-]", re.ASCII)
_QUOTED_LITERAL = re.compile(rf"(?<![^,\[])'({_LITERAL})'(?![^,\]])")
_BARE_ITEM = re.compile(r"""'(?:\\.|[^'])*'|"(?:\\.|[^"])*"|([^\[\],\s][^\[\],]*)""")


@dataclass(frozen=True)
class Axis:
    """One key and its values, each written in Hydra's grammar. A fixed setting has one value."""

    key: str
    values: list[str]
    is_sweep: bool = False
    continuous: bool = False
    """An interval, which only a sweeper plugin can draw from."""
    function: str | None = None
    """The `range` or other function that gave the values. A sweeper plugin makes a distribution of it."""
    is_glob: bool = False

    @property
    def is_hydra(self) -> bool:
        return self.key.lstrip("+~").startswith(("hydra.", "hydra/"))


def parse_arguments(arguments: Sequence[str], folders: ConfFolders) -> list[Axis]:
    """Parse each argument into an axis. The last mention of a key wins, as in Hydra."""
    parser = OverridesParser.create()
    return list({axis.key: axis for axis in (_parse(argument, parser, folders) for argument in arguments)}.values())


def _parse(argument: str, parser: OverridesParser, folders: ConfFolders) -> Axis:
    key, equals, text = argument.partition("=")
    if key.startswith("~"):
        return _deletion(key[1:], text)
    if not equals or not key:
        raise InputError(f"'{argument}' should be written KEY=VALUE, or name a file that ends in .yaml.")
    if key.lstrip("+").startswith(_PARAMS):  # Its value is a sweep, which Hydra keeps as text.
        return Axis(
            key.lstrip("+"), [text if text.startswith(("'", '"')) and text[0] not in text[1:-1] else quote(text)]
        )
    if not key.lstrip("+").startswith(("hydra.", "hydra/")):
        key = key.lstrip("+")  # The schema says which keys exist, so a plus sign adds nothing.
        if key != "experiment":
            keys.check_key(key)
    override = _parse_leniently(key, text, parser)
    if override.is_sweep_override() and key.lstrip("+").startswith(("hydra.", "hydra/")):
        raise InputError(f"{argument}: Hydra's own settings cannot be swept. For text, quote it: \"{key}='{text}'\".")
    if isinstance(pattern := override.value(), Glob):
        if key not in (*keys.GROUPS, "experiment") and not folders.has_own_group(key):
            raise InputError(f"{argument}: glob chooses among a group's options, and {key} is no group.")
        if not (options := pattern.filter(folders.options(key))):
            raise InputError(f"{argument} matches none of {', '.join(folders.options(key))}.")
        return Axis(key, list(map(to_text, options)), is_sweep=True, is_glob=True)
    if override.is_sweep_override() and override.is_discrete_sweep():
        values = _values_of(override, argument)
        if not values:
            raise InputError(f"{argument} has no values.")
        function = text if _SWEEP_FUNCTION.match(text) and not keys.is_text(key) else None
        return Axis(key, text.split(",") if _PLAIN_LIST.fullmatch(text) else values, is_sweep=True, function=function)
    continuous = override.is_sweep_override()
    as_typed = continuous or _PLAIN_LIST.fullmatch(text)
    return Axis(key, [text if as_typed else override.get_value_element_as_str()], continuous, continuous)


def _deletion(key: str, text: str) -> Axis:
    """`~key` removes a mapping or an entry of one. Every other key must have a value, so it gets its default."""
    if key == "experiment":
        return Axis(key, ["null"])
    is_hydras = key.startswith(("hydra.", "hydra/"))
    if not is_hydras:
        keys.check_key(key)
    if key in keys.GROUPS or (key in keys.fields() and keys.fields()[key].is_required()):
        group = key.partition(".")[0]
        raise InputError(f"~{key}: every cell has a {key}, so it cannot be removed. Choose another with {group}=...")
    if text not in ("", "null"):
        raise InputError(f"~{key}={text}: write ~{key} with no value.")
    if is_hydras or keys.has_entries(key):
        return Axis(f"~{key}", [""])
    return Axis(key, [to_text(keys.fields()[key].default)])


def _values_of(override: Override, argument: str) -> list[str]:
    sweep = override.value()
    # Hydra writes a shuffled range out before it gives the first value.
    is_long = isinstance(sweep, RangeSweep) and (
        not sweep.step or ((sweep.stop or 0) - (sweep.start or 0)) / sweep.step > MAX_CELLS
    )
    if is_long or len(values := list(islice(override.sweep_string_iterator(), MAX_CELLS + 1))) > MAX_CELLS:
        raise InputError(f"{argument[:100]} has more values than a sweep's limit of {MAX_CELLS:,} cells. Give fewer.")
    return values


def _parse_leniently(key: str, text: str, parser: OverridesParser) -> Override:
    """Parse a value, quoting it if it has accents, brackets or anything else that Hydra takes only in quotes."""
    try:
        return parser.parse_overrides([f"{key}={quote_literals(key, text)}"])[0]
    except HydraException as error:
        if _SWEEP_FUNCTION.match(text):
            raise InputError(f"{key}={text}: {str(error).splitlines()[0]}") from None
    if key.endswith(("path", "tags")) and (kind := {"[]": "list", "{}": "mapping"}.get(text[:1] + text[-1:])):
        quoted = (_BARE_PATH if kind == "list" else _NAMED_PATH).sub(_quote_path, text)
        try:
            return parser.parse_overrides([f"{key}={quote_literals(key, quoted)}"])[0]
        except HydraException:
            names = " Keep its names to a-z, digits and _." * (kind == "mapping")
            raise InputError(
                f"{key}={text} is no valid {kind}. Quote any path with brackets or commas.{names}"
            ) from None
    is_list_of_paths = key.endswith(("path", ".id", "experiment")) and ", " not in text
    try:
        values = ",".join(map(quote, text.split(",") if is_list_of_paths else [text]))
        if key == "model.new_tokens":  # Such as [<think>,</think>], which is not one token.
            values = _BARE_ITEM.sub(lambda found: quote(found[1].strip()) if found[1] else found[0], text)
        return parser.parse_overrides([f"{key}={values}"])[0]
    except HydraException:
        raise InputError(f"'{key}' is not a valid key.") from None


def _quote_path(found: re.Match[str]) -> str:
    return (found[1] or "") + quote(found[2].strip()) if found[2] and _NEEDS_QUOTES.search(found[2]) else found[0]


def quote(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def quote_literals(key: str, text: str) -> str:
    """Quote what Hydra would take for a number or a bool, if the key takes text."""
    if not keys.is_text(key) or (_SWEEP_FUNCTION.match(text) and not text.startswith("choice(")):
        return text
    literals = _MAPPED_LITERAL if key == "tags" else _BARE_LITERAL
    return literals.sub(lambda found: quote(found[1]) if found[1] else found[0], text)


def unquote_literals(key: str, text: str) -> str:
    """Undo `quote_literals`."""
    bare = _QUOTED_LITERAL.sub(r"\1", text)
    return bare if quote_literals(key, bare) == text else text


def to_text(value: Any) -> str:
    """Write a YAML value in Hydra's grammar."""
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{to_text(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(to_text, value)) + "]"
    if isinstance(value, str) and not _PLAIN_WORD.fullmatch(value):
        return quote(value)
    return str(value)


def option_name(text: str) -> str:
    return text.strip("'\"").removesuffix(".yaml")


def experiment_text(names: Sequence[str]) -> str:
    """Write one value of `experiment`: a name or a path, or a list in which each goes over the one before."""
    return to_text(names[0] if len(names) == 1 else list(names))


def experiment_names(text: str) -> list[str]:
    """Undo `experiment_text`."""
    if _PLAIN_LIST.fullmatch(text):
        return [] if text == "null" else [text]
    value = _parse_leniently("experiment", text, OverridesParser.create()).value()
    return list(map(str, value)) if isinstance(value, list) else [str(value)]


def for_hydra(key: str, text: str) -> str:
    """Write an override, with `++` for a key that the schema leaves to the user."""
    if key.startswith("~"):
        return key
    if key.startswith(_PARAMS):  # Hydra cannot add to a mapping that is null, and would split a dotted name.
        return f"++hydra.sweeper={{params:{{{key.removeprefix(_PARAMS)}:{text}}}}}"
    return f"{'++' if keys.is_free_form(key) else ''}{key}={quote_literals(key, text)}"


def plain_values(overrides: Sequence[str]) -> dict[str, Any]:
    """The overrides that can be applied without Hydra: a number, constant or word for a key that has a default."""
    texts = dict(override.partition("=")[::2] for override in overrides)
    # An override of a whole section may undo those of its keys.
    whole_sections = {key.lstrip("~") for key in texts} - set(keys.GROUPS)
    values: dict[str, Any] = {}
    for key, text in texts.items():
        if key not in keys.fields() or keys.fields()[key].is_required() or key.rpartition(".")[0] in whole_sections:
            continue
        if _NUMBER.fullmatch(text):
            values[key] = int(text) if text.isdecimal() else float(text)
        elif text in _CONSTANTS or _PLAIN_WORD.fullmatch(text):
            values[key] = _CONSTANTS.get(text, text)
    return values
