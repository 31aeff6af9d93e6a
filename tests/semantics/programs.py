"""Random programs as plain data: what they are made of, how a seed writes one, and how one is printed.

A program is a list of lines. A `Step` binds a node. A `Look` awaits one, and a `Fault` harms an actor or changes the
pool at that point of the function; a fixed graph has neither, and meets only the faults that its steps carry.
"""

import dataclasses
import random
from dataclasses import dataclass

PLENTY = 200
"""More retries than any program can spend."""

LOOPS = ("a", "b", "a.side", "pool")
"""The places whose nodes are sure to share one loop."""
ANY_REPLICA = ("spread", "keyed")
REPLICAS = ("r0", "r1")
KEYS = 3
PATHS = ((), (), (), ("mark",), ("parts",), ("parts", 1))


@dataclass(frozen=True)
class Ref:
    """An earlier step's result, or the part of it that `path` selects."""

    name: int
    path: tuple = ()

    def __str__(self):
        return f"n{self.name}" + "".join(f"[{key!r}]" for key in self.path)


@dataclass(frozen=True)
class Look:
    ref: Ref

    def __str__(self):
        return f"await {self.ref}"


@dataclass(frozen=True)
class Fault:
    action: str
    """"crash" (which restarts), "kill" (for good), "add", "remove" or "replace"."""
    victim: str = ""
    is_noticed: bool = True
    """Whether the program goes on only once the caller has seen the death."""

    def __str__(self):
        return f"{self.action}({self.victim})" + ("" if self.is_noticed else " without waiting")


@dataclass(frozen=True)
class Nest:
    """A call that a node makes to the helper actor, where the innermost call has an effect."""

    forms: tuple
    """From the outside in, each level's form ("direct", "fixed" or "awaiting") and retries."""
    flakes: int

    def __repr__(self):
        return " > ".join(f"{form}(retries={retries})" for form, retries in self.forms) + f" > flakes={self.flakes}"


@dataclass(frozen=True)
class Step:
    name: int
    place: str
    inputs: tuple = ()
    after: int | None = None
    key: object = None
    """For the place "keyed": a number, "user" for the graph's parameter, or a `Ref`."""
    gives: str = "value"
    """"value", "large", "stream", or with `copy=False`, "uncopied" or "generator"."""
    readonly: bool = False
    """Any other step ruins its arguments."""
    draws: bool = False
    """Whether each run gives another result."""
    effect: str | None = None
    """What it writes to a remote object: its "name", or its "inputs" too."""
    nest: Nest | None = None
    stores: bool = False
    """Whether it leaves a note in its actor's attributes."""
    recalls: int | None = None
    """The step whose note it needs."""
    flakes: int = 0
    """How many of its runs raise an exception that is in `retry_on`."""
    fails: bool = False
    fault_before: Fault | None = None
    fault_after: Fault | None = None
    is_quiet: bool = False
    """Whether it reports to nobody, and so returns without ever waiting."""

    @property
    def is_uncopied(self):
        return self.gives in ("uncopied", "generator")

    @property
    def reads(self):
        return {ref.name for ref in (*self.inputs, self.key) if isinstance(ref, Ref)}

    @property
    def needs(self):
        return self.reads | ({self.after} - {None})

    def __str__(self):
        options = [
            f"{field.name}={getattr(self, field.name)}"
            for field in dataclasses.fields(self)[3:]
            if getattr(self, field.name) != field.default
        ]
        return f"n{self.name} = {self.place}({', '.join([*map(str, self.inputs), *options])})"


