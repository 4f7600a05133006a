import threading

import pytest

from tests.servers.mock import Loopback
from tutelage import ServerError, UsageError
from tutelage.servers import client as module
from tutelage.servers.client import Client
from tutelage.servers.flight import Flight

PATH = "/v1/completions"


@pytest.fixture
def pauses(monkeypatch):
    taken = []
    monkeypatch.setattr(module, "time", type("Clock", (), {"sleep": taken.append}))
    return taken


@pytest.fixture
def server():
    with Loopback(lambda path, body: {"echo": body}) as made:
        yield made


def client(server, timeout=30, retries=3):
    return Client(server.url, "teacher", timeout=timeout, retries=retries)


@pytest.mark.parametrize("fault", [408, 429, 500, 502, 503, "drop", "cut", "lose"])
def test_passing_faults_are_survived(server, pauses, fault):
    server.fail(fault, fault)
    assert client(server).call(PATH, [1]) == {"echo": [1]}
    assert len(server.requests) == 3
    assert pauses == ([7, 7] if fault == 429 else [0.5, 1])


def test_retries_and_pauses_are_bounded(server, pauses):
    server.down = True
    with pytest.raises(ServerError, match=r"cannot be reached.*9 attempt"):
        client(server, retries=8).call(PATH, {})
    assert len(server.requests) == 9 and pauses == [0.5, 1, 2, 4, 8, 16, 30, 30]


def test_a_request_that_hangs_times_out(server, pauses):
    server.fail("hang", "hang")
    with pytest.raises(ServerError, match=r"did not answer in 0.05 s \(2 attempt"):
        client(server, timeout=0.05, retries=1).call(PATH, {})


@pytest.mark.parametrize("status", [400, 404, 307])
def test_refusals_and_redirects_are_neither_repeated_nor_followed(server, status):
    server.fail(status)
    with pytest.raises(ServerError, match=f"{status}: Out of order"):
        client(server).call(PATH)
    assert len(server.requests) == 1


@pytest.mark.parametrize(("status", "attempts"), [(400, 1), (500, 4)])
def test_an_error_under_status_200_is_an_error(server, pauses, status, attempts):
    server.tamper = lambda _: {"error": {"message": "The engine is dead", "code": status}}
    with pytest.raises(ServerError, match=f"{status}: The engine is dead"):
        client(server).call(PATH, {})
    assert len(server.requests) == attempts


def test_the_key_is_sent_and_never_shown(server, monkeypatch):
    monkeypatch.setenv("TUTELAGE_TEACHER_API_KEY", "sesame\n")
    server.key = "sesame"
    assert client(server).call(PATH, 1) == {"echo": 1}
    server.key = "another"
    with pytest.raises(ServerError, match=r"Bearer \*\*\* is not valid. Check TUTELAGE_TEACHER_API_KEY"):
        client(server).call(PATH, 1)
    monkeypatch.setenv("TUTELAGE_TEACHER_API_KEY", "ses\name")
    with pytest.raises(UsageError, match="odd character") as caught:
        client(server)
    assert "ame" not in str(caught.value)


@pytest.mark.parametrize("form", ["http://me:sesame@{}", "http://{}/v1?key=sesame", "http://{}#sesame", "sesame://{}"])
def test_a_url_that_may_hold_a_secret_is_refused_without_being_repeated(server, form):
    with pytest.raises(UsageError, match="URL must be like") as caught:
        Client(form.format(server.url.removeprefix("http://")), "teacher", timeout=1, retries=0)
    assert "sesame" not in str(caught.value)


@pytest.mark.parametrize("ending", ["/", "/v1", "/v1/", "/v1/completions"])
def test_the_usual_endings_of_a_url_are_understood(server, ending):
    assert Client(server.url + ending, "teacher", timeout=1, retries=0).url == server.url


def test_a_servers_words_cannot_steer_the_terminal(server):
    assert client(server).quote("a\x1b[2J\nb") == r"a\x1b[2J\nb"


def test_jobs_run_together_and_keep_their_order():
    barrier = threading.Barrier(3, timeout=60)
    flight = Flight([lambda n=n: (barrier.wait(), n)[1] for n in range(6)], 3)
    assert [flight.result(n) for n in range(6)] == list(range(6))


def test_the_first_failure_ends_the_flight():
    started = []
    flight = Flight([lambda: 1 / 0, lambda: started.append(1)], 1)
    with pytest.raises(ZeroDivisionError):
        flight.result(1)
    assert not started
