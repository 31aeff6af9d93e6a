"""What a plain def may ask about its placeholders. These need no backend, so they run on any version of Python."""

import dataclasses
import functools
import inspect
import io
import itertools
import logging
import pdb
import sys
import types
import typing

import pytest

from asyncdag._errors import CompileError
from asyncdag._parts import parts
from asyncdag._plan.foreign import ForeignGraphs
from asyncdag._plan.placeholders import Binding, ForeignCallee, record_binding
from asyncdag._plan.template_builder import make_template
from asyncdag._plan.tracer import trace
from asyncdag._wire.values import Picklers, ValuePickler

MISSING = object()


@pytest.fixture(autouse=True)
def _no_backend(monkeypatch):
    monkeypatch.setitem(parts, ForeignGraphs, types.SimpleNamespace(is_foreign=lambda value: False))
    monkeypatch.setitem(parts, Picklers, Picklers(ValuePickler))


class Method:
    def bind(self, *args, after=()):
        templates, earlier = (tuple(make_template(value, "a call") for value in values) for values in (args, after))
        return record_binding(Binding(ForeignCallee("key", "Worker", "f", "f"), templates, {}, earlier))


f = Method()


@dataclasses.dataclass
class Record:
    value: object = dataclasses.field(default_factory=list)


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object


class Pair(typing.NamedTuple):
    first: object
    second: object = None


def same(value):
    return value


def or_zero(value):
    return 0 if value is None else value  # refused


def a_default(x, extra=None):
    if extra is None:  # refused
        return f.bind(x)
    return f.bind(x, extra)


def an_alias(x):
    alias = x
    return None is not alias  # refused


def a_marker(x=MISSING):
    return x is MISSING  # refused


def a_selection(x):
    return f.bind(x)["a"].b is None  # refused


def a_cache(x):
    other = None
    hit = f.bind(x)
    return f.bind(x, other) if hit is None else hit  # refused


def a_cached_part(x):
    other = None
    hit = f.bind(x)["row"]
    alias = hit
    return f.bind(x, other) if alias is None else hit  # refused


def an_assertion_about_a_parameter(x):
    assert x is not None  # refused


def a_name_of_a_type(x):
    print(f.bind(type(x).__name__))  # refused


def a_branch_on_the_name_of_a_type(x):
    if type(x).__name__ == "int":  # refused
        print("int")


def a_walrus(x):
    return hit if (hit := f.bind([x, 1], after=[])) is not None else 0  # refused


def a_truth(x):
    return f.bind(x) is True  # refused


def two_inputs(x, y):
    return x is y  # refused


def a_lambda(x):
    return (lambda: x is None)()  # refused


def a_comprehension(x, y):
    return [value for value in (x, y) if value is not None]  # refused


def a_generator(x):
    return any(value is None for value in [1, f.bind(x)])  # refused


def a_result(x):
    return same(x) is None  # refused


def a_keyword(x):
    return (lambda **options: options.get("extra") is None)(extra=x)  # refused


def a_container(x):
    held = {"a": [Record(Slotted(Pair(x)))]}
    return held["a"][-1].value.value.first is None  # refused


def a_swallowed_error(x):
    try:
        return x is None  # refused
    except CompileError:
        return 0


def a_validation(x):
    if not isinstance(x, int | float):  # refused
        raise TypeError


def an_endless_loop(x):
    while x is not None:  # refused
        x = x.parent


def a_node_that_nothing_reads(x):
    last = None
    for _ in range(2):
        last = f.bind(x)
    return last is None  # refused


def a_match_of_none(x):
    match x:
        case None:  # refused
            return 0


def a_match_of_a_class(x):
    match f.bind(x):
        case int():  # refused
            return 0


def a_match_of_a_sequence(x):
    match x:
        case [_, _]:  # refused
            return 0


def a_match_of_a_mapping(x):
    match x:
        case {"a": _}:  # refused
            return 0


