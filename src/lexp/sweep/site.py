"""Where cells run. As it stands: on this machine, and on any nodes that have joined it."""

from lexp.spec.job import Job
from lexp.spec.machine import Device, choose_device
from lexp.spec.schema import Spec
from lexp.sweep.baseline import provide_baseline
from lexp.sweep.cell import Cell
from lexp.sweep.processes.supervise import Attempt, Supervision
from lexp.sweep.processes.workers import Workers
from lexp.sweep.screen.display import Display
from lexp.sweep.slots import Slot, free_slot, slot_count


class Site:
    has_queue = False
    """Whether cells are handed to a scheduler. If not, they start at once and in order."""

    def __init__(self, workers: Workers, display: Display) -> None:
        self.workers, self._display = workers, display
        self._slots: dict[Cell, Slot] = {}

    def device_for(self, spec: Spec) -> Device:
        device = choose_device(spec.hardware, self.workers.machine)
        device = device.model_copy(update={"nodes": 1 + len(self.workers.others)})
        return device.shared_by(spec.devices * self._at_once(spec, device))

    def reserve(self, cell: Cell) -> bool:
        """Whether the cell can start now. If so, `release` must follow."""
        at_once = self._at_once(cell.spec, cell.device)
        if len(self._slots) >= min(self._at_once(other.spec, other.device) for other in (cell, *self._slots)):
            return False
        slot = free_slot(cell.device, at_once) if at_once > 1 else Slot()
        if slot is None:
            if not self._slots:
                self._display.say("Every device is in use; waiting for a free one.")
            return False
        self._slots[cell] = slot
        return True

    def release(self, cell: Cell) -> None:
        if cell in self._slots:
            self._slots.pop(cell).held.close()

    def start(self, cell: Cell, job: Job) -> Attempt:
        slot = self._slots[cell]
        job = job.model_copy(update={"cores": slot.cores})
        provide_baseline(job, self.workers, self._display.scoring_untrained, self._display.warn, slot.env)
        return Supervision(job, self.workers, slot.env)

    def wait(self) -> None:
        """For a moment, or until something ends."""
        self.workers.listen()

    def close(self) -> None:
        pass

    @staticmethod
    def _at_once(spec: Spec, device: Device) -> int:
        """A cell with several ranks has the machine to itself."""
        return slot_count(device, spec.side_by_side) if spec.ranks == 1 else 1
