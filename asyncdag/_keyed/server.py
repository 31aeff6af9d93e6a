"""`Server`, which runs each call of a keyed actor atomically, and lets it take effect once."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import secrets
from collections.abc import AsyncGenerator
from types import CoroutineType
from typing import Any, NoReturn, cast

from .._api.actor import Actor
from .._errors import RecoveryFailed, Return
from .._parts import parts
from .._runtime.context import CURRENT, KEYED_ACTOR
from .._runtime.propagation import Propagation
from .._store import values
from .._store.leases import LeaseLost
from .._wire.contexts import Ancestry
from .._worker.call import Call
from .._worker.error_reports import find_return
from .._worker.generators import items_of
from . import cycles, states, tables
from .answers import Answers
from .attempts import Attempts
from .directory import Directory
from .handles import KeyHandle
from .objects import KeyedClass, KeyedObject
from .outcomes import EMPTY_STREAM, RESULT, RETURN, STREAM, Outcome, last_items, replay, replay_items
from .protocol import DELETE, END_OF_STREAM, Ending, Moved, Request, Terms
from .residents import Resident, Residents
from .suspects import Suspects
from .tables import Answer, Change, Refusal, Repeat, Save
from .tenure import Tenure
from .turns import Home, Turn


class Server:
    """The path of a call through a host."""

    def __init__(self, cls: type[Actor], directory: Directory, number: int, idle: float) -> None:
        self.residents = Residents(idle)
        self.tenure = Tenure(directory.identity.name, number, directory.backend.cluster_id(), self.residents)
        self.answers = Answers(directory.identity.name, number, self.tenure)
        self.suspects = Suspects(self.residents)
        self._attempts = Attempts()
        self.lifespans: set[asyncio.Task[None]] = set()
        self._class, self._identity = KeyedClass(cls, states.script_names(), set()), directory.identity
        self._home = Home(directory.identity.host_name(number), lambda key: KeyHandle(directory, key), {})
        self._versions = itertools.count(1 + secrets.randbits(62))
        """A key's versions never repeat, even if it is deleted and made again."""

    async def call(self, method: str, request: Request) -> Any:
        _, _, args, kwargs, terms, is_repeat, _ = request
        if self.suspects.alone is not None:
            await self._make_way(request)
        turn, resident = self._arrive(request)
        is_repeat = is_repeat or self._attempts.is_resent(cast(Call, turn.call))
        try:
            if turn.granted is not None or is_repeat or terms or not self.tenure.serves(turn.form):
                answer = await self._wait_to_start(turn, resident, method, terms, is_repeat)
                if method == END_OF_STREAM:
                    return last_items(answer, self._identity.describe(turn.key))
                if answer is not None:
                    return replay(answer, f"{self._identity.describe(turn.key)}.{method}")
            if method == DELETE:
                resident.is_stale = True
                return await self._store(turn, None, None, _answer(terms, RESULT, values.dump(None, "None")))
            loaded = resident.object or await self._load(turn, resident)
            self._start(turn, loaded)
            kind = RESULT
            try:
                result = getattr(loaded.instance, method)(*args, **kwargs)
                if type(result) is CoroutineType or isinstance(result, asyncio.Future):
                    result = await result
            except BaseException as error:
                kind, result = RETURN, _value_of_return(error)
            if (state := loaded.changed_state(turn)) is not None:
                stored = values.dump(result, f"The result of {loaded.name}.{method}, which changed the state,")
                await self._store(turn, loaded, state, _answer(terms, kind, stored))
            elif turn.outcome is not None:
                await self._save(turn, turn.outcome.of_result(kind, result))
            elif turn.is_aborted or not self.tenure.lease.is_certain:
                await self._check_lease(turn)
            if kind is RETURN:
                raise Return(result)
            return result
        except BaseException as error:
            await self._fail(turn, resident, error)
        finally:
            self._leave(turn, resident, is_repeat)

    async def stream(self, method: str, request: Request) -> AsyncGenerator[Any, None]:
        _, _, args, kwargs, terms, is_repeat, _ = request
        if self.suspects.alone is not None:
            await self._make_way(request)
        turn, resident = self._arrive(request)
        is_repeat = is_repeat or self._attempts.is_resent(cast(Call, turn.call))
        try:
            if (answer := await self._wait_to_start(turn, resident, method, terms, is_repeat)) is not None:
                name = f"{self._identity.describe(turn.key)}.{method}"
                turn.task = None
                for item in replay_items(answer, name):
                    yield item
                replay(answer, name)
                return
            loaded = resident.object or await self._load(turn, resident)
            self._start(turn, loaded)
            if (state := loaded.changed_state(turn)) is not None:  # An item may show a default such as `uuid4()`.
                await self._store(turn, loaded, state, None)
            kind, result, task = EMPTY_STREAM, None, turn.task
            try:
                items = items_of(getattr(loaded.instance, method)(*args, **kwargs), f"{loaded.name}.{method}")
                async with contextlib.aclosing(items):
                    async for item in items:
                        await self._check_lease(turn)
                        if turn.outcome is not None:
                            turn.outcome.add(item)
                        kind, turn.task = STREAM, None
                        yield item
                        turn.task = task
                        await self._check_lease(turn)
            except BaseException as error:
                result = [_value_of_return(error)]
            if (state := loaded.changed_state(turn)) is not None:
                kind = RETURN if result and kind is EMPTY_STREAM else kind
                value = result if kind is STREAM or not result else result[0]
                stored = values.dump(value, f"The result of {loaded.name}.{method}")
                turn.ending = asyncio.Event()
                yield Ending()
                await cast(Call, turn.call).wait_without_slot(turn.ending.wait(), "its reader to take its end")
                await self._store(turn, loaded, state, _answer(terms, kind, stored))
            elif turn.outcome is not None:
                ending = (RETURN, result[0]) if result else (RESULT, None)
                await self._save(turn, turn.outcome.of_result(*ending))
            await self._check_lease(turn)
            if result:
                raise Return(result[0])
        except BaseException as error:
            await self._fail(turn, resident, error)
        finally:
            self._leave(turn, resident, is_repeat)

    async def _make_way(self, request: Request) -> None:
        """Wait while a suspect runs alone, unless a keyed actor, which may be that suspect, has made this call."""
        if not request[-1]:
            call = cast(Call, CURRENT.get())
            await call.wait_without_slot(self.suspects.hold_back(call.ancestry().identity), "a suspect to run alone")

    def _arrive(self, request: Request) -> tuple[Turn, Resident]:
        key, form, _, _, _, _, callers = request
        turn = Turn(self._home, key, form, cast(Call, CURRENT.get()), callers)
        return turn, self.residents.join(turn)

    def _leave(self, turn: Turn, resident: Resident, is_repeat: bool) -> None:
        if is_repeat:
            self.suspects.release(turn.id)
        self.residents.leave(resident, turn)

    async def _wait_to_start(
        self, turn: Turn, resident: Resident, method: str, terms: Terms | None, is_repeat: bool
    ) -> Answer | None:
        """Wait until a turn holds its key, and this host may serve that key. Return the call's answer if it has one."""
        call, name = cast(Call, turn.call), f"{self._identity.describe(turn.key)}.{method}"
        if turn.granted is not None:
            await call.wait_without_slot(cycles.wait_for_key(turn, resident, name), "its key")
        if not self.tenure.serves(turn.form):
            is_served = await call.wait_without_slot(self.tenure.wait_to_serve(turn.form), "its host's lease")
            if not is_served or not self.tenure.serves(turn.form):
                raise Moved(self.tenure.layout, False)
        turn.terms = terms
        found = await self._find_answer(call.ancestry(), name, terms, is_repeat) if is_repeat or terms else None
        if found is None and terms is not None and terms.keeps_any_outcome:
            turn.outcome = Outcome(terms, name)
        return found

    async def _find_answer(self, ancestry: Ancestry, name: str, terms: Terms | None, is_repeat: bool) -> Answer | None:
        is_overtaken = self._attempts.is_overtaken(ancestry)
        if not (is_repeat or is_overtaken):
            return None
        found = await self.tenure.committer.read(tables.answer_to, self._repeat_of(ancestry, terms))
        if found is None and is_overtaken:
            raise RecoveryFailed(f"{name} is refused, as a later attempt at the same work has made this call already.")
        if isinstance(found, Refusal):
            raise _refused(name, found)
        if found is not None and found.digest != (terms.digest if terms else ""):
            raise _refused(name, Refusal.DIFFERENT)
        return found

    def _repeat_of(self, ancestry: Ancestry, terms: Terms | None) -> Repeat:
        retriers = [(retrier.owner, retrier.execution) for retrier in ancestry.retriers]
        run, _, lease = ancestry.run.partition(" ")
        retry, place = (terms.retry, terms.place) if terms else (0, "")
        return Repeat(self._identity.name, ancestry.identity, run, retriers, lease, retry, place)

    async def _load(self, turn: Turn, resident: Resident) -> KeyedObject:
        version, stored = await self.tenure.committer.read(tables.state_of, (self._identity.name, turn.form))
        resident.object = loaded = KeyedObject(self._class, self._identity.describe(turn.key), turn, version, stored)
        if loaded.lifespan is not None:

            def on_end(task: asyncio.Task[None]) -> None:
                self.lifespans.discard(task)
                if resident.object is loaded:  # One of the lifespan's tasks has failed.
                    self.residents.drop(resident)

            task = loaded.lifespan.start(turn)
            self.lifespans.add(task)
            task.add_done_callback(on_end)
            try:
                await cast(Call, turn.call).wait_without_slot(loaded.lifespan.entered(turn), "its lifespan")
            except BaseException:
                resident.is_stale = True
                raise
        return loaded

    def _start(self, turn: Turn, loaded: KeyedObject) -> None:
        """Set the context in which a method runs."""
        turn.has_run = True
        KEYED_ACTOR.set(turn)
        if loaded.variables:
            for variable, value in loaded.variables.items():
                variable.set(value)
            parts[Propagation].apply(cast(Call, turn.call).propagated)

    async def _store(self, turn: Turn, loaded: KeyedObject | None, state: bytes | None, answer: Answer | None) -> None:
        """Store an object's new state with the call's answer, if it has one yet. With no object, delete the key."""
        turn.has_run = True
        old_version, version = loaded.version if loaded else 0, next(self._versions)
        key = values.dump(turn.key, f"The key of {loaded.name}") if loaded and not old_version else b""
        await self._save(turn, answer, Change(turn.form, old_version, version, key, state))
        if loaded is not None and state is not None:
            loaded.note_stored(version, state)

    async def _save(self, turn: Turn, answer: Answer | None, change: Change | None = None) -> None:
        """Store a call's answer, together with its change of the state if it has made one."""
        outcome, turn.outcome = turn.outcome, None
        if turn.is_aborted:
            raise self._moved(turn)
        ancestry = cast(Call, turn.call).ancestry()
        repeat = self._repeat_of(ancestry, turn.terms)
        if is_early := answer is None:  # A write needs an id that has no answer, and the call's own is needed later.
            repeat = repeat._replace(call=f"{repeat.call} {cast(Change, change).new_version}", place="")
        save = Save(repeat, answer or Answer("", RESULT, b""), self.answers.host, change)
        turn.commit = self.tenure.committer.write(tables.save, save, self.tenure.lease)
        try:
            refusal = await turn.commit
        except LeaseLost:
            raise self._moved(turn) from None
        finally:
            turn.commit = None
        if refusal in (Refusal.ORPHAN, Refusal.LAPSED):
            raise _refused(f"A call of {self._identity.describe(turn.key)}", refusal)
        if refusal is not None:  # When the call is sent again, it finds the stored answer or the stored state.
            turn.has_run = True
            raise self._moved(turn)
        self.answers.note(repeat, ancestry.retriers)
        turn.outcome = outcome if is_early else None
        turn.is_answered = answer is not None and answer.raised_at is None

    async def _check_lease(self, turn: Turn) -> None:
        """Raise unless what a call has seen of its object may be shown to its caller."""
        if not (self.tenure.lease.is_certain or await self.tenure.confirm()) or turn.is_aborted:
            raise self._moved(turn)

    def _moved(self, turn: Turn) -> Moved:
        self.tenure.prompt()
        return Moved(self.tenure.layout, turn.has_run)

    async def _fail(self, turn: Turn, resident: Resident, error: BaseException) -> NoReturn:
        """Undo whatever a call has changed in memory, and raise what its caller is to get."""
        try:
            # Even an unchanged object goes, as the call's tasks and threads may yet change it. A `Return` has
            # succeeded.
            if turn.has_run and not isinstance(error, Return):
                resident.is_stale = True
            if turn.is_aborted and isinstance(error, Exception | asyncio.CancelledError):
                raise self._moved(turn) from None
            if turn.outcome is not None and isinstance(error, Exception) and not isinstance(error, Moved):
                await self._save(turn, turn.outcome.of_error(error))
            if turn.has_run and isinstance(error, Exception) and not isinstance(error, Moved):
                await self._check_lease(turn)
            raise error
        except asyncio.CancelledError:
            if turn.is_aborted:
                raise self._moved(turn) from None
            raise
        finally:
            del error  # Break the reference cycle through this frame.


def _answer(terms: Terms | None, kind: str, value: bytes) -> Answer:
    return Answer(terms.digest if terms else "", kind, value)


def _value_of_return(error: BaseException) -> Any:
    """Return the value of a `Return`, which ends a call as successfully as `return`. Raise any other exception."""
    try:
        if (returned := find_return(error)) is None:
            raise error
        return returned.value
    finally:
        del error  # Break the reference cycle through this frame.


def _refused(name: str, refusal: Refusal) -> RecoveryFailed:
    if refusal is Refusal.DIFFERENT:
        return RecoveryFailed(
            f"{name} repeats a call that has taken effect, but with another key, method or arguments. Make the "
            "work that is retried give the same values each time. If that work is a keyed actor's method, another "
            "call may have changed its state in between, so put work over several keys in a durable run."
        )
    if refusal is Refusal.ORPHAN:
        return RecoveryFailed(
            f"{name} is refused, as it comes from a durable run that has ended, has gone on without it, or is in "
            "another store. Keep the run and the keyed actors in one store, and await such calls in their step."
        )
    return RecoveryFailed(
        f"{name} is refused, as there is no telling whether it has taken effect already: the work that it belongs to "
        "was retried, or lost from sight, over a week ago."
    )
