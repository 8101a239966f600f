"""A YAML file as plain data, and its problems by line. Nothing in a file can run code."""

import json
import logging
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from tiltyard.errors import SettingsError
from tiltyard.settings.section import KeyPath, dotted, printable

logger = logging.getLogger(__name__)

MAX_BYTES = 2**20
MAX_DEPTH = 32
MAX_VALUES = 100_000  # keys and values, with each alias counted as all that it stands for

_ODD_SPACES = re.compile("[\u00a0\u2002-\u200a\u202f\u3000]")
_INVISIBLE = re.compile("[\u200b\u2060\ufeff]")
_INDENT = re.compile(r"[ \t]+(?=[^\s#])")
_TABS_THEN_ALIGNMENT = re.compile(r"\t+ {0,3}")  # the spaces line a key up with one after "- "
_QUOTED_PATH = re.compile(r'(?:(?<=_path:)|(?<=_dir:)) +"[^"\n]*"|"[A-Za-z]:\\[^"\n]*"')
_MEANT_ESCAPE = re.compile(r"\\(?:[\\/]|x[0-9A-F]{2}|u[0-9A-Fa-f]{4}|U[0-9A-F]{8})")

_LONGEST_NUMBER = 100
_TAG = "tag:yaml.org,2002:"
_CONVERTED = {_TAG + name for name in ("null", "bool", "int", "float")}
_TEXTS = {_TAG + name for name in ("str", "timestamp", "value", "merge")}
_LISTS = {_TAG + "seq", _TAG + "python/tuple"}
# How some releases of ML-Agents wrote `behaviors` into configuration.yaml.
_PICKLED_DICT = re.compile(r".*:python/object/apply:.*\.(DefaultTrainerDict|defaultdict)")

_MOST_SHOWN = 100
_MOST_EXPLAINED = 300


@dataclass
class ProblemReport:
    """Gathers a config's problems, so that the user can mend them all in one go."""

    source: str
    lines: dict[KeyPath, int] = field(default_factory=dict)
    flags: dict[KeyPath, str] = field(default_factory=dict)  # values that were typed, not read
    origins: dict[KeyPath, KeyPath] = field(default_factory=dict)  # places in an older format
    problems: list[tuple[KeyPath, str]] = field(default_factory=list)
    is_quiet: bool = False
    _warnings: set[str] = field(default_factory=set)

    def warn(self, path: KeyPath, text: str) -> None:
        if self.is_quiet:
            return
        where = "" if path in self.flags else f"{self.source}, "
        warning = where + self._describe(path, text)
        # Many behaviours may inherit one key.
        if warning not in self._warnings and len(self._warnings) < _MOST_EXPLAINED:
            self._warnings.add(warning)
            logger.warning("%s", warning)
            if len(self._warnings) == _MOST_EXPLAINED:
                logger.warning("Further warnings about %s are left out.", self.source)

    @property
    def is_flooded(self) -> bool:
        """Guessing what a key meant is slow, and a wrong file can have many thousands."""
        return max(len(self._warnings), len(self.problems)) >= _MOST_EXPLAINED

    def reject(self, path: KeyPath, text: str) -> None:
        self.problems.append((path, text))

    def raise_problems(self) -> None:
        if not self.problems:
            return
        in_order = sorted(self.problems, key=lambda problem: self._line_of(problem[0]))
        listed = list(dict.fromkeys(self._describe(*problem) for problem in in_order))
        count = "1 problem" if len(listed) == 1 else f"{len(listed)} problems"
        if len(listed) > _MOST_SHOWN:
            listed[_MOST_SHOWN:] = [f"and {len(listed) - _MOST_SHOWN} more"]
        typed = all(path in self.flags for path, _ in self.problems)
        subject = "The command line" if typed else self.source
        raise SettingsError("\n  ".join([f"{subject} has {count}:", *listed]))

    def _describe(self, path: KeyPath, text: str) -> str:
        if path in self.flags:
            return f"{self.flags[path]}: {text}"
        line = self._line_of(path)
        parts = (f"line {line}" if line else "", dotted(self._as_written(path)), text)
        return ": ".join(filter(None, parts))

    def _as_written(self, path: KeyPath) -> KeyPath:
        for length in range(len(path), 0, -1):
            if path[:length] in self.origins:
                return self.origins[path[:length]] + path[length:]
        return path

    def _line_of(self, path: KeyPath) -> int:
        """The line of a key, or of its section if it is missing; 0 if there is no file."""
        path = self._as_written(path)
        while path and path not in self.lines:
            path = path[:-1]
        return self.lines.get(path, 0)


