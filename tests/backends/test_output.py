"""What actors print just before the program ends is shown."""

import types

import pytest
import ray

from asyncdag._backends.ray import output

from .printed import ENVIRONMENT, check_shows_everything_once


def test_on_the_embedded_ray(launch):
    check_shows_everything_once(launch("printing.py", "asyncdag.run", **ENVIRONMENT))


@pytest.mark.parametrize("start", ["asyncdag.run", "ray.init"])
def test_on_a_cluster_that_the_program_joins(launch, embedded, start):
    address = ray.get_runtime_context().gcs_address
    check_shows_everything_once(launch("printing.py", start, RAY_ADDRESS=address, **ENVIRONMENT))


def test_a_marker_is_taken_off_a_last_line_that_has_no_newline():
    markers = output._Markers()
    assert markers.remove(["whole", "", f"half{markers.text}", markers.text]) == ["whole", "", "half"]
    assert markers.wait(2, 0) and not markers.wait(3, 0)


@pytest.mark.parametrize("has_marker", [True, False])
def test_the_wait_lasts_while_output_arrives_but_not_beyond_its_limit(monkeypatch, has_marker):
    markers, clock = output._Markers(), types.SimpleNamespace(now=0)

    def let_a_batch_arrive(timeout):
        clock.now += 1
        return bool(markers.remove(["chatter" + markers.text * (has_marker and clock.now == 20)]))

    monkeypatch.setattr(output, "time", types.SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(markers._arrival, "wait", let_a_batch_arrive)
    assert (markers.wait(1, 30), clock.now) == ((True, 20) if has_marker else (False, 30))


def test_the_wait_ends_though_a_marker_never_comes(embedded, monkeypatch):
    monkeypatch.setattr(output, "_SILENCE_SECONDS", 0.1)
    monkeypatch.setattr(output, "_WAIT_SECONDS", 3600)
    monkeypatch.setattr(output, "_mark", lambda job, marker: marked.append(marker) or 1)
    marked = []
    output.wait_until_shown(ray.get_runtime_context().get_node_id())
    assert len(marked) == 1
