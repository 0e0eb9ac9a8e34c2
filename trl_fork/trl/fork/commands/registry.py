"""The commands that the fork adds to `trl`, beside the training ones."""

import importlib
import sys
from argparse import Namespace
from typing import Any

from jinja2 import TemplateError

from trl.cli.commands.base import Command, CommandContext

from ..common.escaping import error_text


_HELP = {
    "check-labels": "Show and check the labels that `trl sft`, `dpo` or `reward` would train on",
    "evaluate": "Score a saved model on a file",
    "generate": "Write a saved model's predictions, or the next stage's data",
    "merge": "Merge an adapter into its base, for serving",
}


class ModuleCommand(Command):
    """Runs `main` of the module that has the command's name."""

    def register(self, subparsers: Any) -> None:
        subparsers.add_parser(self.name, help=self.help_text, add_help=False)

    def run(self, args: Namespace, context: CommandContext) -> int:
        module = importlib.import_module(f".{self.name.replace('-', '_')}", __package__)
        try:
            return module.main(context.argv_after(self.name))
        except (ImportError, OSError, ValueError, TemplateError) as error:
            sys.stderr.write(error_text(error))
            return 1


def fork_commands() -> list[Command]:
    return [ModuleCommand(name, text) for name, text in _HELP.items()]
