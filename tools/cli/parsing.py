"""What every subcommand's parser adds to typer's."""

from typing import Any

from typer.core import TyperCommand

from ...runtime.errors import HdccError


class Command(TyperCommand):
    """Refuses a second FILE for an option, which would silently drop the first."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        given = self.make_parser(ctx).parse_args(list(args))[2]
        for option in given:
            if option.metavar == "FILE" and given.count(option) > 1:
                raise HdccError(f"{option.opts[0]} takes one path, and was given several")
        return super().parse_args(ctx, args)
