"""The command, run as a subprocess, against a program that hangs."""

import contextlib
import json
import os
import pty
import re
import signal
import subprocess

import psutil
import pytest

from .command import COMMAND, PATIENT, error, output, run
from .hung import CROWD, ODD_NAME, SECRET


@pytest.fixture(scope="package")
def calls(hung):
    return output(hung, "calls")


@pytest.fixture(scope="package")
def records(hung):
    return json.loads(output(hung, "calls", "--json"))


def tree(text, method):
    """Return the lines of the tree of calls that starts with this method, with no indentation."""
    (found,) = [block for block in text.split("\n\n") if re.match(rf"(\d+ calls of )?{method} on ", block)]
    return [line.strip() for line in found.splitlines()]


def only(records, **fields):
    (found,) = [record for record in records if fields.items() <= record.items()]
    return found


def test_a_wait_three_actors_deep_is_followed_to_its_line_and_like_calls_are_grouped(calls):
    lines = tree(calls, "Front.handle")
    assert [line.partition(" on ")[0] for line in lines[::3]] == [
        f"{CROWD} calls of Front.handle",
        f"└─ {CROWD} calls of Middle.look_up",
        f"└─ {CROWD} calls of Back.fetch",
    ]
    assert re.search(r"on Back \(pid \d+\), up to [\d.]+ (s|min) old, from Middle \(pid \d+\)$", lines[6])
    assert re.search(r"hung\.py:\d+ in fetch: await self.never.wait\(\)  # never set$", lines[8])


def test_a_call_from_a_script_names_that_process(hung, calls):
    assert f", from process {hung.process.pid} on " in tree(calls, "Front.handle")[0]


def test_a_wait_for_a_remote_call_is_followed(calls):
    assert tree(calls, "Front.through_ray")[3].startswith("└─ Back.wait_for_ray on Back")


def test_a_method_that_blocks_its_loop_is_shown_with_its_line_and_beneath_the_call_that_it_holds_up(calls):
    title, state, place = tree(calls, "Middle.block")
    assert ("group compute" in title, state, place.endswith("# blocks")) == (True, "holding its loop", True)
    *_, unread, blocker = tree(calls, "Front.call_blocked")
    assert unread == "waiting for its loop to read it"
    assert re.fullmatch(r"└─ Middle.block on .*, shown above", blocker)


def test_two_full_actors_that_call_each_other_are_a_deadlock(calls):
    states = [line for line in tree(calls, "Player.serve") if "DEADLOCK" in line]
    assert states == ["DEADLOCK: running", "DEADLOCK: running", "DEADLOCK: waiting for a slot"]


def test_a_cycle_of_remote_calls_is_the_only_other_deadlock(calls):
    """This also tests `private.awaited_task` and `private.served_task`."""
    states = [line for line in tree(calls, "RayPlayer.serve") if "DEADLOCK" in line]
    assert states == ["DEADLOCK: running", "DEADLOCK: running", "DEADLOCK: waiting for a slot"]
    assert calls.count("DEADLOCK") == 6


def test_an_actor_that_asks_for_what_no_node_has_is_named(calls):
    assert "Needy is unplaced: it asks for 1 TPU, and no node has 1 TPU.\n" in calls
    assert tree(calls, "Front.call_unplaced")[-1].startswith("waiting for its actor, which is unplaced: it asks for")


def test_a_rank_that_does_not_join_the_others_is_named(calls):
    _, state, first, _, place, second, absence = tree(calls, "Trainer.step")
    assert state == "waiting for its ranks"
    assert "on Trainer, rank 0" in first and place.endswith("# stands for a collective")
    assert "on Trainer, rank 1" in second and absence.startswith("not in this call")


def test_a_wait_at_a_barrier_is_shown_with_its_guard(calls):
    *_, title, state, guard = tree(calls, "Back.meet")
    assert (title.startswith("└─ meeting.all_here"), state) == (True, "waiting at a barrier")
    assert guard.endswith("@asyncdag.when(lambda self: self.here == 2, barrier=True)")


def test_a_stream_that_nobody_reads_is_shown_at_its_yield(calls):
    _, state, place = tree(calls, "Front.numbers")
    assert (state, place.endswith('yield "nobody reads this"')) == ("waiting for its slowest reader", True)


def test_the_records_are_oldest_first_and_linked_by_their_ids(records):
    ages = [call["age"] for call in records["calls"] if call["age"] is not None]
    assert ages == sorted(ages, reverse=True)
    call = only(records["calls"], method="Back.meet")
    assert call["waits_for"] == [only(records["calls"], method="meeting.all_here")["id"]]
    assert (call["actor"], call["function"]) == (only(records["actors"], class_name="Back")["id"], "meet")


def test_the_actors_of_every_node_answer(hung, records):
    placed = [actor for actor in records["actors"] if actor["class_name"] != "Needy"]
    assert {actor["state"] for actor in placed} == {"running"}
    assert len({actor["node"] for actor in placed}) == {"embedded": 1, "cluster": 2}[hung.kind]


def test_no_argument_is_shown_and_users_text_stays_text(calls, records):
    assert SECRET not in calls + json.dumps(records)
    assert repr(ODD_NAME) in calls and "\x1b" not in calls
    assert only(records["actors"], class_name="Front")["name"] == ODD_NAME


