"""Which samples a step trains on, and loading this process's part of them.

The order is one endless stream of epochs that depends on the seed alone. Step s takes positions s * batch to
(s + 1) * batch of it, whatever the size and plan, so the step number is all that a resume needs.
"""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from rota_runtime.errors import RotaError
from rota_runtime.stopping import leave_process_group

Collate = Callable[[list[Any]], Any]


@dataclass(frozen=True)
class Order:
    samples: int
    global_batch: int
    seed: int
    shuffle: bool

    def indices(self, step: int, part: range) -> list[int]:
        """The dataset's indices at positions `part` of a step's global batch."""
        position, end = (step * self.global_batch + offset for offset in (part.start, part.stop))
        found: list[int] = []
        while position < end:
            epoch, first = divmod(position, self.samples)
            last = min(self.samples, first + end - position)
            found += (
                _shuffled(self.samples, self.seed, epoch)[first:last].tolist() if self.shuffle else range(first, last)
            )
            position += last - first
        return found


@lru_cache(maxsize=1)
def _shuffled(samples: int, seed: int, epoch: int) -> npt.NDArray[np.int64]:
    # NumPy has frozen RandomState's stream, so a checkpoint means the same order in every release.
    return np.random.RandomState([*divmod(seed, 2**32), epoch]).permutation(samples)


def count_samples(dataset: object) -> int:
    if isinstance(dataset, IterableDataset | DataLoader) or not (
        isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")
    ):
        raise RotaError(
            f"keeping the sample order needs a dataset with a length and indexing, not a {type(dataset).__name__}"
        )
    if not len(dataset):
        raise RotaError("the dataset is empty")
    return len(dataset)


def even_sizes(total: int, parts: int) -> list[int]:
    return [total // parts + (part < total % parts) for part in range(parts)]


def part_of(sizes: Sequence[int], index: int) -> range:
    start = sum(sizes[:index])
    return range(start, start + sizes[index])


def reseed(*key: int) -> None:
    """Seed Python, NumPy and torch's CPU generator, so that randomness follows the step and not the restarts."""
    seed = hash(key) % 2**32
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


class Batches(Dataset[Any]):
    """The dataset, indexed by whole batches: (a key for the random state, the samples' indices)."""

    def __init__(self, dataset: Any, collate: Collate) -> None:
        self._dataset = dataset
        self._collate = collate

    def __getitem__(self, request: tuple[tuple[int, ...], list[int]]) -> Any:
        key, indices = request
        reseed(*key)  # The processes of one replica must draw the same augmentations.
        several = getattr(self._dataset, "__getitems__", None)
        return self._collate(several(indices) if several else [self._dataset[index] for index in indices])


@dataclass(frozen=True)
class Loader:
    batches: Batches
    workers: int
    pin_memory: bool

    def steps(self, order: Order, steps: range, part: range) -> Iterator[Any]:
        """One batch for each step. A change of part needs a new iterator."""
        return self.load(((order.seed, step, part.start, 0), order.indices(step, part)) for step in steps)

    def load(self, requests: Iterable[tuple[tuple[int, ...], list[int]]]) -> Iterator[Any]:
        if not self.workers:
            return map(self.batches.__getitem__, requests)
        loader = DataLoader(
            self.batches,
            batch_size=None,
            sampler=requests,
            num_workers=self.workers,
            collate_fn=_unchanged,
            pin_memory=self.pin_memory,
            worker_init_fn=leave_process_group,
        )
        return iter(loader)


def _unchanged(batch: Any) -> Any:
    return batch
