"""Each upstream function that has lines which stock trl runs, and the fork does not, is named in a `Stands-In:` trailer."""

import json
import linecache
import os
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from datasets import Dataset

import trl
from scripts.series import wheels
from scripts.series.project import Project
from scripts.series.watched import functions
from tests.support.tiny_checkpoints import assistant, checkpoint, image, path_with, user
from tests.support.trainers import build


def train_everything():
    plain = [{"prompt": f"Why {n}?", "chosen": " Yes", "rejected": " No."} for n in range(4)]
    chat = [{key: (user if key == "prompt" else assistant)(text) for key, text in row.items()} for row in plain]
    pictured = [row | {"images": [image()]} for row in chat]
    no_placeholders = {"generation_kwargs": {"suppress_tokens": list(range(256, 264))}}
    for rows, model_type in [(plain, "llama"), (chat, "llama"), (pictured, "qwen2_vl")]:
        pairs = Dataset.from_list(rows)
        answers = pairs.rename_column("chosen", "completion").remove_columns("rejected")
        prompts = answers.remove_columns("completion")
        datasets = [("dpo", pairs), ("sft", answers), ("kto", answers.add_column("label", [True, False] * 2))]
        datasets += [("grpo", prompts), ("rloo", prompts)] + [("reward", pairs)] * (rows is not pictured)
        if rows is not plain:
            whole = answers.map(lambda row: {"messages": row["prompt"] + row["completion"]})
            datasets.append(("sft", whole.remove_columns(["prompt", "completion"])))
        for name, dataset in datasets:
            options = no_placeholders if name in ("grpo", "rloo") else {"max_length": 1024}
            build(name, dataset, checkpoint(model_type), max_steps=1, **options).train()


def lines_that_run():
    """The text of the lines, for each top-level function or method of the trainers' modules."""
    root, lines = Path(trl.__file__).parents[1], defaultdict(set)

    def note(frame, event, argument):
        code = frame.f_code
        place = f"{Path(code.co_filename).relative_to(root)}:{code.co_qualname.partition('.<')[0]}"
        lines[place].add(linecache.getline(code.co_filename, frame.f_lineno).strip())
        return note

    for name in ("SFT", "DPO", "KTO", "Reward", "GRPO", "RLOO"):
        getattr(trl, f"{name}Trainer")  # so that no import is traced
    sys.settrace(lambda frame, *_: note if frame.f_code.co_filename.startswith(str(root / "trl/")) else None)
    try:
        train_everything()
    finally:
        sys.settrace(None)
    return {place: sorted(texts) for place, texts in lines.items() if "<" not in place}


def trace(project, folder):
    """In a new process, where nothing is cached, with the trl in `folder` or else the fork."""
    environment = os.environ | {"PYTHONPATH": path_with(folder)}
    subprocess.run([sys.executable, "-m", __name__, folder / "lines"], cwd=project.root, env=environment, check=True)
    return json.loads((folder / "lines").read_text())


def test_the_list_is_complete(tmp_path):
    project = Project()
    ours = trace(project, tmp_path)
    wheels.extract(wheels.fetch(project.pin().release), "trl", tmp_path)
    stock = trace(project, tmp_path)
    replaced = {line.strip() for patch in project.patches() for line in patch.lines("-")}
    passed_over = {place for place, lines in stock.items() if set(lines) - set(ours.get(place, ())) - replaced}
    named = [item for item in functions(project.patches()) if item.kind == "Stands-In"]
    assert "trl/trainer/dpo_trainer.py:DPOTrainer._prepare_dataset" in passed_over
    unnamed = sorted(passed_over - {f"{item.file}:{item.name}" for item in named})
    assert not unnamed, "\n".join(["Add a `Stands-In:` trailer for:", *unnamed])


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(lines_that_run()))
