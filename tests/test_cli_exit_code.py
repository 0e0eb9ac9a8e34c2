import pytest

from trl.cli import main


def test_the_command_exits_as_its_script_did(capfd):
    with pytest.raises(SystemExit) as stopped:
        main(["sft", "--max_steps", "many"])
    assert stopped.value.code == 2  # argparse's
    assert "invalid int value" in capfd.readouterr().err
