"""How the results in tests/stored were made. A cell's identity includes its device, so that has a fixed name."""

import json

from lexp.devices.machine import Device, Machine

MACHINE = Machine(devices=[Device(kind="cpu", name="Any CPU", native_bf16=False, threads=1)], versions={})
SIZE = ["hidden_size=8", "intermediate_size=16", "num_hidden_layers=1", "num_attention_heads=2"]
COMMAND = "model=tiny method=full lr=1e-2 steps=6 eval_every=2 data.eval_size=4 scorer=exact_match " + " ".join(
    f"model.architecture.{size}" for size in SIZE
)
CHECKPOINTED = {
    "lora": "method=lora",
    "adamw_bf16": "precision=bf16 optimizer=adamw_bf16",
    "fsdp": "devices=2 strategy=fsdp",
    "deepspeed_z2": "devices=2 strategy=deepspeed_z2",
    "deepspeed_z3": "devices=2 strategy=deepspeed_z3",
    "pipeline": "devices=2 pp=2 batch=2 model.architecture.num_hidden_layers=2",
    "muon": "optimizer=muon schedule=wsd",
    "dpo": "method=lora task=dpo data.path=pairs.jsonl scorer=none lr=1e-3",
    "kto": "method=lora task=kto data.path=pairs.jsonl scorer=none lr=1e-3",
    "classify": "task=classify data.path=labelled.jsonl scorer=auto",
}
RACE = f"-m {COMMAND} steps=16 lr=1e-5,1e-2 eval_every=null scorer=none output_dir=race search=race"

# A logger is no part of a cell's identity.
STOP = "loggers.stop._target_=stopper.Stopper loggers.stop.save_dir=csv"
STOPPER = """
import os, signal
from lightning.pytorch.loggers import CSVLogger

class Stopper(CSVLogger):
    def log_metrics(self, metrics, step=None):
        if step == 3:
            os.kill(os.getpid(), signal.SIGTERM)
"""


def write_inputs(project):
    """Never change these: their content is a part of the stored cells' identities."""
    project.write("stopper.py", STOPPER)
    rows = {
        "pairs.jsonl": [{"prompt": f"{n}?", "chosen": f"{n}, please.", "rejected": "No."} for n in range(24)],
        "labelled.jsonl": [{"text": f"Number {n}", "label": ("even", "odd")[n % 2]} for n in range(24)],
    }
    for name, lines in rows.items():
        project.write(name, "".join(json.dumps(line) + "\n" for line in lines))


def checkpointed(name):
    settings = CHECKPOINTED[name]
    command = COMMAND.replace(" method=full", "") if "method=" in settings else COMMAND
    return f"{command} {settings} output_dir={name}"