def read_document(path: Path, report: ProblemReport | None = None) -> Any:
    """The file's data, or None if it is empty. Fills `report.lines`."""
    text = read_text(path)
    try:
        reader = _Reader(text, report or ProblemReport(str(path)))
        root = reader.get_single_node()
        return None if root is None else reader.plain(root, (), depth=0)
    except yaml.MarkedYAMLError as error:
        raise SettingsError(_explain_syntax(error, text, path)) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise SettingsError(
            f"{path}, line {line}: the character {text[error.position]!r} does not belong in a "
            "text file. Check that this is the YAML file that you meant, and save it as UTF-8."
        ) from None
    except (ValueError, OverflowError) as error:  # the scanner's, for an escape such as \UFFFFFFFF
        raise SettingsError(f"{path} is not valid YAML: {error}. Use single quotes.") from None


def read_value(text: str, source: str) -> Any:
    """One value as a file's would be read, except that text may hold # and : without quotes."""
    is_marked = text.startswith(("[", "{", '"', "'"))
    if not (is_marked or re.fullmatch(r"[\w.+~-]*", text)) or text.startswith(("--", "...")):
        return text
    try:
        reader = _Reader(text, ProblemReport(source))
        root = reader.get_single_node()
        return None if root is None else reader.plain(root, (), depth=0)
    except (yaml.YAMLError, ValueError, OverflowError):
        raise SettingsError(
            f"{source}: {printable(text)} is not valid YAML. Write a list as [a, b] and keys as "
            "{a: 1, b: 2}, and put the whole KEY=VALUE in double quotes."
        ) from None


def read_text(path: Path) -> str:
    """Text that a YAML parser reads as the author meant it. Every line keeps its number."""
    content = _read_bytes(path)
    # YAML has JSON's encodings. Other bytes do no harm in a comment, and are refused elsewhere.
    text = re.sub(r"\r+\n|\r", "\n", content.decode(json.detect_encoding(content), "replace"))
    text = _INVISIBLE.sub("", _ODD_SPACES.sub(" ", text))
    return _QUOTED_PATH.sub(_keep_backslashes, _without_tabs(text, path))


def _read_bytes(path: Path) -> bytes:
    try:
        if path.is_dir():
            raise SettingsError(f"The config {path} is a folder. Name the YAML file in it.")
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        raise SettingsError(
            f"There is no config file {path.absolute()}. {_cure_for_missing(path)}"
        ) from None
    except OSError as error:
        raise SettingsError(f"Cannot read the config {path}: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise SettingsError(
            f"{path} is larger than {MAX_BYTES // 2**20} MiB, the limit for a config. "
            "Check that this is the YAML file that you meant."
        )
    return content


def _cure_for_missing(path: Path) -> str:
    # Notepad adds .txt, and Explorer hides it.
    for name in (f"{path.name}.txt", f"{path.stem}.yaml", f"{path.stem}.yml"):
        if os.path.isfile(path.with_name(name)):  # noqa: PTH113 (Path raises on a long name)
            return f"Did you mean {path.with_name(name)}?"
    return "Check the path, and put it in quotes if it has spaces."


def _without_tabs(text: str, path: Path) -> str:
    if "\t" not in text or text.lstrip().startswith("{"):  # in JSON, indentation means nothing
        return text.replace("\t", " ")
    lines = text.split("\n")
    indents = {n: found[0] for n, line in enumerate(lines, 1) if (found := _INDENT.match(line))}
    tabbed = [n for n, indent in indents.items() if "\t" in indent]
    spaced = [n for n, indent in indents.items() if not _TABS_THEN_ALIGNMENT.fullmatch(indent)]
    if tabbed and spaced:
        raise SettingsError(
            f"{path} mixes tabs and spaces in its indentation (a tab on line {tabbed[0]}, spaces "
            f"on line {spaced[0]}), so its nesting is ambiguous. Indent with spaces only."
        )
    # Without aligning spaces, one more tab is what continues a list item, so it is as wide as "- ".
    width = 4 if any(" " in indent for indent in indents.values()) else 2
    text = re.sub(r"(?m)^\t+", lambda tabs: " " * width * len(tabs[0]), text)
    return text.replace("-\t", "-".ljust(width)).replace("\t", " ")


def _keep_backslashes(quoted: re.Match[str]) -> str:
    r"""In "C:\builds\new", nobody means a backspace and a new line."""
    if "\\" in _MEANT_ESCAPE.sub("", quoted[0]):
        return quoted[0].replace("\\", "\\\\")
    return quoted[0]


