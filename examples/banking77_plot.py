"""Plot the held-out accuracy of the stages that banking77.sh has run, from its folder `out/`."""

import json
from pathlib import Path

import matplotlib.pyplot as plt


def main(out: Path = Path("out")) -> None:
    (state,) = out.glob("sft/checkpoint-*/trainer_state.json")
    log = [entry for entry in json.loads(state.read_text())["log_history"] if "eval_exact_match" in entry]
    names = [f"SFT\nepoch {entry['epoch']:.0f}" for entry in log]
    figure, axes = plt.subplots(figsize=(6.4, 3.2), layout="constrained")
    axes.plot(names, [100 * entry["eval_exact_match"] for entry in log], "o-")
    for stage in ("dpo", "grpo", "ppo"):
        if (path := out / stage / "held/metrics.json").is_file():
            axes.plot(
                [f"SFT, then\n{stage.upper()}"], [100 * json.loads(path.read_text())["metrics"]["exact_match"]], "o"
            )
    for line in axes.lines:
        for name, value in zip(*line.get_data(), strict=True):
            axes.annotate(f"{value:.1f}", (name, value), xytext=(0, 6), textcoords="offset points", ha="center")
    axes.axhline(100 * log[-1]["eval_exact_match"], color="grey", linewidth=0.5, zorder=0)
    axes.set(ylabel="Accuracy on 385 held-out rows, %", ylim=(30, 90))
    figure.savefig(out / "banking77.png", dpi=100)


if __name__ == "__main__":
    main()
