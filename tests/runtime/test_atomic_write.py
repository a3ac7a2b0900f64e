import errno

import pytest

from coview.runtime.atomic import write_atomically


def test_failed_write_keeps_the_existing_file(tmp_path):
    target = tmp_path / "result"
    target.write_text("original")
    with pytest.raises(OSError, match=r"disk is full.*result"), write_atomically(target) as temporary_path:
        temporary_path.write_text("partial")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("result", "original")]