class _Reader(yaml.SafeLoader):
    """PyYAML composes the nodes; we walk them ourselves, to count them and to keep their lines."""

    def __init__(self, text: str, report: ProblemReport) -> None:
        super().__init__(text)
        self._text, self._report = text, report
        self._open_nodes = self._composed = self._expanded = 0
        self._repeats: set[yaml.Node] = set()

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        self._open_nodes += 1
        self._composed += 1
        self._require_limits(self._open_nodes, self._composed, self.line + 1)
        node = super().compose_node(parent, index)
        self._open_nodes -= 1
        if isinstance(node, yaml.ScalarNode) and (
            "\ufffd" in self._text[node.start_mark.index : node.end_mark.index]
        ):
            raise self._error(
                _line(node),
                f"{printable(node.value)} has a character that is not valid UTF-8, as in a file "
                "saved as ANSI. Save the file as UTF-8 (in Notepad: Save As, then Encoding), and "
                "check that character",
            )
        return node

    def plain(self, node: yaml.Node, path: KeyPath, depth: int) -> Any:
        self._expanded += 1
        self._require_limits(depth, self._expanded, _line(node))
        if isinstance(node, yaml.ScalarNode) and node.tag in _CONVERTED | _TEXTS:
            return self._scalar(node)
        if isinstance(node, yaml.SequenceNode) and node.tag in _LISTS:
            self._report.lines |= {(*path, i): _line(item) for i, item in enumerate(node.value)}
            return [self.plain(item, (*path, i), depth + 1) for i, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode) and node.tag == _TAG + "map":
            return self._mapping(node, path, depth)
        if isinstance(node, yaml.MappingNode) and _PICKLED_DICT.fullmatch(node.tag):
            items = next((value for key, value in node.value if key.value == "dictitems"), None)
            return {} if items is None else self.plain(items, path, depth + 1)
        tag = printable(node.tag.replace(_TAG, "!!"))
        raise self._error(_line(node), f"the tag {tag} is not allowed; write a plain value")

    def _scalar(self, node: yaml.ScalarNode) -> Any:
        if node.tag in _TEXTS or len(node.value) > _LONGEST_NUMBER:
            return node.value
        try:
            return self.yaml_constructors[node.tag](self, node)
        except (ValueError, LookupError):  # such as `!!int many`: the key's own check will say
            return node.value

    def _mapping(self, node: yaml.MappingNode, path: KeyPath, depth: int) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        for key, value in node.value:
            if key.tag == _TAG + "merge":
                mapping |= self._merged(value, path, depth)
        seen: dict[str, int] = {}
        for key, value in node.value:
            if key.tag == _TAG + "merge":
                continue
            if not isinstance(key, yaml.ScalarNode):
                raise self._error(_line(key), "a key must be a name, not a list or a mapping")
            name = key.value  # as written: a behaviour may be called 007 or No
            self._expanded += 1
            self._report.lines[(*path, name)] = _line(key)
            if name in seen and key not in self._repeats:
                self._repeats.add(key)
                self._report.warn(
                    (*path, name), f"repeats the key on line {seen[name]}, which is ignored"
                )
            seen[name] = _line(key)
            mapping[name] = self.plain(value, (*path, name), depth + 1)
        return mapping

    def _merged(self, node: yaml.Node, path: KeyPath, depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        sources = node.value if isinstance(node, yaml.SequenceNode) else [node]
        for source in reversed(sources):  # the first one wins
            keys = self.plain(source, path, depth + 1)
            if not isinstance(keys, dict):
                raise self._error(_line(source), "only a mapping can be merged with <<")
            merged |= keys
        return merged

    def _require_limits(self, depth: int, values: int, line: int) -> None:
        if depth > MAX_DEPTH:
            raise self._error(
                line,
                f"the nesting passes the limit of {MAX_DEPTH} levels; "
                "look for unclosed brackets, or an alias inside its own anchor",
            )
        if values > MAX_VALUES:
            raise self._error(
                line,
                f"with its aliases written out, the file passes the limit of {MAX_VALUES:,} "
                "keys and values; remove some",
            )

    def _error(self, line: int, text: str) -> SettingsError:
        return SettingsError(f"{self._report.source}, line {line}: {text}.")


def _line(node: yaml.Node) -> int:
    return node.start_mark.line + 1


_SYNTAX_CURES = {
    "mapping values are not allowed": "Check this line's indentation, and that the line above "
    "has a colon and a space after its key.",
    "could not find expected ':'": "Write a colon and a space after the key.",
    "escape": "Put text with backslashes in single quotes.",
    "undefined alias": "Define the anchor with & above its first use, or quote the text.",
    "another document": "Remove the --- line, so that the file is one document.",
    "end of stream": "Close the quote.",
    "expected ','": "Close the bracket, and put commas between the items.",
    "'`'": "Remove the ``` lines that were copied with the text.",
    "cannot start any token": "Put the value in quotes, or start a comment with #.",
}


def _explain_syntax(error: yaml.MarkedYAMLError, text: str, path: Path) -> str:
    problem = error.problem or ""
    # These are noticed further on than where they begin.
    began_earlier = any(word in (error.context or "") for word in ("simple key", "quoted", "flow"))
    mark = (began_earlier and error.context_mark) or error.problem_mark
    index = text.count("\n", 0, mark.index) if mark else 0
    cure = next(
        (cure for symptom, cure in _SYNTAX_CURES.items() if symptom in problem),
        "Line this key up with the others of its section.",
    )
    lines = [line.strip() for line in text.split("\n")]
    if any(line.startswith("//") for line in lines):
        cure = "Start a comment with #, not with //."
    quoted = printable(lines[index])
    return f"{path}, line {index + 1}: not valid YAML ({problem}):\n    {quoted}\n{cure}"
