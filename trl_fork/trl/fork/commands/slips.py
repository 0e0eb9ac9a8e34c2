"""Find the mistakes in a training command, before anything is launched."""

import difflib
import logging
import re
from argparse import Action, ArgumentParser
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import yaml
from accelerate.commands.launch import launch_command_parser
from torch.distributed.run import get_args_parser
from transformers.utils import cached_file

from ..adapters.loading import is_adapter_folder
from ..checkpoints.claim import Claim, chosen_folder, start_of
from ..checkpoints.folder import OutputFolder
from ..common.escaping import escape


def _fail(*messages: str) -> NoReturn:
    raise SystemExit("\n".join(f"error: {escape(text)}" for text in messages))


def _unknown(flag: str, known: list[str], command: str) -> str:
    name = flag.lstrip("-").lower().replace("-", "_")
    # Only a typo gets a hint, since an option of a similar name may do something else
    close = difflib.get_close_matches(name, [other for other in known if abs(len(other) - len(name)) <= 2], 1, 0.85)
    remedy = f"Did you mean --{close[0]}?" if close else f"It may have been removed: `{command} --help` has today's."
    return f"{flag[:80]} is not an option, as a flag or in a --config file. {remedy}"


def refuse_unknown(parser: ArgumentParser, rest: list[str], takes_launcher_flags: bool = True) -> None:
    """`rest` is what `parser` does not know. It may hold only the launchers' flags, and their values."""
    theirs: dict[str, Action | None] = {"--accelerate_config": None} if takes_launcher_flags else {}
    for launcher in (launch_command_parser(), get_args_parser()) if rest and takes_launcher_flags else ():
        theirs |= launcher._option_string_actions
    known = [name.lstrip("-") for name in (*parser._option_string_actions, *theirs) if "-" not in name[2:]]
    errors, follows_unknown = [], False
    words = iter(rest)
    for word in words:
        flag, has_value, _ = word.partition("=")
        if not re.match("--?[A-Za-z]", flag):
            if not follows_unknown:
                errors.append(
                    f"{word[:80]!r} belongs to no flag. Remove it, or put quotes around a value that has spaces."
                )
            continue
        matches = {theirs[flag]} if flag in theirs else {theirs[name] for name in theirs if name.startswith(flag)}
        follows_unknown = len({getattr(action, "dest", None) for action in matches}) != 1
        if follows_unknown:
            errors.append(_unknown(flag, known, parser.prog))
        elif not has_value and getattr(matches.pop(), "nargs", None) != 0:
            next(words, None)
    if errors:
        _fail(*errors)


def _refuse_missing_model(options: dict[str, Any]) -> None:
    name = options["model_name_or_path"]
    if name is None:
        _fail("there is no model. Give --model_name_or_path: a folder, or a model on the Hub.")
    if options.get("model_init_kwargs"):  # which may say where to look
        return
    for file in ("config.json", "adapter_config.json"):
        with suppress(OSError, ValueError):
            if cached_file(name, file, revision=options["model_revision"]):
                return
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


def _check_names(parser: Any, arguments: list[str]) -> None:
    """No config is built for this, so that a bad value cannot hide a bad name."""
    groups, parser.dataclass_types = parser.dataclass_types, []
    try:
        *_, rest = parser.parse_args_and_config(arguments, return_remaining_strings=True)
    finally:
        parser.dataclass_types = groups
    renamed = getattr(parser, "renamed", {})
    for old in sorted(_given(arguments) & renamed.keys()):
        logging.getLogger(__name__).warning(f"`{old}` is now called `{renamed[old]}`, and is taken as that.")
    refuse_unknown(parser, rest)


def _refuse_folder(args: Any, options: dict[str, Any]) -> None:
    args.output_dir = chosen_folder(args.output_dir, args.resume_from_checkpoint)
    start = start_of(args.resume_from_checkpoint, OutputFolder(Path(args.output_dir)), warns=False)
    names = [name for name in options if name.endswith(("model_path", "model_name_or_path")) and options[name]]
    Claim(args, [Path(options[name]) for name in names], start).check()


def refuse_slips(parser: Any, arguments: list[str]) -> None:
    parser.error = _fail  # in place of the usage, which has hundreds of lines
    if arguments[-1:] == ["--config"]:
        _fail("--config needs a YAML file.")
    try:
        _check_names(parser, arguments)
        *groups, _ = parser.parse_args_and_config(arguments, return_remaining_strings=True)
        options = {name: value for group in groups for name, value in vars(group).items()}
        _refuse_folder(next(group for group in groups if hasattr(group, "output_dir")), options)
    except (OSError, ValueError, yaml.YAMLError) as error:
        _fail(" ".join(str(error).split()))
    given = _given(arguments)
    if "do_train" in given and not options["do_train"]:
        _fail(f"`{parser.prog}` always trains, so remove --do_train. To score a model, use `trl evaluate`.")
    _refuse_missing_model(options)
    lora = sorted(name for name in given if name.startswith("lora_") or name in ("use_rslora", "use_dora"))
    if lora and not options["use_peft"] and not is_adapter_folder(options["model_name_or_path"]):
        _fail(f"--{lora[0]} has no effect without --use_peft, so all weights would train. Add that, or remove this.")
