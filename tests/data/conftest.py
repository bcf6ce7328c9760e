import pytest

from gatewise.data.options import ReadOptions
from gatewise.data.series.reading import read_series


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")

    def save(content, name="data.csv"):
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return folder / name

    return save


@pytest.fixture
def read(saved):
    """The series in a text, read as in training or for a model that was `trained` on other series."""

    def read(text, trained=None, **options):
        return read_series(saved(text, "a.csv"), ReadOptions(**options), trained.layout if trained else {})

    return read
