from argparse import Namespace
from typing import Any

from .base import Command, CommandContext


class EvaluateCommand(Command):
    """CLI command that scores a saved model."""

    def __init__(self) -> None:
        super().__init__(name="evaluate", help_text="Score a saved model on a file")

    def register(self, subparsers: Any) -> None:
        subparsers.add_parser(self.name, help=self.help_text, add_help=False)

    def run(self, args: Namespace, context: CommandContext) -> int:
        from ...scripts.evaluate import main

        return main(context.argv_after(self.name))
