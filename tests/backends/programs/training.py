"""Uses torch with a script's classes in an actor. It joins `RAY_ADDRESS`."""

import dataclasses
import io

import torch

import asyncdag


@dataclasses.dataclass
class Batch:
    total: torch.Tensor


class Squares(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return index**2


def collate(numbers):
    return Batch(torch.tensor(numbers).sum())


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)


class Trainer(asyncdag.Actor, num_cpus=0):
    def train(self, dataset, method):
        torch.backends.cudnn.benchmark = True
        loader = torch.utils.data.DataLoader(
            dataset, batch_size=2, collate_fn=collate, num_workers=1, multiprocessing_context=method
        )
        torch.save({"net": Net(), "batches": list(loader)}, file := io.BytesIO())
        return file.getvalue()


async def main():
    async with Trainer.remote() as trainer:
        for method in ("fork", "spawn"):
            saved = torch.load(io.BytesIO(await trainer.train(Squares(), method)), weights_only=False)
            assert type(saved["net"]) is Net and saved["batches"] == [Batch(1), Batch(13)]
    print("checked")


asyncdag.run(main())