@dataclass(frozen=True)
class Program:
    seed: int
    lines: tuple
    outputs: tuple
    retries: int = PLENTY
    user: int = 0
    drops: bool = False
    """Whether the function lets go of each node after its last use. If not, the nodes outlive the function."""
    shares_scope: bool = True
    executions: int = 1
    """How many run side by side. The first sets off the faults."""

    @property
    def steps(self):
        return [line for line in self.lines if isinstance(line, Step)]

    def made_from(self, name):
        """Return the steps that depend on a step, however indirectly, and that step itself."""
        found = {name}
        for step in self.steps:
            if step.needs & found:
                found.add(step.name)
        return found

    def faults(self):
        """Yield each fault with the point at which it strikes."""
        for number, line in enumerate(self.lines):
            if isinstance(line, Fault):
                yield ("line", number), line
            elif isinstance(line, Step):
                for moment, fault in (("before", line.fault_before), ("after", line.fault_after)):
                    if fault:
                        yield (moment, line.name), fault

    def __str__(self):
        settings = [f"{field.name}={getattr(self, field.name)}" for field in dataclasses.fields(self)[3:]]
        body = [*map(str, self.lines), f"return {', '.join(map(str, self.outputs))}"]
        return "\n    ".join([f"seed {self.seed}: {', '.join(settings)}", *body])


