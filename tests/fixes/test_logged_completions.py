import pytest

from trl.trainer.utils import print_prompt_completions_sample


pytest.importorskip("rich")


@pytest.mark.parametrize("completion", ["a\x1b[2Jb", [{"role": "assistant", "content": "a\x1b[2Jb"}]])
def test_an_escape_sequence_stays_text(completion, capsys):
    print_prompt_completions_sample(["?"], [completion], {}, None, 1)
    output = capsys.readouterr().out
    assert "a\\x1b[2Jb" in output and "\x1b[2J" not in output
