"""Give cut and altered bytes to the compiled parsers, which must raise or answer and never crash."""

import argparse
import collections
import contextlib
import dataclasses
import marshal
import os
import pickle
import random
import resource
import socket

import asyncdag
from asyncdag._transport.sockets.direct import DirectPipe
from asyncdag._wire import values
from asyncdag._wire.frames import ATTACHED, BATCH, HEARTBEAT, FrameParser, header
from asyncdag._wire.plain_reader import PlainReader

_MEMORY = 256 * 1024**2


@dataclasses.dataclass
class Pair:
    left: object
    right: object


@dataclasses.dataclass(slots=True)
class Slotted:
    left: object


class GivenUp(Exception):
    pass


def give_up(pickled):
    raise GivenUp


# Altered bytes must not make the reader import a module, or make an array of pointers.
KNOWN = [lambda module, name: {"Pair": Pair, "Slotted": Slotted}[name], lambda *parts: parts]


def any_value(rng, depth=3):
    if not depth or rng.random() < 0.3:
        size = rng.choice([0, 1, 9, 300])
        return rng.choice([None, True, 0.5, "é" * size, bytes(size), bytearray(size), rng.getrandbits(size % 64) - 200])
    items = [any_value(rng, depth - 1) for _ in range(rng.randrange(5))]
    return rng.choice([items * 2, tuple(items), dict(enumerate(items)), Pair(items, items), Slotted(items)])


def alter(rng, data, start=0):
    data = bytearray(data)
    for _ in range(rng.choice([0, 1, 1, 2, 5])):
        at, source = rng.randint(start, len(data)), rng.randint(start, len(data))
        piece = rng.choice([b"", rng.randbytes(1), b"\xff" * 4, data[source : source + rng.randrange(12)]])
        data[at : at + rng.choice([0, 1, 1, 4, len(data)])] = piece * rng.choice([1, 1, 1, 70, 2100])
    return data


def fuzz_values(rng, cases):
    pickler, prelude = values.ValuePickler(), values._PRELUDES[0]
    pickler.encode([Pair(0, 0), Slotted(0)], True)
    read, body = PlainReader(prelude, KNOWN, give_up).read, len(prelude) + 11
    for _ in range(cases):
        pickled = pickler.plain.write([any_value(rng), 0]) or prelude + bytes(body)
        data = alter(rng, pickled, body)
        data[body - 8 : body] = (len(data) - body).to_bytes(8, "little")  # or the reader would look no further
        try:
            value = read(bytes(data))
        except Exception as error:
            yield "left to pickle" if isinstance(error, GivenUp) else "raised"
        else:
            assert describe(value) == describe(pickle.loads(data, buffers=KNOWN)), data
            yield "answered"


def describe(value):
    try:
        return repr(value)
    except (AttributeError, RecursionError) as error:  # A field is missing, or the nesting is too deep.
        return type(error)


def fuzz_frames(rng, cases):
    near, far = socket.socketpair()
    with near, far:
        near.setblocking(False)
        far.setblocking(False)
        pipe = DirectPipe(far, lambda: True)
        for _ in range(cases):
            batch = marshal.dumps([(1, (2**40, None, "text", (bytes(rng.randrange(99)),)))] * rng.randrange(3), 2)
            frames = [header(kind, 0, len(batch)) + batch for kind in (BATCH, BATCH, ATTACHED)]
            data = alter(rng, b"".join(rng.choices([*frames, header(HEARTBEAT, 0, 0)], k=3)))
            parser, cut = FrameParser(lambda *frame: None), rng.randint(0, len(data))
            try:
                for piece in (data[:cut], data[cut:]):
                    near.send(piece[:50_000])
                    while pipe.read(parser):
                        parser.parse()
            except Exception:
                yield "raised"
                with contextlib.suppress(BlockingIOError):
                    far.recv(100_000)
            else:
                yield "answered"


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--cases", type=int, default=200_000, help="for each parser")
    options = parser.parse_args()
    if not asyncdag.compiled:
        parser.error("asyncdag is not compiled")
    if "ASAN_OPTIONS" not in os.environ:  # An altered length can ask for gigabytes. The sanitizer has its own limit.
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY, _MEMORY))
    for fuzz in (fuzz_values, fuzz_frames):
        outcomes = collections.Counter(fuzz(random.Random(options.seed), options.cases))
        print(f"{fuzz.__name__}: {', '.join(f'{count} {name}' for name, count in sorted(outcomes.items()))}")


if __name__ == "__main__":
    main()
