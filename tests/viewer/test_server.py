"""The viewer's address, its ports, and that it stays private."""

import gc
import socket
import subprocess
import sys
import weakref
from contextlib import closing, suppress
from http.client import HTTPConnection
from unittest import mock
from urllib.request import ProxyHandler, build_opener

import gymnasium as gym
import numpy as np
import pytest
import viser

from learning import start_script
from simstate.viewer import connections
from simstate.viewer import server as servers
from simstate.viewer.server import Server, as_html
from viewer.page import HOST, connected, is_free, tab, until

CARTPOLE = "simstate/Cartpole-v0"


def port_of(server):
    return int(server.url.rpartition(":")[2])


def test_it_listens_on_this_machine_alone_and_prints_one_line(capsys, monkeypatch):
    monkeypatch.delenv(servers.HOST_VARIABLE, raising=False)
    with Server(port=0) as server:
        assert server.viser.get_host() == HOST and not is_free(port_of(server))
        with build_opener(ProxyHandler({})).open(server.url) as page:
            assert b"<html" in page.read()
    assert capsys.readouterr() == (f"viewer: http://{HOST}:{port_of(server)}\n", "")
    assert is_free(port_of(server))
    server.close()


@pytest.mark.parametrize("sent", [b"", b"\x16\x03\x01 as https begins\r\n"])
def test_a_connection_without_a_request_prints_nothing(sent, caplog):
    with Server(HOST, 0) as server, socket.create_connection((HOST, port_of(server))) as probe:
        probe.sendall(sent)
        probe.shutdown(socket.SHUT_WR)
        with suppress(ConnectionResetError):
            assert probe.recv(1) == b""
    assert not caplog.records


def test_a_port_in_use_gives_way_to_the_next(capsys):
    with socket.create_server((HOST, 0)) as other:
        port = other.getsockname()[1]
        with Server(HOST, port) as server:
            assert port < port_of(server) <= port + 100
    assert capsys.readouterr().out == f"viewer: {server.url} (port {port} is in use)\n"


def test_a_bad_address_is_an_error_and_no_hang(monkeypatch):
    with pytest.raises(ValueError, match="port must be"):
        Server(HOST, 70_000)
    with pytest.raises(ValueError, match="host is empty"):
        Server("", 0)
    monkeypatch.setenv(servers.PORT_VARIABLE, "eighty")
    with pytest.raises(ValueError, match="SIMSTATE_VIEWER_PORT must be a whole number"):
        Server(HOST)
    refusal = OSError(99, "Cannot assign requested address")
    with mock.patch("socket.create_server", side_effect=refusal):
        with pytest.raises(OSError, match="cannot listen on 'elsewhere', port 0: Cannot assign"):
            Server("elsewhere", 0)
        refusal.errno = servers.errno.EADDRINUSE
        with pytest.raises(OSError, match="ports from 65535 to 65535 in use"):
            Server(HOST, 65535)


def test_a_clients_request_for_a_share_link_opens_no_tunnel():
    own = servers._Unshared.request_share_url
    spy = mock.patch.object(servers._Unshared, "request_share_url", autospec=True, side_effect=own)
    tunnels = mock.patch("viser._viser.ViserTunnel", side_effect=AssertionError)
    with tunnels as tunnel, spy as asked, Server(HOST, 0) as server, tab(server) as send:
        send("ShareUrlRequest")
        until(lambda: asked.called)
        assert server.viser.request_share_url() is None
    assert not tunnel.called


def status_of(server, host, origin=None, path="/"):
    """Asks for the websocket as a page of `origin` does, or without one for the page."""
    headers = {"Host": host}
    if origin:
        headers |= {"Origin": origin, "Upgrade": "websocket", "Connection": "Upgrade"}
        headers |= {"Sec-WebSocket-Key": "A" * 22 + "==", "Sec-WebSocket-Version": "13"}
        headers |= {"Sec-WebSocket-Protocol": f"viser-v{viser.__version__}"}
    with closing(HTTPConnection(HOST, port_of(server))) as connection:
        connection.request("GET", path, headers=headers)
        return connection.getresponse().status


def test_only_its_own_page_gets_the_websocket(capsys):
    with Server(HOST, 0) as server:
        own = server.url.removeprefix("http://")
        for host in (own, "localhost:9000", "[::1]:9000", "localhost"):  # as ssh forwards them
            assert status_of(server, host, f"http://{host}") == 101
            assert status_of(server, host, path="/?fixedDpr=1") == 200
        for origin in ("https://other.test", "http://127.0.0.1:1", "null", f"{server.url}.test"):
            assert status_of(server, own, origin) == 403
        for name in ("other.test:8080", "localhost.test", "127.0.0.1.test"):  # that point here
            assert status_of(server, name, f"http://{name}") == status_of(server, name) == 403
        for query in ("websocket=ws://other.test", "a=1&playback%50ath=//other.test/x"):
            assert status_of(server, own, path=f"/?{query}") == 403
    (line,) = capsys.readouterr().err.splitlines()
    assert "refused a page of https://other.test" in line and "SIMSTATE_VIEWER_ORIGIN" in line


