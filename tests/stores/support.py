import select
import socket
import socketserver
import sqlite3
import struct
import threading
from contextlib import closing, suppress

from effectagent import run_sync
from effectagent.domain import Record, SessionInfo, StoreError
from effectagent.domain.log import Began
from effectagent.kernel import Interpreter, service
from effectagent.layers import store
from effectagent.services import Store

STORE = service(Store)
RECORD = Record("a", Began())
FILL = STORE.create(SessionInfo("s", "s")).bind(lambda _: STORE.append("s", [RECORD], 0, None))


def on(db, program, *layers):
    return run_sync(program, Interpreter(store(db), *layers))


def problem(db, program=FILL, *layers):
    error = on(db, program, *layers).failure()
    assert type(error) is StoreError and "\n" not in error.message
    return error.message


def sql(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        return connection.execute(statement).fetchall()


class Cutter(socketserver.ThreadingTCPServer):
    """A proxy on loopback that passes `left` messages on, either way, and loses the next one.

    It then resets the connection, or if that is to be `torn`, sends half and closes it.
    """

    daemon_threads = True

    def __init__(self, target, how):
        super().__init__(("127.0.0.1", 0), None)
        self.target, self.how, self.left, self.port = target, how, -1, self.server_address[1]
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def finish_request(self, client, _):
        with client, socket.create_connection(("127.0.0.1", self.target)) as server:
            with suppress(ConnectionError):
                self.relay({client: server, server: client})
            if self.how == "reset":
                client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    def relay(self, other):
        while data := (source := select.select(other, [], [])[0][0]).recv(1 << 16):
            if data == b"X\0\0\0\4":  # A goodbye, which may come after the next round has begun.
                return
            self.left -= 1
            if self.left == -1:
                other[source].sendall(data[: len(data) // 2] if self.how == "torn" else b"")
                return
            other[source].sendall(data)
