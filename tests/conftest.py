import datasets
import pytest


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a data file, which no other test has cached."""
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")

    def write(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(tmp_path / name)

    return write
