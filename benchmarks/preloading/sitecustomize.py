"""Hands verl's launcher and Ray's workers over to fork_server.py, which puts this folder on their PYTHONPATH."""

import os
import sys

arguments = sys.orig_argv[1:]
if arguments[:1] == ["-u"]:
    arguments = arguments[1:]
is_launcher = arguments[:2] == ["-m", "verl.trainer.main_ppo"]
is_worker = bool(arguments) and arguments[0].endswith("/default_worker.py")

if (is_launcher or is_worker) and os.environ.get("PRELOAD_BIN") == os.path.dirname(sys.executable):
    import json
    import socket

    server = socket.socket(socket.AF_UNIX)
    server.connect(os.environ["PRELOAD_SOCKET"])
    socket.send_fds(server, [b"."], [0, 1, 2])
    request = {"arguments": arguments, "cwd": os.getcwd(), "environment": dict(os.environ), "path": sys.path}
    server.sendall(json.dumps(request).encode() + b"\n")
    status = server.recv(1) or b"\1"
    os._exit(status[0])
