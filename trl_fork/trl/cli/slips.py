"""Find the slips in a training command, before anything is launched."""

import difflib
import logging
from argparse import Action, ArgumentParser
from pathlib import Path
from typing import Any, NoReturn

import yaml
from accelerate.commands.launch import launch_command_parser
from torch.distributed.run import get_args_parser
from transformers.utils import cached_file

from ..trainer.checkpoints import find_checkpoint


def _fail(message: str) -> NoReturn:
    raise SystemExit("error: " + "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in message))


def refuse_unknown(parser: ArgumentParser, rest: list[str], takes_launcher_flags: bool = True) -> None:
    """`rest` is what `parser` does not know. It may hold only the launchers' flags, and their values."""
    theirs: dict[str, Action | None] = {"--accelerate_config": None} if takes_launcher_flags else {}
    for launcher in (launch_command_parser(), get_args_parser()) if rest and takes_launcher_flags else ():
        theirs |= launcher._option_string_actions
    words = iter(rest)
    for word in words:
        flag, has_value, _ = word.partition("=")
        if not flag.startswith("-"):
            _fail(f"{word[:80]!r} belongs to no flag. Remove it, or put quotes around a value that has spaces.")
        matches = {theirs[flag]} if flag in theirs else {theirs[name] for name in theirs if name.startswith(flag)}
        if len({getattr(action, "dest", None) for action in matches}) != 1:
            known = [name.lstrip("-") for name in (*parser._option_string_actions, *theirs) if "-" not in name[2:]]
            close = difflib.get_close_matches(flag.lstrip("-").lower().replace("-", "_"), known, 1)
            remedy = f"Did you mean --{close[0]}?" if close else f"`{parser.prog} --help` lists them."
            _fail(f"{flag[:80]} is not an option, as a flag or in a --config file. {remedy}")
        if not has_value and getattr(matches.pop(), "nargs", None) != 0:
            next(words, None)


def _refuse_missing_model(options: dict[str, Any]) -> None:
    name = options["model_name_or_path"]
    if name is None:
        _fail("there is no model. Give --model_name_or_path: a folder, or a model on the Hub.")
    if options.get("model_init_kwargs"):  # which may say where to look
        return
    for file in ("config.json", "adapter_config.json"):
        try:
            if cached_file(name, file, revision=options["model_revision"]):
                return
        except (OSError, ValueError):
            pass
    if Path(name).is_dir():
        _fail(f"the folder {name} has no config.json or adapter_config.json. Give a model, or one of its checkpoints.")
    _fail(
        f"there is no folder {name} (the working folder is {Path.cwd()}), and no such model can be loaded from the Hub. "
        "Correct --model_name_or_path, or log in with `hf auth login` if the model is gated."
    )


def _given(arguments: list[str]) -> set[str]:
    names = {word.partition("=")[0][2:].replace("-", "_") for word in arguments if word.startswith("--")}
    if "--config" in arguments:
        names |= set(yaml.safe_load(Path(arguments[arguments.index("--config") + 1]).read_bytes()))
    return names


def refuse_slips(parser: Any, arguments: list[str]) -> None:
    parser.error = _fail  # in place of the usage, which has hundreds of lines
    if arguments[-1:] == ["--config"]:
        _fail("--config needs a YAML file.")
    try:
        *groups, rest = parser.parse_args_and_config(arguments, return_remaining_strings=True)
        refuse_unknown(parser, rest)
        options = {name: value for group in groups for name, value in vars(group).items()}
        if options["resume_from_checkpoint"]:
            find_checkpoint(options["resume_from_checkpoint"], options["output_dir"], warns=False)
    except (OSError, ValueError, yaml.YAMLError) as error:
        _fail(" ".join(str(error).split()))
    given = _given(arguments)
    if "do_train" in given and not options["do_train"]:
        _fail(f"`{parser.prog}` always trains, so remove --do_train. To score a model, use `trl evaluate`.")
    _refuse_missing_model(options)
    lora = sorted(name for name in given if name.startswith("lora_") or name in ("use_rslora", "use_dora"))
    if lora and not options["use_peft"]:
        logging.getLogger(__name__).warning(
            f"--{lora[0]} has no effect without --use_peft, so no LoRA is added. Pass --use_peft for one."
        )