class Writer:
    """Writes the program of one seed. Each program has only some of the features, so that those meet often."""

    def __init__(self, seed, *, deaths):
        self.seed, self.deaths = seed, deaths
        self.random = random.Random(seed)
        self.lines, self.steps = [], []
        self.rates = {
            feature: self.random.choice([0, rate])
            for feature, rate in {"draws": 0.4, "effect": 0.3, "nest": 0.15, "flakes": 0.25, "after": 0.15}.items()
        }
        self.rates["fails"] = self.random.choice([0, 0, 0, 0.12])
        self.places = self.random.choice([LOOPS[:2], LOOPS, LOOPS + ANY_REPLICA, ("a", "pool", *ANY_REPLICA)])

    def program(self):
        random = self.random
        extras = [self.diamond, self.fan_out, self.chain, self.stream, self.uncopied, self.stateful, self.look]
        phrases = [self.step, self.look, *random.sample(extras, 3)]
        self.step()
        for _ in range(random.randrange(1, 7)):
            random.choice(phrases)()
        self.add_faults()
        read = {name for step in self.steps for name in step.reads}
        ends = [Ref(step.name) for step in self.steps if step.name not in read and random.random() < 0.8]
        return Program(
            self.seed,
            tuple(map(self.quieted, self.lines)),
            (*ends, self.ref()),
            retries=random.choice([0, 1, 2, PLENTY, PLENTY, PLENTY]),
            user=random.randrange(KEYS),
            drops=random.random() < 0.4,
            shares_scope=random.random() < 0.7,
            executions=random.choice([1, 1, 3]),
        )

    def has(self, feature):
        return self.random.random() < self.rates[feature]

    def ref(self, place=None):
        """Pick an earlier result that a node at `place`, or else the caller, may read and ruin."""
        steps = [step for step in self.steps if step.gives in ("value", "large") or self.is_copied_to(place, step)]
        return Ref(self.random.choice(steps[-5:]).name, self.random.choice(PATHS))

    def is_copied_to(self, place, step):
        may_share_a_loop = place == step.place or (step.place == "pool" and place in ANY_REPLICA)
        return step.gives == "uncopied" and not may_share_a_loop

    def key(self, number=None):
        """Pick one of the ways to write a key: the given one, or any."""
        number = self.random.randrange(KEYS) if number is None else number
        steps = [step for step in self.steps if step.gives == "value" and step.name % KEYS == number]
        return self.random.choice([number, *[Ref(step.name, ("key",)) for step in steps[-2:]]])

    def step(self, *inputs, place=None, **given):
        random = self.random
        place = place or random.choice(self.places)
        if self.steps:
            inputs += tuple(self.ref(place) for _ in range(random.choice([0, 0, 1] if inputs else [0, 1, 1, 2])))
        fields = {
            "gives": random.choice(["value"] * 7 + ["large"]),
            "key": random.choice(["user", self.key(), self.key()]) if place == "keyed" else None,
            "after": self.ref().name if self.steps and self.has("after") else None,
            "readonly": random.random() < 0.1,
            "draws": self.has("draws"),
            "effect": random.choice(["name", "inputs"]) if self.has("effect") else None,
            "nest": self.nest() if self.has("nest") else None,
            "flakes": random.choice([1, 1, 2]) if self.has("flakes") else 0,
            "fails": self.has("fails"),
        }
        step = Step(len(self.steps), place, inputs, **fields | given)
        self.steps.append(step)
        self.lines.append(step)
        return Ref(step.name)

    def nest(self):
        forms = [("direct", 0), ("fixed", 0), ("fixed", 2), ("awaiting", 0), ("awaiting", 2)]
        return Nest(tuple(self.random.choices(forms, k=self.random.choice([1, 1, 2]))), self.random.randrange(3))

    def look(self):
        self.lines.append(Look(self.ref()))

    def perhaps_look(self, ref=None):
        if self.random.random() < 0.4:
            self.lines.append(Look(Ref(ref.name, self.random.choice(PATHS)) if ref else self.ref()))

    def diamond(self):
        top = self.step(draws=self.random.random() < 0.7)
        left = self.step(top)
        self.perhaps_look(self.random.choice([top, left]))
        self.step(left, self.step(top, after=self.random.choice([None, left.name])))

    def fan_out(self):
        source = self.step()
        place = self.random.choice([None, "spread"])
        self.step(*[self.step(source, place=place) for _ in range(self.random.randrange(2, 5))])

    def chain(self):
        last = self.step()
        for _ in range(self.random.randrange(1, 4)):
            self.perhaps_look(last)
            last = self.step(last)

    def stream(self):
        """A stream may be closed unread, so it has no effect that the plain objects would count on."""
        items = self.step(gives="stream", effect=None, nest=None, fails=False)
        for _ in range(self.random.choice([1, 1, 2])):
            self.step(items)

    def uncopied(self):
        """Readers on the producer's loop share one object, so either one of them ruins it, or all only read it."""
        place, gives = self.random.choice(LOOPS), self.random.choice(["uncopied", "uncopied", "generator"])
        value = self.step(place=place, gives=gives)
        if gives == "uncopied" and self.random.random() < 0.5:
            self.step(value, place=self.random.choice([other for other in LOOPS if other != place]))
        readonly = gives == "uncopied" and self.random.random() < 0.3
        for _ in range(1 + readonly):
            self.perhaps_look()
            self.step(value, place=place, readonly=readonly, flakes=self.random.choice([0, 0, 1]))

    def stateful(self):
        number = self.random.choice([None, None, "user", *range(KEYS)])

        def route():
            if number is None:
                return {"place": "pool"}
            return {"place": "keyed", "key": "user" if number == "user" else self.key(number)}

        stored = self.step(stores=True, **route())
        self.perhaps_look(stored)
        between = [self.step(stored) for _ in range(self.random.randrange(2))]
        self.step(*between, recalls=stored.name, after=stored.name, flakes=self.random.choice([0, 1]), **route())

    def add_faults(self):
        """At most one fault takes a replica away, so the pool always has another."""
        random, faults = self.random, []
        if self.deaths:
            victims = [name for step in self.steps for name in _hosts(step)]
            for _ in range(random.choice([1, 1, 2])):
                faults.append(Fault("crash", random.choice(victims), random.random() < 0.7))
        if any(step.place in ("pool", *ANY_REPLICA) for step in self.steps):
            if random.random() < 0.4:
                faults.append(Fault("add"))
            action = random.choice([None, "remove", "kill", "replace"] if self.deaths else [None, "remove"])
            if action:
                faults.append(Fault(action, "" if action == "replace" else random.choice(REPLICAS)))
        for fault in faults:
            at = max(random.randrange(len(self.lines)) for _ in range(2))  # the later, the more there is to lose
            if isinstance(self.lines[at], Step):
                self.lines[at] = dataclasses.replace(
                    self.lines[at], **{random.choice(["fault_before", "fault_after"]): fault}
                )
            else:
                self.lines.insert(at + 1, fault)

    def quieted(self, line):
        if not isinstance(line, Step) or line.gives not in ("value", "large"):
            return line
        must_report = any([line.draws, line.flakes, line.stores, line.fault_before, line.fault_after])
        return dataclasses.replace(line, is_quiet=not must_report and self.random.random() < 0.5)


def _hosts(step):
    own = [step.place[0]] * 2 if step.place in ("a", "b", "a.side") else list(REPLICAS)
    return [*own, "helper"] if step.nest else own
