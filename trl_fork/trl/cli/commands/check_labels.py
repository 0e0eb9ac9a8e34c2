from argparse import Namespace
from typing import Any

from .base import Command, CommandContext


class CheckLabelsCommand(Command):
    """CLI command that shows and checks the labels that `trl sft`, `dpo` or `reward` would train on."""

    def __init__(self) -> None:
        super().__init__(
            name="check-labels", help_text="Show and check the labels that `trl sft`, `dpo` or `reward` would train on"
        )

    def register(self, subparsers: Any) -> None:
        subparsers.add_parser(self.name, help=self.help_text, add_help=False)

    def run(self, args: Namespace, context: CommandContext) -> int:
        from ...scripts.check_labels import main

        return main(context.argv_after(self.name))
