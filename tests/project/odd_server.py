"""A server on no SDK, which can send what an SDK would not.

Its tool `say` answers with the bytes that it is given, as Latin-1. As a program, it takes its list
of tools, and what to do at `server/discover`: "refuse", "exit", or "linger" until the next line.
"""

import json
import sys


def answer(request, tools):
    method, params = request["method"], request.get("params", {})
    if method == "initialize":
        about = {"name": "odd", "version": "1"}
        said = {"protocolVersion": "2025-03-26", "capabilities": {"tools": {}}, "serverInfo": about}
        result = json.dumps(said).encode()
    elif method == "tools/list":
        result = json.dumps({"tools": tools}).encode()
    elif method == "tools/call":
        result = params["arguments"]["text"].encode("latin-1")
    else:
        error = {"code": -32601, "message": "Method not found"}
        return json.dumps({"jsonrpc": "2.0", "id": request["id"], "error": error}).encode()
    return b'{"jsonrpc": "2.0", "id": %b, "result": %b}' % (
        json.dumps(request["id"]).encode(),
        result,
    )


if __name__ == "__main__":
    for line in sys.stdin:
        request = json.loads(line)
        if request["method"] == "server/discover" and sys.argv[2] != "refuse":
            if sys.argv[2] == "linger":
                next(sys.stdin)
            sys.exit("expected initialize")
        if "id" in request:
            sys.stdout.buffer.write(
                b"\xef\xbb\xbf" + answer(request, json.loads(sys.argv[1])) + b"\n"
            )
            sys.stdout.flush()
