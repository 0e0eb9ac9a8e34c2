"""`trl generate` and `trl evaluate` replace nothing unasked, and use again only what is the same."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, PeftModel, get_peft_model
from PIL import Image
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, GenerationMixin

from tests.support.tiny_checkpoints import EOS, chat_prompt, checkpoint, load, text_logp, user
from tests.support.trainers import build
from trl.cli import main


ROWS = [{"question": question, "answer": "So."} for question in ("Why?", "Name a tree.", "How so?")]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    write_rows(ROWS)


def write_rows(rows, name="data/rows.jsonl"):
    Path(name).write_text("\n".join(map(json.dumps, rows)))


def run(words, model=None):
    name, *flags = words.split()
    common = ["--generation_kwargs", '{"max_new_tokens": 5}', "--per_device_eval_batch_size", "1"]
    data = [] if "--config" in flags else ["--dataset_name", "data/rows.jsonl"]
    return main([name, "--model_name_or_path", model or checkpoint(), *data, *common, *flags])


def edit_json(path, **values):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | values))


def adapter():
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(shutil.copytree(checkpoint(), "base"))
    model = get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False))
    model.save_pretrained("adapter")
    return model


@pytest.mark.parametrize(
    "words, output", [("generate --output_file a.jsonl", "a.jsonl"), ("evaluate --output_dir .", "metrics.json")]
)
def test_an_earlier_file_is_replaced_only_when_asked(words, output, capsys, monkeypatch):
    Path(output).write_text("mine")
    with monkeypatch.context() as patch:
        patch.delattr("trl.fork.evaluation.candidate.load_stage")
        assert run(words) == 1 and "--overwrite" in capsys.readouterr().err
    assert Path(output).read_text() == "mine"
    assert run(f"{words} --overwrite") == 0 and Path(output).read_text() != "mine"


@pytest.mark.parametrize("command", ["generate --output_file data/rows.jsonl", "evaluate --output_dir data"])
@pytest.mark.parametrize(
    "source",
    [
        "--dataset_name data/*.jsonl",
        "--dataset_name data",
        "--dataset_name other.jsonl data/rows.jsonl",
        "--config mixture.yaml",
    ],
)
def test_an_input_is_never_replaced(command, source, capsys):
    write_rows(ROWS, "other.jsonl")
    Path("mixture.yaml").write_text("datasets: [{path: json, data_files: {train: [data/rows.jsonl]}}]")
    assert run(f"{command} {source} --overwrite") == 1 and "overwrite the dataset" in capsys.readouterr().err


def test_saved_scores_are_not_replaced_by_their_own_comparison(capsys):
    assert run("evaluate --output_dir out") == 0
    assert run("evaluate --output_dir out --baseline out --overwrite") == 1
    assert "the baseline's scores" in capsys.readouterr().err


def test_another_runs_skipped_rows_stay():
    Path("skipped_rows.jsonl").write_text('{"line": 7}\n')
    assert run("generate --output_file a.jsonl --skip_bad_rows") == 0
    assert Path("skipped_rows.jsonl").read_text() == '{"line": 7}\n'


def test_another_trainers_generations_stay(tmp_path):
    for length in (1, 2):
        options = {"predict_with_generate": True, "generation_kwargs": {"max_new_tokens": length}}
        trainer = build("sft", ROWS, output_dir=str(tmp_path), **options)
        for _ in range(2):
            trainer.evaluate(Dataset.from_list(ROWS))
    assert sorted(path.name for path in Path("generations").iterdir()) == ["eval-step-0.2.jsonl", "eval-step-0.jsonl"]


def with_images():
    write_rows([{"prompt": user(row["question"]), "image": "../a.png"} for row in ROWS])
    Image.new("RGB", (56, 56), "red").save("a.png")
    return checkpoint("qwen2_vl")


CHANGES = {
    "nothing": lambda: None,
    "alpha": lambda: edit_json("adapter/adapter_config.json", lora_alpha=64),
    "base config": lambda: edit_json("base/config.json", rms_norm_eps=0.5),
    "base weights": lambda: (
        load()[0].apply(lambda part: getattr(part, "reset_parameters", int)()).save_pretrained("base")
    ),
    "image": lambda: Image.new("RGB", (56, 56), "blue").save("a.png"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_killed_run_keeps_only_what_is_the_same(change, monkeypatch):
    model = with_images() if change == "image" else adapter() and "adapter"
    calls, real = [], GenerationMixin.generate

    def counted(*args, **kwargs):
        calls.append(None)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return real(*args, **kwargs)

    monkeypatch.setattr(GenerationMixin, "generate", counted)
    with pytest.raises(KeyboardInterrupt):
        run("generate --output_file a.jsonl", model)
    CHANGES[change]()
    assert run("generate --output_file a.jsonl", model) == 0
    assert len(calls) - 3 == (1 if change == "nothing" else 3)


@pytest.mark.parametrize("field", ["media", "rewards"])
def test_saved_scores_of_other_images_or_rewards_are_refused(field, capsys):
    model, words = with_images(), "evaluate --reward_funcs mine.py:score --output_dir"
    Path("mine.py").write_text("def score(prompts, **_):\n    return [1.0] * len(prompts)\n")
    assert run(f"{words} saved", model) == run(f"{words} same --baseline saved", model) == 0
    if field == "media":
        CHANGES["image"]()
    else:
        Path("mine.py").write_text(Path("mine.py").read_text().replace("1.0", "2.0"))
    assert run(f"{words} other --baseline saved", model) == 1 and f"other `{field}`" in capsys.readouterr().err


def loss_of(model):
    logps = [text_logp(model, load()[1], chat_prompt(row["question"]), f"So.{EOS}\n") for row in ROWS]
    return pytest.approx(-sum(logps) / 15, rel=2e-3)


def loss_in(folder):
    return json.loads(Path(folder, "metrics.json").read_text())["metrics"]["loss"]


def test_a_training_config_scores_a_qlora_on_its_quantized_base(monkeypatch):
    modules = pytest.importorskip("bitsandbytes").nn.modules
    monkeypatch.setattr(modules, "has_avx512bf16", lambda: False)  # that kernel takes no layer as small as these
    adapter()
    quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    base = AutoModelForCausalLM.from_pretrained("base", quantization_config=quantization)
    base.save_pretrained("quantized"), load()[1].save_pretrained("quantized")
    Path("run.yaml").write_text("dataset_name: data/rows.jsonl\nload_in_4bit: true\nmax_tokens_per_pass: auto\n")
    assert (
        run("evaluate --output_dir a", "quantized") == run("evaluate --config run.yaml --output_dir b", "adapter") == 0
    )
    assert loss_in("a") == loss_of(base)
    assert loss_in("b") == loss_of(PeftModel.from_pretrained(base, "adapter"))


def test_a_budget_on_a_model_that_cannot_share():
    options = {"layer_types": ("conv", "full_attention")}
    assert run("evaluate --output_dir a --max_tokens_per_pass 50", checkpoint("lfm2", **options)) == 0
    assert loss_in("a") == loss_of(load("lfm2", **options)[0])
