"""slimgrad's side channel, over the key-value server at which Horovod's ranks have met."""

import os
import sys
import threading
import traceback
from contextlib import closing
from http import HTTPStatus
from http.client import HTTPConnection

from horovod.torch import mpi_ops

from slimgrad.comm.side_channel import SideChannel


class _Rendezvous:
    def __init__(self, scope: str, host: str, port: int) -> None:
        self._scope, self._host, self._port = scope, host, port
        self._script = threading.get_ident()

    def post(self, key: str, text: str) -> None:
        self._request("PUT", key, text)

    def read(self, key: str) -> str | None:
        return self._request("GET", key)

    def collectives(self) -> dict[str, int]:
        """Horovod keeps no count, but its waits show in the stack."""
        top = sys._current_frames().get(self._script)
        frames = [frame for frame, _ in traceback.walk_stack(top)] if top else []
        waits = mpi_ops.synchronize.__code__, mpi_ops.barrier.__code__
        return {"waiting": any(frame.f_code in waits for frame in frames[:2])}

    def may_be_waiting(self) -> bool:
        return True

    def abandon(self) -> None:
        """Horovod's shutdown fails whatever is under way."""

    def _request(self, verb: str, key: str, body: str | None = None) -> str | None:
        with closing(HTTPConnection(self._host, self._port, timeout=10)) as connection:
            connection.request(verb, f"/{self._scope}/{key}", body)
            response = connection.getresponse()
            return response.read().decode() if response.status == HTTPStatus.OK else None


def over_rendezvous(scope: str) -> SideChannel | None:
    """Under MPI there is no such server."""
    host, port = (os.environ.get(f"HOROVOD_GLOO_RENDEZVOUS_{key}") for key in ("ADDR", "PORT"))
    return _Rendezvous(scope, host, int(port)) if host and port else None
