"""The values that the graphs carry, and the work that every contender's nodes do on them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

PAGE = 512  # float64s


@dataclass
class Record:
    id: int
    text: str
    tokens: list[int]
    vector: np.ndarray
    labels: dict[str, Any]


def make_record() -> Record:
    text = ("why is the index so slow today? " * 4)[:110]
    return Record(0, text, list(range(1000, 1064)), np.ones(384, np.float32), {"language": "en", "priority": 2})


def next_record(record: Record) -> Record:
    return Record(record.id + 1, record.text, record.tokens, record.vector, record.labels)


def add_in_place(array: np.ndarray) -> np.ndarray:
    """A peer that delivers read-only arrays has to copy."""
    if not array.flags.writeable:
        return array + 1
    array += 1
    return array


def touch(array: np.ndarray) -> float:
    return float(array[::PAGE].sum())


def make_state_dict(tensors: int, size: int) -> dict[str, Any]:
    import torch

    torch.set_num_threads(1)
    return {f"layers.{index}.weight": torch.ones(size // tensors // 4) for index in range(tensors)}


def join_group(rank: int, size: int, path: str) -> None:
    """How a peer's ranks find each other."""
    import torch

    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{path}", rank=rank, world_size=size)


def all_reduce(x: int) -> int:
    """Sum 1 KiB over the ranks."""
    import torch

    tensor = torch.full((128,), x)
    torch.distributed.all_reduce(tensor)
    return int(tensor[-1])