def test_a_chosen_host_takes_any_name_and_a_proxy_can_be_named(monkeypatch):
    monkeypatch.setattr(connections, "_LOCAL", ())  # as for an address that others can reach
    with Server(HOST, 0) as server:
        assert status_of(server, "lab.test:8080", "http://lab.test:8080") == 101
        assert status_of(server, "lab.test:8080", "http://other.test") == 403
    monkeypatch.undo()
    monkeypatch.setenv(connections.ORIGIN_VARIABLE, "https://Hub.test/proxy/8080/")
    with Server(HOST, 0) as server:
        for host in ("hub.test", "localhost:8080"):  # a proxy keeps the name, or replaces it
            assert status_of(server, host, "https://hub.test") == 101
            assert status_of(server, host, path="/?websocket=wss://hub.test/proxy/8080") == 200
            assert status_of(server, host, "https://other.test") == 403


def test_two_envs_in_human_mode_have_a_page_each_until_they_close(monkeypatch):
    monkeypatch.setenv(servers.PORT_VARIABLE, "0")
    batch = gym.make_vec(CARTPOLE, 2, render_mode="human", device="cpu")
    single = gym.make(CARTPOLE, render_mode="human", device="cpu")
    for env in (batch, single):
        env.reset(seed=0)
    viewers = [batch.runner.watcher, single.unwrapped._batch.runner.watcher]
    ports = [port_of(viewer.server) for viewer in viewers]
    assert "human" in single.metadata["render_modes"] and ports[0] != ports[1]
    with tab(viewers[0].server), tab(viewers[1].server):
        for env in (batch, single):
            env.reset(seed=1)
            env.step(env.action_space.sample())
            assert env.render() is None
        assert [x.stage.frame.more["counters"][2, 0] for x in viewers] == [1, 1]
        batch.close()
        assert list(map(is_free, ports)) == [True, False]
        single.step(single.action_space.sample())
        single.close()
    assert is_free(ports[1])


def test_a_page_opens_with_the_first_state_and_goes_with_a_dropped_env(monkeypatch, capsys):
    monkeypatch.setenv(servers.PORT_VARIABLE, "0")
    env = gym.make_vec(CARTPOLE, 2, render_mode="human", device="cpu")
    remade = gym.make_vec(env.spec)
    assert env.render() is None and "viewer:" not in capsys.readouterr().out
    env.reset(seed=0)
    remade.restore(env.snapshot())
    assert capsys.readouterr().out.count("viewer:") == 2
    remade.close()
    port, runner = port_of(env.runner.watcher.server), weakref.ref(env.runner)
    del env
    until(lambda: gc.collect() >= 0 and is_free(port) and runner() is None)


def test_a_tab_that_stops_reading_is_dropped(monkeypatch):
    monkeypatch.setattr(connections, "_STALLED", 0.2)
    with Server(HOST, 0) as server, tab(server, max_queue=1):
        cloud = server.viser.scene.add_point_cloud("/a", np.zeros((500_000, 3)), (0, 0, 0))

        def is_gone():
            cloud.points = 1 - cloud.points
            return not server.has_tabs

        until(is_gone)


SCRIPT = """
import threading, time
import gymnasium as gym, simstate_envs, torch
env = gym.make_vec("simstate/Cartpole-v0", 1, render_mode="human", device="cpu")
env.reset()
viewer = env.runner.watcher
while not viewer.server.has_tabs:
    time.sleep(0.01)
viewer.pace.set_paused(True)

is_drawing = threading.Event()
def draw_slowly(frame):
    is_drawing.set()
    end = time.monotonic() + 1
    while time.monotonic() < end:
        torch.ones(200, 200).cumsum(0)
    print("drawn")
viewer.stage.show = draw_slowly
viewer.jump_to_fault()  # which asks for a frame
assert is_drawing.wait(60)
"""


def test_a_script_may_end_without_closing_in_a_pause_and_while_a_frame_is_drawn():
    env = {servers.PORT_VARIABLE: "0"}
    with start_script(script=SCRIPT, launcher=["-c"], env=env, stderr=subprocess.PIPE) as script:
        try:
            url = next(x for x in script.stdout if x.startswith("viewer:")).split()[1]
            with connected(url):
                out, err = script.communicate(timeout=120)
        finally:
            script.kill()
    assert script.returncode == 0 and out.endswith("drawn\n"), err
    assert "viser" not in out + err and "Traceback" not in err


def test_without_viser_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "viser", None)
    for name in [x for x in sys.modules if x.startswith("simstate.viewer")]:
        monkeypatch.delitem(sys.modules, name)
    with pytest.raises(ImportError, match=r"pip install 'simstate\[viewer\]'"):
        gym.make_vec(CARTPOLE, 2, render_mode="human", device="cpu")
    assert "human" not in gym.make(CARTPOLE, device="cpu").metadata["render_modes"]


def test_text_stays_text():
    assert ">&lt;img src=x&gt; &amp;\\n<br>b</div>" in as_html("<img src=x> &\n", "b")
