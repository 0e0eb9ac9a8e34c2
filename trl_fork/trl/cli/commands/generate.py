from argparse import Namespace
from typing import Any

from .base import Command, CommandContext


class GenerateCommand(Command):
    """CLI command that writes a saved model's answers."""

    def __init__(self) -> None:
        super().__init__(name="generate", help_text="Write a saved model's predictions, or the next stage's data")

    def register(self, subparsers: Any) -> None:
        subparsers.add_parser(self.name, help=self.help_text, add_help=False)

    def run(self, args: Namespace, context: CommandContext) -> int:
        from ...scripts.generate import main

        return main(context.argv_after(self.name))
