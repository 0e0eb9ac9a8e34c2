from scripts.upstream_tests import compare


TESTS = """
import package

def test_both(): assert package.NAME
def test_neither(): assert not package.NAME
def test_broken(): assert package.NAME == "stock", "it broke"
def test_meant(): assert package.NAME == "stock"
"""


def test_only_what_passes_on_stock_alone_is_reported(tmp_path, capsys):
    (tmp_path / "test_it.py").write_text(TESTS)
    (tmp_path / "test_import.py").write_text("from stock_only import NAME\ndef test_name(): assert NAME")
    for side in ("fork", "stock"):
        (tmp_path / side).mkdir()
        (tmp_path / side / "package.py").write_text(f"NAME = {side!r}")
    (tmp_path / "stock/stock_only.py").write_text("NAME = 1")
    assert compare(tmp_path, tmp_path / "fork", tmp_path / "stock", ["*.test_mea*"], []) == 2
    output = capsys.readouterr().out
    assert "test_it.test_broken\n    AssertionError: it broke" in output and "test_import.test_name" in output
    assert "test_neither" not in output and "3 pass only on stock trl, 1 of them by intent" in output