def test_actors_lists_each_loop_and_rank_in_whole_lines(hung, records):
    text = output(hung, "actors", COLUMNS="20", PYTHONIOENCODING="ascii")
    pid = only(records["actors"], class_name="Middle")["pid"]
    assert re.search(
        rf"^Middle +running +\S+ \w+ +{pid} +0 +\d+ MiB +default +{CROWD}/1000 +0\n +compute +1/2 +0$", text, re.M
    )
    assert re.findall(r"^Trainer, rank (\d)", text, re.M) == ["0", "1"]
    (pool,) = {pool for actor in records["actors"] for pool in actor["pools"]}
    assert re.findall(rf"^(\w+) +{pool[:6]} +running", text, re.M) == ["Player", "Player"]
    assert r"[bold]odd\x1b[2J\nname" in text
    assert text.endswith("no node has 1 TPU.\n")


def test_one_actors_calls_can_be_shown_with_all_their_frames(once):
    text = output(once, "calls", "Middle", "--stack", PYTHONIOENCODING="ascii")
    assert "Back.fetch" in text and "Front.handle" not in text and "Needy" not in text
    assert re.search(r"# never set\n.*locks\.py:\d+ in wait", text)


def test_an_actor_that_does_not_exist_is_an_error(once):
    assert "No actor has the class, name, pid or id 'Nobody'" in error(
        "calls", "Nobody", "--address", once.address, *PATIENT
    )


def test_an_actor_that_does_not_answer_is_named_and_the_others_are_shown(once, records):
    back = psutil.Process(only(records["actors"], class_name="Back")["pid"])
    back.suspend()
    try:
        command = "calls", "--address", once.address, "--timeout", "1"
        while "Middle.look_up" not in (text := run(*command).stdout):
            pass  # On a slow machine, the head or the others may miss so short a timeout too.
    finally:
        back.resume()
    assert f"Back (pid {back.pid}) is not answering: it gave no answer in 1 s" in text
    assert "waiting for its actor, which is not answering" in text


def test_top_reports_each_interval_listens_on_no_port_and_leaves_nothing_when_killed(hung, records):
    command = [*COMMAND, "top", "--json", "--interval", "0.2", "--address", hung.address, *PATIENT]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as top:
        try:
            intervals = (json.loads(line)["methods"] for line in top.stdout)
            methods = next(some for some in intervals if only(some, method="Front.tick")["errors"] > 1)
            assert [one for one in psutil.Process(top.pid).net_connections("all") if one.status == "LISTEN"] == []
        finally:
            top.kill()
    tick = only(methods, method="Front.tick")
    assert tick["calls"] > tick["errors"] and tick["rate"] > 0 and 0 < tick["p50"] <= tick["p99"]
    assert only(methods, method="Back.fetch", calls=0, p50=None)["in_flight"] == CROWD
    assert only(methods, method="Trainer.step")["in_flight"] == 1
    back = psutil.Process(only(records["actors"], class_name="Back")["pid"])
    while any(one.status == psutil.CONN_CLOSE_WAIT for one in back.net_connections()):
        pass


def test_top_redraws_a_terminal_in_place_until_it_is_interrupted(once):
    near, far = pty.openpty()
    command = [*COMMAND, "top", "--interval", "0.05", "--address", once.address, *PATIENT]
    environment, shown = os.environ | {"TERM": "xterm", "COLUMNS": "120"}, b""
    with subprocess.Popen(command, stdout=far, stderr=far, env=environment) as top, open(near, "rb", 0) as terminal:
        os.close(far)
        while shown.count(b"calls/s") < 2:
            shown += terminal.read(4096)
        top.send_signal(signal.SIGINT)
        with contextlib.suppress(OSError):  # That is how a terminal ends.
            while more := terminal.read(4096):
                shown += more
    assert top.returncode == 130 and b"Traceback" not in shown
    assert b"\x1b[1A\x1b[2K" in shown  # Go up a line, and erase it.


def test_a_reader_that_leaves_ends_the_command_quietly(once):
    command = [*COMMAND, "top", "--interval", "0.05", "--address", once.address, *PATIENT]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as top:
        assert top.stdout.readline().split()[:2] == [b"method", b"calls/s"]
        top.stdout.close()
        assert (top.stderr.read(), top.wait()) == (b"", 141)


@pytest.mark.parametrize(
    ("redirection", "status", "output_start", "errors"),
    [
        (">&-", 0, "", ""),
        ("2>&-", 0, "class", ""),
        (">/dev/full", 1, "", "asyncdag: [Errno 28] No space left on device\n"),
    ],
)
def test_an_output_that_is_closed_or_full_gives_no_traceback(once, redirection, status, output_start, errors):
    command = ["sh", "-c", f'exec "$@" {redirection}', "sh", *COMMAND, "actors", "--address", once.address, *PATIENT]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout[:5], done.stderr) == (status, output_start, errors)


def test_the_ray_on_this_machine_is_found_with_no_address(hung):
    done = run("actors", "--json", *PATIENT, RAY_ADDRESS="")
    if done.returncode:  # Other tests have Rays of their own at the moment.
        assert "Several Rays" in done.stderr and hung.address in done.stderr
    else:
        assert only(json.loads(done.stdout)["actors"], class_name="Needy")["state"] == "unplaced"


def test_a_wrong_token_or_none_is_one_line(once, tmp_path):
    assert "token" in error("calls", *PATIENT, RAY_ADDRESS=once.address, RAY_AUTH_TOKEN="wrong")
    assert "token" in error("top", "--address", once.address, *PATIENT, HOME=str(tmp_path))


def test_the_log_names_the_command_for_an_actor_with_no_room_once(hung):
    line = hung.line_with("Needy has found no room")
    assert "no node has 1 TPU" in line and "run `asyncdag actors`" in line
    assert "".join(hung.lines).count("Needy has found no room") == 1


def test_the_log_names_the_command_for_a_loop_that_stays_full(once):
    assert "run `asyncdag calls Player`" in once.line_with(
        " Player has been at its limit of 1 call on its default loop"
    )
