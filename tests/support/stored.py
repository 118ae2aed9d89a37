"""How the results in tests/stored were made. A cell's identity includes its device, so that has a fixed name."""

from lexp.spec.machine import Device, Machine

MACHINE = Machine(devices=[Device(kind="cpu", name="Any CPU", native_bf16=False, threads=1)], versions={})
SIZE = ["hidden_size=8", "intermediate_size=16", "num_hidden_layers=1", "num_attention_heads=2"]
COMMAND = "model=tiny method=full lr=1e-2 steps=6 eval_every=2 data.eval_size=4 scorer=exact_match " + " ".join(
    f"model.architecture.{size}" for size in SIZE
)
