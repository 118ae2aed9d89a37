"""Lightning callbacks that log memory, throughput, FLOPs and power at every optimizer step, in any Trainer."""

from lexp.callbacks.flops import FlopsMonitor
from lexp.callbacks.memory import MemoryMonitor
from lexp.callbacks.power import PowerMonitor
from lexp.callbacks.throughput import ThroughputMonitor
from lexp.callbacks.workload import Workload

__all__ = ["FlopsMonitor", "MemoryMonitor", "PowerMonitor", "ThroughputMonitor", "Workload"]
