import json
import resource
import signal

import pytest

from orarl.training.group_log import append, rewind


def lines(*steps):
    return "".join(json.dumps({"step": step}) + "\n" for step in steps)


@pytest.mark.parametrize(
    ("log", "step", "kept"),
    [
        (lines(0, 1, 2, 2, 3), 2, lines(0, 1, 2, 2)),
        (lines(0, 1), -1, ""),
        (lines(1) + '{"step": 2}', 2, lines(1)),
        (lines(1) + '{"st' + lines(2, 3, 4), 3, lines(1) + '{"st' + lines(2, 3)),
    ],
    ids=["a resume", "a new run", "an unfinished line", "a damaged line"],
)
def test_only_the_steps_that_run_again_are_removed(tmp_path, log, step, kept):
    (path := tmp_path / "log").write_text(log)
    rewind(path, step)
    assert path.read_text() == kept


def test_a_full_disk_leaves_no_half_line(tmp_path):
    append(path := tmp_path / "log", "first")
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (9, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            append(path, "second")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    append(path, "third")
    assert path.read_text() == "first\nthird\n"
