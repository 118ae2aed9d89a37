"""What a search did with a cell, as the columns of an export."""

from lexp.results.record import Pause, Result

SEARCH_COLUMNS = ("lr_auto", "only_timed", "undecided", "stopped_at_step", "stopped_eval_loss")


def stop_of(result: Result) -> Pause | None:
    """The pause at which a pruned cell stopped."""
    return result.pauses[-1] if result.status == "pruned" and result.pauses else None


def search_columns(result: Result) -> dict[str, float | None]:
    """The values of `SEARCH_COLUMNS`. A cell that was only timed also has its `lr` blanked."""
    stop, is_timed = stop_of(result), result.timed_for is not None
    values = result.lr_auto, is_timed, result.undecided, stop.step if stop else None, stop.eval_loss if stop else None
    return dict(zip(SEARCH_COLUMNS, values, strict=True)) | ({"lr": None} if is_timed else {})
