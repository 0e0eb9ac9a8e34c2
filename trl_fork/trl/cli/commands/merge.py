from argparse import Namespace
from typing import Any

from .base import Command, CommandContext


class MergeCommand(Command):
    """CLI command that merges an adapter into its base."""

    def __init__(self) -> None:
        super().__init__(name="merge", help_text="Merge an adapter into its base, for serving")

    def register(self, subparsers: Any) -> None:
        subparsers.add_parser(self.name, help=self.help_text, add_help=False)

    def run(self, args: Namespace, context: CommandContext) -> int:
        from ...scripts.merge import main

        return main(context.argv_after(self.name))
