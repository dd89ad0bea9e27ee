"""Help with options in groups, and each argument as its metavar has it: Typer's releases each add their own marks."""

from __future__ import annotations

from typing import Any

from typer.core import TyperArgument, TyperCommand


class Command(TyperCommand):
    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *(str(argument.metavar) for argument in self._arguments())]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        arguments = [(str(argument.metavar), argument.help or "") for argument in self._arguments()]
        groups: dict[str, list[Any]] = {"Arguments": arguments, "Options": []}
        for option in (each for each in self.get_params(ctx) if not isinstance(each, TyperArgument)):
            groups.setdefault(getattr(option, "rich_help_panel", None) or "Options", []).append(
                option.get_help_record(ctx)
            )
        for title, rows in groups.items():
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)

    def _arguments(self) -> list[TyperArgument]:
        return [each for each in self.params if isinstance(each, TyperArgument)]
