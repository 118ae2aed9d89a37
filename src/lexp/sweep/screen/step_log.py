"""The lines that `log_every` asks for."""

from collections.abc import Iterator
from statistics import fmean

from lexp.results.folder import CellFolder
from lexp.results.lines import Line, Tail
from lexp.results.units import show_bytes

_MEMORY = {"memory_in_use_bytes": "in use", "memory_peak_bytes": "peak", "memory_total_bytes": "total"}


class StepLog:
    def __init__(self, folder: CellFolder, every: int) -> None:
        self._tail, self._every = Tail(folder.steps_file), every
        self._losses: dict[int, float] = {}

    def new_lines(self) -> Iterator[str]:
        """Each has the mean loss of the steps since the one before."""
        for line in self._tail.new_lines():
            self._losses[line["step"]] = line["loss"]
            if line["step"] % self._every == 0:
                yield _shown(line, fmean(self._losses.values()))
                self._losses.clear()


def _shown(line: Line, loss: float) -> str:
    parts = [f"step {line['step']}", f"epoch {line['epoch']:.2f}", f"loss {loss:.4f}", f"lr {line['lr']:.3g}"]
    parts += [f"gradient norm {line['grad_norm']:.3g}"] if line.get("grad_norm") is not None else []
    return ", ".join(parts + [f"{show_bytes(line[key])} {name}" for key, name in _MEMORY.items() if line.get(key)])
