from tests.support.tiny_checkpoints import assistant, user


PAIRS = [{"prompt": user(f"{n}?"), "chosen": assistant("Yes."), "rejected": assistant("No")} for n in range(4)]

ROWS = dict.fromkeys(["dpo", "reward", "kto"], PAIRS) | {
    "sft": [{"messages": row["prompt"] + row["chosen"]} for row in PAIRS]
}


def codes(trainer):
    return [finding.code for finding in trainer.run_findings]
