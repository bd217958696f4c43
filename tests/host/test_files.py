"""The one atomic writer."""

import pytest

from llamaaddon._host.files import replacing


@pytest.mark.parametrize("name", ["file", "é" * 127])
def test_a_file_is_replaced_through_a_link_and_keeps_its_permissions(tmp_path, name):
    target, link = tmp_path / name, tmp_path / "link"
    target.write_text("old")
    target.chmod(0o440)
    link.symlink_to(target)
    with replacing(link) as partial:
        partial.write_text("new")
        assert target.read_text() == "old"
    assert (link.is_symlink(), target.read_text(), target.stat().st_mode & 0o777) == (True, "new", 0o440)
    assert set(tmp_path.iterdir()) == {target, link}


def test_an_error_names_the_file_that_it_is_about(tmp_path):
    with pytest.raises(FileNotFoundError) as failure, replacing(tmp_path / "missing/file"):
        pass
    assert failure.value.filename == str(tmp_path / "missing/file")
    with pytest.raises(FileNotFoundError) as failure, replacing(tmp_path / "file") as partial:
        partial.write_bytes((tmp_path / "source").read_bytes())
    assert (failure.value.filename, list(tmp_path.iterdir())) == (str(tmp_path / "source"), [])
