import pytest

from trl.cli import main


def test_the_command_exits_as_its_script_did(capfd, tmp_path):
    with pytest.raises(SystemExit) as stopped:
        main(["sft", "--output_dir", str(tmp_path), "--bf16", "false"])  # the script finds that there is no dataset
    assert stopped.value.code == 1
    assert "dataset_name" in capfd.readouterr().err
