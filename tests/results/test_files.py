import pytest

from lexp.results import atomic, lines


def test_a_write_that_fails_leaves_the_earlier_content(tmp_path):
    atomic.write_text(tmp_path / "result.json", "earlier")

    def fail():
        with atomic.replacing(tmp_path / "result.json") as scratch:
            scratch.write_text("half")
            raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"):
        fail()
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"result.json": "earlier"}


def test_a_folder_is_replaced_whole(tmp_path):
    for name in ("old", "new"):
        with atomic.replacing(tmp_path / "weights") as scratch:
            scratch.mkdir()
            (scratch / name).touch()
    assert [str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*")] == ["weights", "weights/new"]


def test_a_tail_waits_for_whole_lines_and_notices_a_rewritten_file(tmp_path):
    file = tmp_path / "metrics.jsonl"
    tail = lines.Tail(file)
    file.write_text('{"step": 1}\n{"step"')
    assert tail.new_lines() == [{"step": 1}]
    with file.open("a") as stream:
        stream.write(": 2}\n")
    assert tail.new_lines() == [{"step": 2}]
    lines.cut_after(file, 1)
    lines.append(file, {"step": 2, "loss": float("nan")})
    assert tail.new_lines() == [{"step": 1}, {"step": 2, "loss": None}]
