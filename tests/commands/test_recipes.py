"""A recipe that was written for an older release is taken, or all that is wrong with it is named at once."""

import pytest

from tests.support.tiny_checkpoints import checkpoint
from trl.cli import main
from trl.fork.commands.slips import refuse_slips
from trl.scripts import rloo, sft


@pytest.fixture
def recipe(tmp_path):
    def write(text):
        (tmp_path / "recipe.yaml").write_text(f"model_name_or_path: {checkpoint()}\n{text}")
        return ["--config", str(tmp_path / "recipe.yaml")]

    return write


def test_one_launch_names_every_wrong_key(recipe, caplog):
    text = "torch_dtype: float32\noverwrite_output_dir: true\nmax_prompt_length: 512\nhub_model_revision: main\n"
    text += "dataset_mixture: {seed: 0}\nmax_lenght: 9\nmax_answer_length: -1\ntf32: true\n"
    with pytest.raises(SystemExit) as stopped:
        main(["dpo", *recipe(text), "--evaluate_now"])
    lines = dict(line.split(" ", 2)[1:] for line in stopped.value.code.splitlines())
    assert lines.pop("--max_lenght").endswith("Did you mean --max_length?")
    gone = ["--max_prompt_length", "--hub_model_revision", "--dataset_mixture", "--max_answer_length"]
    assert list(lines) == [*gone, "--evaluate_now"]
    assert all("It may have been removed" in line for line in lines.values())
    assert "`torch_dtype` is now called `dtype`" in caplog.text


def test_a_renamed_key_or_flag_is_taken(recipe):
    flags = [
        *recipe("torch_dtype: bfloat16\nwarmup_ratio: 0.1\nbf16: false\nevaluation_strategy: no"),
        "--max_seq_length",
        "7",
    ]
    refuse_slips(sft.make_parser(), flags)
    _, args, model, _ = sft.make_parser().parse_args_and_config(flags)
    assert (model.dtype, args.get_warmup_steps(50), args.max_length, args.eval_strategy) == ("bfloat16", 5, 7, "no")
    assert rloo.make_parser().parse_args_and_config(recipe("rloo_k: 4\nbf16: false"))[1].num_generations == 4
    with pytest.raises(SystemExit, match="both `max_length` and its older name"):
        refuse_slips(sft.make_parser(), recipe("max_length: 8\nmax_seq_length: 4"))


def test_the_help_opens_with_what_most_runs_need(capsys):
    with pytest.raises(SystemExit):
        main(["sft", "--help"])
    opening, _, rest = capsys.readouterr().out.partition("All the options:")
    assert len(opening.splitlines()) < 32 and "--reward_funcs" not in opening and "--adam_beta1" in rest
    assert all(flag in opening for flag in ("--config", "--accelerate_config", "--nproc_per_node", "--use_peft"))
