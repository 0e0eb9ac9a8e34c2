import pytest

from trl.cli import main


MODEL = "trl-internal-testing/tiny-LlamaForCausalLM-3.2"


def test_the_command_exits_as_its_script_did(capfd, tmp_path):
    with pytest.raises(SystemExit) as stopped:
        # The script finds that there is no dataset
        main(["sft", "--model_name_or_path", MODEL, "--output_dir", str(tmp_path), "--bf16", "false"])
    assert stopped.value.code == 1
    assert "dataset_name" in capfd.readouterr().err
