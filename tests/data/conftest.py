import pytest


@pytest.fixture(scope="package")
def save(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")

    def save(text, name="table.csv", encoding="utf-8"):
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode(encoding))
        return folder / name

    return save
