from types import SimpleNamespace

import torch
from torch import nn

import rota_runtime as rota
from rota_runtime import progress
from rota_runtime.gang import Gang


def test_the_speed_counts_the_wait_for_slower_processes(tmp_path, monkeypatch):
    """On a GPU a step only queues work, and the first wait for the others is that for their reports."""
    waited, exchange = [], Gang.exchange

    def slow_exchange(gang, row):
        result = exchange(gang, row)
        return lambda: waited.append(4.0) or result()

    monkeypatch.setattr(Gang, "exchange", slow_exchange)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: sum(waited)))
    model = nn.Linear(2, 1)
    job = rota.Job(model, 4, checkpoint_dir=tmp_path)
    for batch in job.batches(torch.ones(8, 2), 5, torch.optim.SGD(model.parameters())):
        job.backward(lambda model, rows: model(rows).mean(), batch)
    served = {sample.name: sample.value for family in job._loop.run.progress.collect() for sample in family.samples}
    assert served["rota_steps_per_second"] == 0.25
