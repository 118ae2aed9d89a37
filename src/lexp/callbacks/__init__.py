"""Lightning callbacks that log memory, throughput and FLOPs at every optimizer step, in any Trainer."""

from lexp.callbacks.flops import FlopsMonitor
from lexp.callbacks.memory import MemoryMonitor
from lexp.callbacks.throughput import ThroughputMonitor
from lexp.callbacks.workload import Workload

__all__ = ["FlopsMonitor", "MemoryMonitor", "ThroughputMonitor", "Workload"]
