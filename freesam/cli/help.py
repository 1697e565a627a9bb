"""Plain-text help, with the options in groups and examples at the end."""

from collections import defaultdict
from typing import Any

from typer.core import TyperCommand

MODEL = "Model"


class GroupedCommand(TyperCommand):
    """An option's `rich_help_panel` names its group. The epilog holds one example per line."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        groups: dict[str, list[tuple[str, str]]] = defaultdict(list)
        parameter: Any
        for parameter in self.get_params(ctx):
            if parameter.param_type_name == "argument":
                groups["Arguments"].append((parameter.metavar, parameter.help or ""))
            elif row := parameter.get_help_record(ctx):
                groups[getattr(parameter, "rich_help_panel", None) or "Options"].append(row)
        for title in sorted(groups, key=lambda title: title != "Arguments"):
            with formatter.section(title):
                formatter.write_dl(groups[title])

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        if self.epilog:
            with formatter.section("Examples"):
                formatter.write("".join(f"  {line}\n" for line in self.epilog.strip().splitlines()))
