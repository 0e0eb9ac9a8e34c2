"""Plot the held-out accuracy of the stages that banking77.sh has run, from its folder `out/`."""

import json
from pathlib import Path

import matplotlib.pyplot as plt


def by_epoch(out: Path) -> dict[str, float]:
    (state,) = out.glob("sft/checkpoint-*/trainer_state.json")
    log = json.loads(state.read_text())["log_history"]
    evaluations = [entry for entry in log if "eval_exact_match" in entry]
    return {f"SFT\nepoch {entry['epoch']:.0f}": 100 * entry["eval_exact_match"] for entry in evaluations}


def by_stage(out: Path) -> dict[str, float]:
    scores = {}
    for stage in ("dpo", "grpo", "ppo"):
        path = out / stage / "held/metrics.json"
        if path.is_file():
            scores[f"SFT, then\n{stage.upper()}"] = 100 * json.loads(path.read_text())["metrics"]["exact_match"]
    return scores


def main(out: Path = Path("out")) -> None:
    epochs, stages = by_epoch(out), by_stage(out)
    figure, axes = plt.subplots(figsize=(6.4, 3.2), layout="constrained")
    axes.plot(list(epochs), list(epochs.values()), "o-")
    axes.plot(list(stages), list(stages.values()), "o")
    for place, score in enumerate([*epochs.values(), *stages.values()]):
        axes.annotate(f"{score:.1f}", (place, score), xytext=(0, 6), textcoords="offset points", ha="center")
    axes.axhline(list(epochs.values())[-1], color="grey", linewidth=0.5, zorder=0)
    axes.set(ylabel="Accuracy on 385 held-out rows, %", ylim=(30, 90))
    figure.savefig(out / "banking77.png", dpi=100)


if __name__ == "__main__":
    main()
