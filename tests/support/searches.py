"""Compare what two searches decided."""

import pytest


def assert_same_search(project, reference):
    """Cells with another `clip` are left out: a hopeless one goes on if its timing is too noisy to judge."""
    found, expected = (
        {
            (spec["lr"], spec["seed"]): cell
            for cell in project.cells(folder)
            if (spec := cell.result["spec"])["clip"] == 1
        }
        for folder in ("multirun", reference)
    )
    assert found.keys() == expected.keys()
    assert {cell.result["status"] for cell in expected.values()} == {"ok", "pruned"}
    for key, cell in found.items():
        assert cell.result["status"] == expected[key].result["status"]
        # The last cell left is not paused again.
        for pause, other in zip(cell.result["pauses"], expected[key].result["pauses"], strict=False):
            assert (pause["step"], pause["eval_loss"]) == pytest.approx((other["step"], other["eval_loss"]), rel=1e-4)
        assert cell.series("loss") == pytest.approx(expected[key].series("loss"), rel=1e-4)
