"""The probe's accuracy against memory measured on an H100, and its cost on a model of a billion parameters."""

import csv
import importlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks import harness
from rota_runtime.probe.runs import probe

TIMEOUT_SECONDS = 600

MEASURED_WORKLOAD = """
import sys
folder, name, micro_batch, precision, checkpointing = sys.argv[1:]
sys.path.insert(0, folder)
import torch, workloads

model = workloads.build(name, "cuda")
if checkpointing == "True":
    model.gradient_checkpointing_enable()
optimizer = torch.optim.AdamW(model.parameters())
inputs = workloads.batch(name, int(micro_batch), "cuda")
for _ in range(7):
    workloads.step(model, optimizer, inputs, precision, "cuda")
"""

# Built on the host and then moved, with a DataLoader and a printed loss: the costly way for the probe.
BILLION_PARAMETERS = """
import torch, transformers

config = transformers.LlamaConfig(
    hidden_size=2048, intermediate_size=5632, num_hidden_layers=22, num_attention_heads=32, num_key_value_heads=4
)
model = transformers.LlamaForCausalLM(config).cuda()
assert model.num_parameters() > 10**9
optimizer = torch.optim.AdamW(model.parameters())
for ids in torch.utils.data.DataLoader(torch.randint(0, 32000, (64, 2048)), batch_size=4):
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(input_ids=ids.cuda(), labels=ids.cuda()).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(loss.item())
"""


def compare(script: Path, folder: Path, row: dict[str, str]) -> dict[str, Any]:
    settings = {name: row[name] for name in ("model", "micro_batch", "precision", "checkpointing")}
    result = probe(script, [str(folder), *settings.values()], TIMEOUT_SECONDS)
    return {
        **settings,
        "peakMiB": result["peakMiB"],
        "peakError": result["peakMiB"] / int(row["peak_allocated_mib"]) - 1,
        "reserveMiB": result["reserveMiB"],
        "reserveRatio": result["reserveMiB"] / int(row["device_used_mib"]),
    }


def cost(script: Path) -> dict[str, float]:
    """Of the whole command, imports included."""
    started = time.perf_counter()
    command = [sys.executable, "-m", "rota_runtime.probe", str(script)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout is not None
        last_line = process.stdout.read().splitlines()[-1]
        usage = os.wait4(process.pid, 0)[2]
    return {
        "billionPeakMiB": json.loads(last_line)["peakMiB"],
        "billionSeconds": time.perf_counter() - started,
        "billionCpuSeconds": usage.ru_utime + usage.ru_stime,
        "billionResidentMiB": usage.ru_maxrss / 1024,
    }


def measure(data: Path) -> dict[str, Any]:
    folder = (data / "h100").resolve()
    with tempfile.TemporaryDirectory() as scratch, (folder / "memory.csv").open(newline="") as table:
        script = Path(scratch, "train.py")
        script.write_text(BILLION_PARAMETERS)
        billion = cost(script)
        script.write_text(MEASURED_WORKLOAD)
        importlib.import_module("transformers.modeling_utils")  # once, and not in every row's process
        rows = [compare(script, folder, row) for row in csv.DictReader(table)]
    errors, ratios = [abs(row["peakError"]) for row in rows], [row["reserveRatio"] for row in rows]
    summary = {
        "rows": len(rows),
        "medianPeakError": statistics.median(errors),
        "maxPeakError": max(errors),
        "underReserved": sum(ratio < 1 for ratio in ratios),
        "minReserveRatio": min(ratios),
        "medianReserveRatio": statistics.median(ratios),
        "maxReserveRatio": max(ratios),
        **billion,
    }
    harness.table("The probe against an H100", rows)
    harness.table("Summary", [{"figure": name, "value": value} for name, value in summary.items()])
    return summary


if __name__ == "__main__":
    harness.run(measure, __doc__)
