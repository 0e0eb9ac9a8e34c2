"""Plot the held-out accuracy of the stages that banking77.sh has run, from its folder `out/`."""

import json
from pathlib import Path

import matplotlib.pyplot as plt


def held_out(stage: Path) -> float:
    return 100 * json.loads((stage / "held/metrics.json").read_text())["metrics"]["exact_match"]


def by_epoch(out: Path) -> dict[str, float]:
    (path,) = out.glob("sft/checkpoint-*/trainer_state.json")
    state = json.loads(path.read_text())
    evaluations = [entry for entry in state["log_history"] if "eval_exact_match" in entry]
    scores = {entry["epoch"]: 100 * entry["eval_exact_match"] for entry in evaluations}
    scores[state["epoch"]] = held_out(out / "sft")  # the checkpoint is written before the last evaluation
    return {f"SFT\nepoch {epoch:.0f}": score for epoch, score in scores.items()}


def by_stage(out: Path) -> dict[str, float]:
    stages = [stage for stage in ("dpo", "grpo", "ppo") if (out / stage / "held").is_dir()]
    return {f"SFT, then\n{stage.upper()}": held_out(out / stage) for stage in stages}


def main(out: Path = Path("out")) -> None:
    epochs, stages = by_epoch(out), by_stage(out)
    figure, axes = plt.subplots(figsize=(6.4, 3.2), layout="constrained")
    axes.plot(list(epochs), list(epochs.values()), "o-")
    axes.plot(list(stages), list(stages.values()), "o")
    for place, score in enumerate([*epochs.values(), *stages.values()]):
        axes.annotate(f"{score:.1f}", (place, score), xytext=(-4, 7), textcoords="offset points", ha="center")
    axes.axhline(list(epochs.values())[-1], color="grey", linewidth=0.5, zorder=0)
    axes.set(ylabel="Accuracy on 385 held-out rows, %", ylim=(30, 90), xmargin=0.08)
    figure.savefig(out / "banking77.png", dpi=100)


if __name__ == "__main__":
    main()
