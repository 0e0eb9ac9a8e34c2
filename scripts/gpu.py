"""Test and time what depends on a GPU, with the torch that is installed, and with no download."""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from scripts.bench import train
from scripts.series.project import Project


_TESTS = ["tests/compute"]
_LARGE = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 14, "num_attention_heads": 16}
_TINY = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}


def _save_model(folder: str, sizes: dict[str, int], vocabulary: int) -> None:
    """A random Llama, with a tokenizer in which each of the benchmark's words is one token."""
    import tokenizers
    import transformers

    words = ["<pad>", "<end>", *train.WORDS]
    words += [f"w{number}" for number in range(vocabulary - len(words))]
    inner = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: index for index, word in enumerate(words)}, "<pad>")
    )
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="<pad>", eos_token="<end>")
    tokenizer.save_pretrained(folder)
    options = {"num_key_value_heads": sizes["num_attention_heads"] // 4, "max_position_embeddings": 32768}
    config = transformers.LlamaConfig(vocab_size=vocabulary, pad_token_id=0, eos_token_id=1, **sizes, **options)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def _test(is_tiny: bool) -> None:
    # The tests with two processes are set up for the CPU
    chosen = ["-k", "test_architectures and llama and True" if is_tiny else "not processes"]
    workers = [] if is_tiny else ["--numprocesses", str(min(os.cpu_count() or 1, 6))]
    subprocess.run([sys.executable, "-m", "pytest", "-q", *workers, *chosen, *_TESTS], check=True)


def _time(cases: list[str], scale: float, is_tiny: bool) -> None:
    with tempfile.TemporaryDirectory() as folder:
        _save_model(folder, _TINY if is_tiny else _LARGE, 64 if is_tiny else 32000)
        train.run(cases[:1] if is_tiny else cases, folder, 0.05 if is_tiny else scale, repeats=1 if is_tiny else 3)


# At these scales a pass has 5,000 to 10,000 distinct tokens
PARTS: dict[str, Callable[[bool], None]] = {
    "tests": _test,
    "offline": partial(_time, ["LoRA DPO", "LoRA SFT", "DPO", "SFT, nothing shared"], 10),
    "online": partial(_time, ["GRPO", "PPO"], 6),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=f"any of {list(PARTS)}")
    parser.add_argument("--tiny", action="store_true", help="run a little of each part, on the CPU if need be")
    options = parser.parse_args()
    if unknown := [name for name in options.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}")
    import torch

    if not (torch.cuda.is_available() or options.tiny):
        raise SystemExit(f"torch {torch.__version__} finds no CUDA GPU here, so nothing was run.")
    paths = [str(Project().vendor.path), str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")]
    os.environ |= {"HF_HUB_OFFLINE": "1", "PYTHONPATH": os.pathsep.join(paths)}
    print(
        f"{torch.cuda.get_device_name() if torch.cuda.is_available() else 'CPU'}, torch {torch.__version__}",
        flush=True,
    )
    for name in options.parts:
        PARTS[name](options.tiny)


if __name__ == "__main__":
    main()
