"""The peer: Transformers' Trainer on padded batches, as its documentation sets it up. Prints one JSON line."""

import argparse
import json
import resource
import tempfile
import time
from itertools import islice
from pathlib import Path
from typing import Any

import psutil
import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)


class StepClock(TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.ends.append(time.perf_counter())


def tokenise(file: Path, rows: int, tokenizer: Any) -> list[dict[str, list[int]]]:
    examples = []
    with file.open(encoding="utf-8") as lines:
        for row in map(json.loads, islice(lines, rows)):
            encoded = tokenizer(row["question"] + row["answer"], return_offsets_mapping=True)
            in_answer = [end > len(row["question"]) for _, end in encoded.offset_mapping]
            labels = [token if trained else -100 for token, trained in zip(encoded.input_ids, in_answer, strict=True)]
            eos = [tokenizer.eos_token_id]
            examples.append({"input_ids": encoded.input_ids + eos, "labels": labels + eos})
    return examples


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("file", type=Path)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--batch", type=int, required=True)
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.eos_token
    examples = tokenise(options.file, options.steps * options.batch, tokenizer)
    baseline = psutil.Process().memory_info().rss
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    set_seed(0)
    model = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"))

    clock = StepClock()
    with tempfile.TemporaryDirectory() as scratch:
        arguments = TrainingArguments(
            output_dir=scratch,
            per_device_train_batch_size=options.batch,
            max_steps=options.steps,
            learning_rate=2e-4,
            weight_decay=0.01,
            lr_scheduler_type="constant",
            train_sampling_strategy="sequential",
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = Trainer(model, arguments, DataCollatorForSeq2Seq(tokenizer), examples, callbacks=[clock])
        trainer.train()

    timed_tokens = sum(len(example["input_ids"]) for example in examples[options.batch :])
    measured = {
        "tokens_per_sec": timed_tokens / (clock.ends[-1] - clock.ends[0]),
        "resident_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - baseline,
        "losses": [entry["loss"] for entry in trainer.state.log_history if "loss" in entry],
    }
    print(json.dumps(measured))


if __name__ == "__main__":
    main()
