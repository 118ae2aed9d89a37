import io
import json
import signal
import sys

import pytest

from lexp.cli.main import main


def test_preview_shows_what_is_trained_and_what_is_lost(project):
    rows = [{"prompt": f"[red]{n}\x1b[0m ${{x}}", "completion": "é" * n} for n in (1, 2, 3, 40)]
    project.write("rows.jsonl", "\n".join(map(json.dumps, rows)))
    project.write("held.jsonl", json.dumps(rows[0]))
    out = project.succeed("preview model=tiny data.path=rows.jsonl data.eval_path=held.jsonl seq_len=32 -n 2").out
    assert "rows.jsonl line 2: 20 tokens, 5 trained\n[red]2\\x1b[0m ${x}⟦éé<|eos|>⟧\n" in out
    assert "line 3" not in out
    assert " ".join(out.partition("\ntraining")[2].split()[:8]) == "4 92 31 18 21 39 86 97"
    assert "1 training row is cut to seq_len=32 (rows.jsonl line 4)" in out
    assert "1 held-out row is also in the training data" in out
    assert not (project.path / "multirun").exists()


def test_a_broken_row_deep_in_a_file_stops_a_sweep_before_any_cell(project):
    project.write("rows.jsonl", '{"q": "a", "a": "b"}\n' * 2500 + "{oops}\n")
    assert "rows.jsonl, line 2501: not valid JSON" in project.refuse("-m model=tiny data.path=rows.jsonl batch=1,2")


def test_a_terminal_that_lacks_a_character_gets_its_escape(tmp_path, monkeypatch):
    (rows := tmp_path / "rows.csv").write_text("q,a\nWhere,Łódź\nWhere else,Łódź\n", encoding="utf-8")
    monkeypatch.setattr(sys, "argv", ["lexp", "preview", "model=tiny", f"data.path={rows}"])
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(terminal := io.BytesIO(), "ascii", write_through=True))
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    with pytest.raises(SystemExit, match=r"^0$"):
        main()
    assert rb"\u0141\xf3d\u017a" in terminal.getvalue()


def test_a_new_token_that_no_example_has_is_named(project):
    project.write("rows.jsonl", '{"prompt": "<go>", "completion": "a"}\n' * 20)
    out = project.succeed("preview model=tiny data.path=rows.jsonl \"model.new_tokens=['<go>','<og>']\"").out
    assert "none of the training examples has <og>." in out
