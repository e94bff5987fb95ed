"""The command, in a process that is forked from one which has done its imports.

Those take most of a short command's time. `warm.py serve SOCKET` is that process, and
`warm.py run SOCKET ...` lends it its own streams, folder and environment for one command.
"""

import marshal
import os
import socket
import sys

OURS = "coding.cli.app coding.cli.run backends.providers.router backends.stores.sqlite"
THEIRS = "anyio._backends._asyncio cattrs genai_prices.data httpcore2 openai.resources.chat"


def run(address, *arguments):
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(address)
        socket.send_fds(server, [b"."], [0, 1, 2])
        server.sendall(marshal.dumps((arguments, os.getcwd(), dict(os.environ))))
        sys.exit(server.recv(1)[0])


def serve(address):
    import gc
    import select
    from contextlib import suppress

    from effectagent.lazy import load

    sys.modules["trio"] = None  # As the command has it.
    for name in [*(f"effectagent.{each}" for each in OURS.split()), *THEIRS.split()]:
        with suppress(ImportError):  # The command loads whatever else it needs.
            load(name)
    gc.freeze()
    listener = socket.create_server(address, family=socket.AF_UNIX)
    print("ready", flush=True)
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:  # Until the tests end.
        with listener.accept()[0] as client:
            if not os.fork():
                command(client)
    with suppress(ChildProcessError):
        while True:
            os.wait()


def command(client):
    if child := os.fork():
        client.send(bytes([os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) % 256]))
        os._exit(0)
    for number, stream in enumerate(socket.recv_fds(client, 1, 3)[1]):
        os.dup2(stream, number)
        os.close(stream)
    with client.makefile("rb") as request:
        sys.argv[1:], folder, environment = marshal.load(request)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    from effectagent.coding.cli import main

    main()


if __name__ == "__main__":
    {"run": run, "serve": serve}[sys.argv[1]](*sys.argv[2:])
