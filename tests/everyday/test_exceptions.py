"""An exception keeps its type when one of its attributes does not pickle."""

import threading
import urllib.error

import pytest
from support import describe

import asyncdag


class Busy(Exception):
    def __init__(self, name, lock):
        super().__init__(name)
        self.lock = lock

    def __reduce__(self):
        return Busy, (*self.args, self.lock)


def raising(make):
    def function():
        raise make()

    return function


@pytest.mark.parametrize("by_object_ref", [False, True])
async def test_an_http_error_arrives_without_its_response(worker, by_object_ref):
    def fetch(self):
        response = open(__file__, "rb")  # noqa: SIM115
        self.refusal = urllib.error.HTTPError("http://example.invalid", 429, "Slow down", {}, response)
        raise self.refusal

    with pytest.raises(urllib.error.HTTPError, match="429: Slow down") as caught:
        await (worker.run.remote if by_object_ref else worker.run)(fetch)
    await worker.run(lambda self: self.refusal.close())
    error = getattr(caught.value, "cause", caught.value)  # Ray wraps it
    assert (error.code, error.url, error.fp) == (429, "http://example.invalid", None)
    assert "Left out of HTTPError, as they cannot be pickled: fp" in describe(error)


async def test_a_builtin_exception_keeps_its_other_attributes(worker):
    def make():
        error = FileNotFoundError(2, "gone", "a.txt")
        error.lock, error.tries, error.cycle = threading.Lock(), 3, [error]
        return error

    with pytest.raises(FileNotFoundError) as caught:
        await worker.apply(raising(make))
    error = caught.value
    assert (error.errno, error.filename, error.lock, error.tries, error.cycle) == (2, "a.txt", None, 3, [error])


async def test_so_does_one_in_a_group_or_with_a_reduce_of_its_own(worker):
    with pytest.raises(ExceptionGroup) as caught:
        await worker.apply(raising(lambda: ExceptionGroup("both", [Busy("disk", threading.Lock()), Busy("net", 1)])))
    arrived = [(type(error), error.args, error.lock) for error in caught.value.exceptions]
    assert arrived == [(Busy, ("disk",), None), (Busy, ("net",), 1)]
    assert "Left out of Busy, as they cannot be pickled: lock." in describe(caught.value)


async def test_a_value_is_never_sent_in_part(worker):
    with pytest.raises(asyncdag.Error, match="cannot be pickled"):
        await worker.echo(Busy("disk", threading.Lock()))


async def test_many_that_all_lead_to_each_other(worker):
    def make():
        errors = [Busy(number, threading.Lock()) for number in range(30)]
        for error in errors:
            error.others = errors
        return errors[0]

    with pytest.raises(Busy) as caught:
        await worker.apply(raising(make))
    assert [(error.args, error.lock) for error in caught.value.others] == [((number,), None) for number in range(30)]


class Refused(Exception):
    """Its `args` are what it was called with, and its text needs the response."""

    def __init__(self, status, response):
        self.status, self.response = status, response

    def __str__(self):
        return f"{self.status}, locked: {self.response.locked()}"


async def test_one_that_needs_the_attribute_keeps_its_text(worker):
    async def relay():
        await worker.apply(raising(lambda: Refused(429, threading.Lock())))

    for call in (relay, lambda: worker.apply(relay)):
        with pytest.raises(Refused) as caught:
            await call()
        assert (str(caught.value), caught.value.args) == ("429, locked: False", (429, None))


async def test_one_that_never_had_a_text_keeps_its_very_type(worker):
    class Mute(Busy):
        def __str__(self):
            raise RuntimeError("no text")

    with pytest.raises(Mute) as caught:
        await worker.apply(raising(lambda: Mute("disk", threading.Lock())))
    assert (type(caught.value), caught.value.args, caught.value.lock) == (Mute, ("disk",), None)
