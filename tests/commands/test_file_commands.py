import json

import pytest
from datasets import Dataset
from transformers import AutoModelForCausalLM

from tests.support.data_files import JSONL, ROWS, table
from tests.support.pictures import png
from tests.support.tiny_checkpoints import EOS, assistant, checkpoint, image, load, text_logp, user
from trl.cli import main
from trl.scripts import dpo, grpo, sft


def run(script, tmp_path, *args):
    common = [
        "--output_dir",
        str(tmp_path / "out"),
        "--use_cpu",
        "--bf16",
        "false",
        "--report_to",
        "none",
        "--max_steps",
        "1",
    ]
    script.main(*script.make_parser().parse_args_and_config([*common, "--logging_steps", "1", *args]))
    return json.loads((tmp_path / "out/checkpoint-1/trainer_state.json").read_text())["log_history"]


@pytest.mark.parametrize("streaming", ["false", "true"])
def test_sft_trains_and_evaluates_on_files(write, tmp_path, streaming):
    files = ["--dataset_name", write("a.csv", table()), "--dataset_eval_file", write("b.jsonl", JSONL)]
    logs = run(
        sft,
        tmp_path,
        "--model_name_or_path",
        checkpoint(),
        "--dataset_streaming",
        streaming,
        "--eval_strategy",
        "steps",
        *files,
    )
    initial, tokenizer = load()
    for actual, model in [
        (logs[0]["loss"], initial),
        (logs[1]["eval_loss"], AutoModelForCausalLM.from_pretrained(tmp_path / "out")),
    ]:
        total = sum(text_logp(model, tokenizer, row["prompt"], row["completion"] + EOS) for row in ROWS)
        assert actual == pytest.approx(-total / sum(len(row["completion"]) + 1 for row in ROWS), abs=1e-3)


def test_dpo_trains_on_a_file(write, tmp_path):
    logs = run(
        dpo,
        tmp_path,
        "--model_name_or_path",
        checkpoint(),
        "--dataset_name",
        write("a.csv", "Prompt;Chosen;Rejected\n6*7=;42;None\n"),
    )
    assert logs[0]["logps/chosen"] == pytest.approx(text_logp(*load(), "6*7=", f"42{EOS}"), abs=1e-3)


def test_a_bad_file_stops_the_script_before_the_model_loads(write, tmp_path):
    with pytest.raises(SystemExit, match="a.csv, line 1: .*expected prompt, chosen, rejected"):
        run(dpo, tmp_path, "--model_name_or_path", "no-such-model", "--dataset_name", write("a.csv", table()))


def test_the_command_exits_with_the_message_alone(write, capfd):
    with pytest.raises(SystemExit) as stopped:
        main(["sft", "--use_cpu", "--model_name_or_path", checkpoint(), "--dataset_name", write("a.jsonl", "{")])
    error = capfd.readouterr().err
    assert stopped.value.code == 1 and "a.jsonl, line 1" in error and "Traceback" not in error


def test_verls_parquet_and_a_reward_in_a_file(tmp_path):
    row = {"prompt": user("<image>What?"), "images": [png(image())], "reward_model": {"ground_truth": "7"}}
    Dataset.from_list([row, row | {"prompt": user("<image>Why?") + assistant("So.") + user("And?")}]).to_parquet(
        tmp_path / "a.parquet"
    )
    (tmp_path / "mine.py").write_text(
        "def truth(prompts, reward_model, **_):\n"
        "    assert all(prompt[0]['content'][0]['type'] == 'image' for prompt in prompts)\n"
        "    return [float(item['ground_truth']) for item in reward_model]\n"
    )
    config = load("qwen2_vl")[0].config
    flags = f"--model_name_or_path {checkpoint('qwen2_vl')} --dataset_name {tmp_path}/a.parquet --output_dir {tmp_path}/out"
    flags += (
        f" --reward_funcs {tmp_path}/mine.py:truth --max_steps 1 --num_generations 2 --per_device_train_batch_size 4"
    )
    flags += f' --max_completion_length 2 --generation_kwargs {{"suppress_tokens":[{config.image_token_id},{config.video_token_id}]}}'
    grpo.main(
        *grpo.make_parser().parse_args_and_config(f"{flags} --bf16 false --report_to none --logging_steps 1".split())
    )
    state = json.loads((tmp_path / "out/checkpoint-1/trainer_state.json").read_text())
    assert state["log_history"][0]["reward"] == 7
