"""Mozilla's own Firefox, which Playwright cannot drive, by the WebDriver BiDi protocol."""

import json
import subprocess
from contextlib import contextmanager

from websockets.sync.client import connect

from tests.support import free_port, stop, wait_for_port

PREFERENCES = {
    "network.dns.disabled": True,
    "network.trr.mode": 5,  # no DNS over HTTPS either
    "network.proxy.type": 0,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "toolkit.telemetry.enabled": False,
}


class Tab:
    """The few methods of Playwright's `Page` that the tests use in both browsers."""

    def __init__(self, socket):
        self._socket = socket
        self._send("session.new", capabilities={})
        self._context = self._send("browsingContext.create", type="tab")["context"]

    def _send(self, method, **params):
        self._socket.send(json.dumps({"id": 1, "method": method, "params": params}))
        answer = json.loads(self._socket.recv(timeout=240))
        assert answer["type"] == "success", answer
        return answer["result"]

    def set_viewport_size(self, size):
        self._send("browsingContext.setViewport", context=self._context, viewport=size)

    def goto(self, url):
        self._send("browsingContext.navigate", context=self._context, url=url, wait="complete")

    def reload(self):
        self._send("browsingContext.reload", context=self._context, wait="complete")

    def go_back(self):
        self._send("browsingContext.traverseHistory", context=self._context, delta=-1)

    def go_forward(self):
        self._send("browsingContext.traverseHistory", context=self._context, delta=1)

    def evaluate(self, expression):
        found = self._send(
            "script.evaluate",
            expression=f"JSON.stringify(({expression}) ?? null)",
            target={"context": self._context},
            awaitPromise=False,
        )
        assert found["type"] == "success", found
        return json.loads(found["result"]["value"])


@contextmanager
def firefox_tab(program, profile):
    lines = (f'user_pref("{key}", {json.dumps(value)});\n' for key, value in PREFERENCES.items())
    (profile / "user.js").write_text("".join(lines))
    port = free_port()
    flags = "--headless", "--no-remote", "--profile", profile, "--remote-debugging-port", str(port)
    with (profile / "log").open("w") as log:
        process = subprocess.Popen(
            [program, *flags], stdout=log, stderr=log, start_new_session=True
        )
    try:
        wait_for_port(port, process)
        with connect(f"ws://127.0.0.1:{port}/session", proxy=None, open_timeout=240) as socket:
            yield Tab(socket)
    finally:
        stop(process)
        process.wait()