def a_match_of_a_part(x):
    match 1, x:
        case 2, _:
            return 0
        case 1, None:  # refused
            return 1


def a_type(x):
    return type(x) is int  # refused


def a_class(x):
    return x.__class__ is int  # refused


def a_callable(x):
    return callable(x)  # refused


def an_attribute(x):
    return hasattr(x, "shape")  # refused


def an_optional_attribute(x):
    return getattr(x, "shape", 0)  # refused


REFUSED = [
    value
    for name, value in list(globals().items())
    if name.startswith(("a_", "an_", "two_")) and inspect.isfunction(value)
]


def place(function):
    lines, first = inspect.getsourcelines(function)
    (number,) = [number for number, line in enumerate(lines, first) if "# refused" in line]
    return rf"test_type_tests\.py, line {number}: .* async def"


@pytest.mark.parametrize("function", REFUSED)
def test_a_type_test_about_a_value_is_refused_by_its_line(function):
    before = sys.gettrace()
    with pytest.raises(CompileError, match=place(function)):
        trace(function)
    assert sys.gettrace() is before


@pytest.mark.parametrize(
    "function",
    [
        lambda x: or_zero(x),
        lambda x: or_zero(f.bind(x)),
        lambda x: list(map(or_zero, [1, x])),
        functools.partial(or_zero),
    ],
)
def test_a_helper_is_watched_too(function):
    with pytest.raises(CompileError, match=place(or_zero)):
        trace(function)


def test_a_function_without_a_file_is_watched_even_past_a_long_jump():
    namespace = {"f": f}
    exec("def long(x):\n    if x is None:\n" + "        f.bind(x)\n" * 100, namespace)
    with pytest.raises(CompileError, match="<string>, line 2"):
        trace(namespace["long"])


def chain(x):
    node = None
    for _ in range(3):
        node = f.bind(x) if node is None else f.bind(node)
    return node


def chain_of_parts(x):
    state = None
    for _ in range(3):
        state = (f.bind(x) if state is None else f.bind(state)).state
    return state


def chain_from_a_marker(x):
    node = MISSING
    for _ in range(3):
        node = f.bind(x if node is MISSING else node)
    return node


def ordered(x):
    def stage(after=None):
        return f.bind(x) if after is None else f.bind(x, after=[after])

    return stage(stage(f.bind(x)))


def optional_stage(x):
    extra = f.bind(x) if len(REFUSED) else None
    return f.bind([node for node in (f.bind(x), extra) if node is not None])


def memo(x):
    nodes = {}
    for name in "aba":
        if nodes.get(name) is None:
            nodes[name] = f.bind(x)
    return f.bind(nodes)


def all_to_all(x):
    nodes = [f.bind(x), f.bind(x)]
    return f.bind([[other for other in nodes if other is not node] for node in nodes])


def constants(x):
    inputs, x = [x], 1
    if x is None or isinstance(inputs, dict) or type(or_zero(None)) is str or (not REFUSED and inputs[0] is None):
        raise AssertionError
    assert isinstance(list(map(f.bind, inputs * 3)), list)
    assert max([0], key=lambda _: inputs[0]) is not None


def libraries(x):
    assert not dataclasses.is_dataclass(Record(x).value)
    assert not inspect.iscoroutine(x)
    return [functools.singledispatch(f.bind)(x), f.bind(typing.cast(int, x)), f.bind(Pair(x))]


def shadowed_builtin(x):
    type = f.bind
    return [type(x), type(x), type(getattr(x, "shape"))]  # noqa: B009


def logged(x):
    print(repr(x), file=io.StringIO())
    return [f.bind(x, "a placeholder") for _ in range(3)]


def logs_its_result(function):
    @functools.wraps(function)
    def wrapper(*args):
        result = function(*args)
        logging.getLogger(__name__).debug(f"{result.__class__.__name__}")
        logging.log(0, "built %s", type(result).__name__)
        return result

    return wrapper


