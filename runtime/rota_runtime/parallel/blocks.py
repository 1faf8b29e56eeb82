"""A model's repeated blocks: the units that are recomputed, sharded and dealt out to pipeline stages."""

from collections import Counter

from torch import nn
from torch.distributed._composable import checkpoint

from rota_runtime.errors import RotaError

Stack = nn.ModuleList | nn.Sequential


def find_stacks(model: nn.Module) -> list[Stack]:
    """The outermost lists of two or more modules of one class, such as a transformer's layers."""
    if isinstance(model, Stack) and len(model) > 1 and len({type(block) for block in model}) == 1:
        return [model] if next(model.parameters(), None) is not None else []
    return [stack for child in model.children() for stack in find_stacks(child)]


def tied_parameters(model: nn.Module) -> set[int]:
    """The ids of the parameters that the model reaches by more than one name."""
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    return {parameter for parameter, count in uses.items() if count > 1}


def has_batch_statistics(model: nn.Module) -> bool:
    return any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in model.modules())


def disable_cache(model: nn.Module) -> None:
    """A Hugging Face model's key-value cache expects every layer to run exactly once."""
    for module in model.modules():  # A decoder may have a configuration of its own.
        if hasattr(config := getattr(module, "config", None), "use_cache"):
            config.use_cache = False  # type: ignore[union-attr]


def recompute(model: nn.Module, stacks: list[Stack]) -> None:
    """Activation checkpointing, by hooks, which keep the parameters' names."""
    if not stacks:
        raise RotaError("activation checkpointing needs a list of repeated blocks: pass it as rota.Job(blocks=...)")
    disable_cache(model)
    for block in dict.fromkeys(block for stack in stacks for block in stack):
        checkpoint(block)
