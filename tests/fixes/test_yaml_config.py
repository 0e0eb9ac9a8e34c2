import pytest

from trl import SFTConfig, TrlParser


def parse(tmp_path, text):
    (tmp_path / "run.yaml").write_text(f"bf16: false\n{text}")
    return TrlParser(SFTConfig).parse_args_and_config(["--config", str(tmp_path / "run.yaml")])[0]


def test_values_mean_what_they_say(tmp_path):
    args = parse(tmp_path, "eval_strategy: no\nrun_name: 1e-4\nlr_scheduler_kwargs: {min_lr: 1e-6, name: '1e-6'}")
    assert (args.eval_strategy, args.run_name) == ("no", "1e-4")
    assert args.lr_scheduler_kwargs == {"min_lr": 1e-6, "name": "1e-6"}


@pytest.mark.parametrize(
    "text", ["max_length: 1024\nmax_length: 512", "dataset_kwargs: {max_length: 1, max_length: 2}"]
)
def test_a_repeated_key_is_refused(tmp_path, text):
    with pytest.raises(ValueError, match="`max_length` twice"):
        parse(tmp_path, text)