def asserted(x):
    node = f.bind(x)
    assert node is not None
    return f.bind(f.bind(node))


def reduction(x):
    nodes = [f.bind(x), f.bind(x)]
    return [
        left if right is None else f.bind(left, right) for left, right in itertools.zip_longest(nodes[:1], nodes[1:])
    ]


def stage(value, extra=None):
    return f.bind(value) if extra is None else f.bind(value, extra)


def optional_argument(x):
    return stage(f.bind(x), f.bind(x))


@pytest.mark.parametrize("test", ["node is not None", "node is not None and node is not None, 'no node'"])
@pytest.mark.parametrize("kind", ["def", "async def"])
def test_an_assertion_that_there_is_a_node_is_accepted(kind, test, monkeypatch):
    monkeypatch.setattr("asyncdag._plan.unawaited._binds_a_method", lambda call, namespaces: True)
    namespace = {"f": f}  # pytest would rewrite an `assert` in this file.
    exec(f"{kind} function(x):\n    node = f.bind(x)\n    assert {test}\n    return node", namespace)
    trace(namespace["function"])


def test_an_optional_argument_that_is_given_a_parameter_is_refused():
    with pytest.raises(CompileError, match="placeholder for an input"):
        trace(lambda x: stage(f.bind(x), x))


@pytest.mark.parametrize(
    "function",
    [
        *(logs_its_result(chain), asserted, reduction, optional_argument),
        *(chain, chain_of_parts, chain_from_a_marker, ordered, optional_stage, memo, all_to_all),
        *(constants, libraries, shadowed_builtin, logged),
    ],
)
def test_a_type_test_about_the_graph_or_a_constant_is_accepted(function):
    assert len(trace(function).bindings) == 3


def test_watching_runs_no_property_twice():
    class Settings:
        reads = 0

        @property
        def limit(self):
            self.reads += 1

    settings = Settings()
    trace(lambda: settings.limit is None)
    assert settings.reads == 1


def test_a_plain_wrapper_of_an_async_def_may_test_its_arguments():
    async def inner(x):
        return x

    assert trace(lambda x: inner(or_zero(x))) is None


@pytest.mark.parametrize("text", [repr, lambda x: f"got {x!r}", lambda x: {"a": [str([x])]}, lambda x: f"{x=}" * 9999])
def test_the_repr_of_a_placeholder_is_refused_in_a_constant(text):
    for function in (lambda x: f.bind(text(x)), lambda x: text(f.bind(x))):
        with pytest.raises(CompileError, match=r"repr\(\) was given a placeholder"):
            trace(function)


def events_of(run):
    events = []

    def tracer(frame, event, arg):
        if frame.f_code in (chain.__code__, a_default.__code__):
            events.append((event, frame.f_lineno))
            return tracer

    before = sys.gettrace()
    sys.settrace(tracer)
    try:
        run()
        assert sys.gettrace() is tracer
    finally:
        sys.settrace(before)
    return events


def test_another_trace_function_gets_the_same_events_and_stays():
    assert events_of(lambda: trace(chain)) == events_of(lambda: chain(1)) != []


def test_a_type_test_is_refused_under_another_trace_function():
    def run():
        with pytest.raises(CompileError, match=place(a_default)):
            trace(a_default)

    assert [event for event, _ in events_of(run)] == ["call", "line", "line", "return"]


def test_a_breakpoint_in_the_function_works(capsys):
    output = io.StringIO()
    debugger = pdb.Pdb(
        stdin=io.StringIO("next\nnext\np seen * 2\ncontinue\n"), stdout=output, nosigint=True, readrc=False
    )

    def function(x):
        debugger.set_trace()
        seen = 21
        nodes = [] if seen is None else [f.bind(x)]
        return nodes

    before = sys.gettrace()
    try:
        assert len(trace(function).bindings) == 1
    finally:
        sys.settrace(before)
    assert "42" in output.getvalue()
    assert capsys.readouterr().out == ""
