"""Edits a copy of a Python file by its syntax tree, and leaves every other byte as it was."""

from __future__ import annotations

import ast
import difflib
import io
import tokenize
from collections.abc import Iterator, Mapping
from pathlib import Path

_Place = tuple[int, int]  # a line, and a column in bytes of UTF-8
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_ATOMS = (ast.Name, ast.Attribute, ast.Subscript, ast.Call, ast.Dict)


class Source:
    def __init__(self, path: Path) -> None:
        self.path, self._original = path, path.read_bytes()
        self._encoding, _ = tokenize.detect_encoding(io.BytesIO(self._original).readline)
        self._text = self._original.decode(self._encoding)
        self._lines = [line.encode() for line in io.StringIO(self._text, newline="")]
        self._tree = ast.parse(self._text)
        self._parents = {child: node for node in ast.walk(self._tree) for child in ast.iter_child_nodes(node)}
        self._keywords: dict[ast.Call, dict[str, str]] = {}
        self._replacements: list[tuple[_Place, _Place, str]] = []

    def calls_at(self, line: int) -> list[ast.Call]:
        """Those that a traceback would give this line for."""
        calls = (node for node in ast.walk(self._tree) if isinstance(node, ast.Call))
        return [call for call in calls if call.lineno <= line <= (call.func.end_lineno or call.lineno)]

    def passes_on_its_keywords(self, call: ast.Call) -> bool:
        """Whether the function around it hands the call its own `**kwargs`."""
        function = next((node for node in self._ancestors(call) if isinstance(node, _FUNCTIONS)), None)
        own = function.args.kwarg.arg if function and function.args.kwarg else None
        spread = (node for each in call.keywords if each.arg is None for node in ast.walk(each.value))
        return any(isinstance(node, ast.Name) and node.id == own for node in spread)

    def loop_around(self, line: int) -> ast.stmt | None:
        """The outermost within its function."""
        statement = self.statement_at(line)
        nodes = [statement, *self._ancestors(statement)] if statement else []
        within = nodes[: next((at for at, node in enumerate(nodes) if isinstance(node, _FUNCTIONS)), None)]
        return next((node for node in reversed(within) if isinstance(node, ast.For | ast.While)), None)

    def statement_at(self, line: int) -> ast.stmt | None:
        statements = (node for node in ast.walk(self._tree) if isinstance(node, ast.stmt))
        around = [each for each in statements if each.lineno <= line <= (each.end_lineno or 0)]
        return around[-1] if around else None

    def set_keywords(self, call: ast.Call, values: Mapping[str, str]) -> None:
        self._keywords.setdefault(call, {}).update(values)

    def replace(self, node: ast.expr, code: str) -> None:
        self._replacements.append((_start(node), _end(node), code))

    def insert_before(self, statement: ast.stmt, code: str) -> bool:
        """False if it does not begin its line."""
        line = self._lines[statement.lineno - 1]
        if (indent := line[: statement.col_offset]).strip():
            return False
        self._replacements.append((_start(statement), _start(statement), code + self._newline + indent.decode()))
        return True

    def imports(self, name: str) -> bool:
        """At its top level, and under that name."""
        names = (each for node in self._tree.body if isinstance(node, ast.Import) for each in node.names)
        return any(each.asname is None and each.name.partition(".")[0] == name for each in names)

    def diff(self, name: str) -> bytes:
        old, new = (io.BytesIO(data).readlines() for data in (self._original, self._edited().encode(self._encoding)))
        before, after = (f"{side}/{name}".encode(errors="surrogateescape") + b"\t" * (" " in name) for side in "ab")
        lines = difflib.diff_bytes(difflib.unified_diff, old, new, before, after)
        return b"".join(line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in lines)

    @property
    def _newline(self) -> str:
        return "\r\n" if "\r\n" in self._text else "\n"

    def _edited(self) -> str:
        of_calls = [each for call, values in self._keywords.items() for each in self._setting(call, values)]
        text = b"".join(self._lines)
        for start, end, code in sorted([*self._replacements, *of_calls], key=lambda each: each[:2], reverse=True):
            text = text[: self._offset(start)] + code.encode() + text[self._offset(end) :]
        return text.decode()

    def _setting(self, call: ast.Call, values: dict[str, str]) -> Iterator[tuple[_Place, _Place, str]]:
        given = {each.arg: each.value for each in call.keywords}
        yield from ((_start(given[name]), _end(given[name]), values[name]) for name in values.keys() & given.keys())
        if not (added := {name: code for name, code in values.items() if name not in given}):
            return
        if spread := [each for each in call.keywords if each.arg is None]:
            yield from self._merging(spread, added)
            return
        if [type(each) for each in call.args] == [ast.GeneratorExp] and _end(call.args[0]) == _end(call):
            arguments = "".join(f", {name}={code}" for name, code in added.items())
            yield _start(call.args[0]), _end(call), f"({self._code(call.args[0])}{arguments})"
            return
        yield self._appending(call, [f"{name}={code}" for name, code in added.items()])

    def _merging(self, spread: list[ast.keyword], added: dict[str, str]) -> Iterator[tuple[_Place, _Place, str]]:
        """What `**` brings may hold the same names, which Python would refuse twice. So they go into one dictionary."""
        parts = [self._items(each.value) for each in spread] + [f'"{name}": {code}' for name, code in added.items()]
        yield _start(spread[0]), _end(spread[0]), f"**{{{', '.join(parts)}}}"
        keywords = self._parents[spread[0]].keywords  # type: ignore[attr-defined]
        yield from ((_end(keywords[keywords.index(each) - 1]), _end(each), "") for each in spread[1:])

    def _items(self, mapping: ast.expr) -> str:
        code = self._code(mapping)
        if isinstance(mapping, ast.Dict) and mapping.keys and "#" not in code:
            return code[1:-1].strip().rstrip(",")
        return f"**{code}" if isinstance(mapping, _ATOMS) else f"**({code})"

    def _appending(self, call: ast.Call, arguments: list[str]) -> tuple[_Place, _Place, str]:
        closing = _end(call)[0], _end(call)[1] - 1
        given: list[ast.expr | ast.keyword] = [*call.args, *call.keywords]
        last = max(given, key=_end, default=None)
        if last is None:
            return closing, closing, ", ".join(arguments)
        between = b"".join(self._lines)[self._offset(_end(last)) : self._offset(closing)].decode()
        code = "".join(line.partition("#")[0] for line in between.splitlines()).strip()
        starts_its_line = not self._lines[closing[0] - 1][: closing[1]].strip()
        if code.endswith(",") and starts_its_line:
            line = self._lines[last.lineno - 1]
            indent = line[: len(line) - len(line.lstrip())].decode()
            return (closing[0], 0), (closing[0], 0), "".join(f"{indent}{each},{self._newline}" for each in arguments)
        place = closing if code else _end(last)  # what is between may be the last argument's own bracket
        return place, place, (" " if code.endswith(",") else ", ") + ", ".join(arguments)

    def _code(self, node: ast.expr) -> str:
        return b"".join(self._lines)[self._offset(_start(node)) : self._offset(_end(node))].decode()

    def _offset(self, place: _Place) -> int:
        return sum(map(len, self._lines[: place[0] - 1])) + place[1]

    def _ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self._parents:
            yield (node := self._parents[node])


def name_of(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", None) or getattr(call.func, "id", ""))


def _start(node: ast.expr | ast.stmt | ast.keyword) -> _Place:
    return node.lineno, node.col_offset


def _end(node: ast.expr | ast.stmt | ast.keyword) -> _Place:
    return node.end_lineno or 0, node.end_col_offset or 0
