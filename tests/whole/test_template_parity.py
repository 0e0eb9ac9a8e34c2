"""Under every chat template that trl ships, each trainer gives a row the tokens that the unpatched release does."""

import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

from datasets import Dataset

import trl
from scripts.series import wheels
from scripts.series.project import Project
from tests.support.tiny_checkpoints import assistant, path_with, user
from tests.support.tiny_families import TEMPLATES, merging_tokenizer, template
from tests.support.trainers import build


FUNCTION = {"name": "lamp", "description": "A lamp.", "parameters": {"type": "object", "properties": {}}}
PROMPTS = [
    user("Name a fruit:"),
    [{"role": "system", "content": "Be brief."}, *user("What is it?"), *assistant("A cat."), *user("Sure?\n")],
]
ANSWERS = {
    "sft": ["completion"],
    "dpo": ["chosen", "rejected"],
    "reward": ["chosen", "rejected"],
    "kto": ["completion"],
}
COLUMNS = ("input_ids", "labels", "prompt_ids", "completion_ids", "chosen_ids", "rejected_ids")


class Stop(Exception):
    pass


def rows_of(task):
    answers = dict(zip(ANSWERS.get(task, ()), [assistant("\nplum"), assistant("It is a dog.")], strict=False))
    tools = [None, json.dumps([{"type": "function", "function": FUNCTION}])] if task != "grpo" else [None, None]
    rows = [{"prompt": prompt, "tools": tool, **answers} for prompt, tool in zip(PROMPTS, tools, strict=True)]
    return [row | {"label": True} for row in rows] if task == "kto" else rows


def tokens(trainer, task, dataset, tokenizer):
    if task != "grpo":
        options = (False, None) if task == "sft" else ()
        prepared = trainer._prepare_dataset(dataset, tokenizer, trainer.args, *options, "eval")
        return prepared.select_columns([name for name in COLUMNS if name in prepared.column_names]).to_dict()

    def stop(prompt_ids, *args):
        raise Stop(prompt_ids)

    trainer.processing_class, trainer._generate_single_turn = tokenizer, stop
    try:
        trainer._generate_and_score_completions(list(dataset))
    except Stop as stopped:
        return stopped.args[0]


@mock.patch("datasets.fingerprint._CACHING_ENABLED", False)
def tokenize_everything():
    tasks = [*ANSWERS, "grpo"]
    sets = {task: Dataset.from_list(rows_of(task)) for task in tasks}
    options = {task: {"max_length": None} for task in ANSWERS} | {"grpo": {}}
    options["sft"]["assistant_only_loss"] = False  # which the manual gives for stock's result
    trainers = {task: build(task, sets[task], **options[task]) for task in tasks}
    results = {}
    for name in TEMPLATES:
        tokenizer = merging_tokenizer(template(name))
        for task in tasks:
            try:
                results[f"{name} {task}"] = tokens(trainers[task], task, sets[task], tokenizer)
            except Exception:  # the template takes no such row
                results[f"{name} {task}"] = None
    return results


def test_tokens_equal_the_release(tmp_path):
    project = Project()
    wheels.extract(wheels.fetch(project.pin().release), "trl", tmp_path)
    environment = os.environ | {"PYTHONPATH": path_with(tmp_path)}
    command = [sys.executable, "-m", __name__, tmp_path / "tokens.json"]
    with subprocess.Popen(command, cwd=project.root, env=environment):
        ours = tokenize_everything()
    origin, stock = json.loads((tmp_path / "tokens.json").read_text())
    assert origin.startswith(str(tmp_path))
    assert sum(result is not None for result in stock.values()) > 0.9 * 5 * len(TEMPLATES)
    assert [key for key, result in stock.items() if result is not None and ours[key] != result] == []


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps([trl.__file__, tokenize_everything()]))
