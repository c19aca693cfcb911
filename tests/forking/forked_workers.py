"""Workers that are forked from one process which has done their imports. A real one takes ten seconds over those.

A fork has the caller's streams, folder and environment, leads its own process group, and runs the worker's `main`.
The tests of jobs and of ranks start real ones.

    test or server ──its streams──▶ template ──fork──▶ keeper ──fork──▶ worker
                   ◀──the worker's pid, then its exit status──┘
"""

import json
import os
import select
import signal
import socket
import socketserver
import sys
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

ADDRESS = "FORKED_WORKERS_ADDRESS"  # The variable that names the template's socket.
SHORT_ROUNDS = {"_BLOCK_MS": 2.0, "_BUDGET_S": 0.1}  # No test judges a speed, so none needs to measure one well.


class ForkedWorker:
    """In place of `start_worker`, with as much of Popen as a Job uses."""

    kind = "run"

    def __init__(self, *, preload=False):
        (its_input, writing), (reading, its_output) = os.pipe(), os.pipe()
        self.stdin, self.stdout, self.returncode = os.fdopen(writing, "wb"), os.fdopen(reading, "rb"), None
        with socket.socket(socket.AF_UNIX) as link:
            link.connect(os.environ[ADDRESS])
            socket.send_fds(link, [b"."], [its_input, its_output, 2])
            link.sendall(json.dumps([self.kind, os.getpid(), str(Path.cwd()), dict(os.environ)]).encode() + b"\n")
            self._keeper = link.makefile("rb", buffering=0)
        os.close(its_input)
        os.close(its_output)
        self.pid = int(self._keeper.readline())

    def poll(self):
        return self.wait() if select.select([self._keeper], [], [], 0)[0] else None

    def wait(self):
        if self.returncode is None:
            self.returncode = int(self._keeper.readline())
        return self.returncode


class ForkedPredictionWorker(ForkedWorker):
    """In place of `start_prediction_worker`."""

    kind = "prediction"

    def kill(self):
        os.kill(self.pid, signal.SIGKILL)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stdin.close()
        self.stdout.close()
        self.wait()


class Keeper(socketserver.StreamRequestHandler):
    def handle(self):
        _, streams, *_ = socket.recv_fds(self.request, 1, 3)
        kind, parent, folder, environment = json.loads(self.rfile.readline())
        if pid := os.fork():
            for stream in streams:
                os.close(stream)
            status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            with suppress(BrokenPipeError):  # A spare worker ends after its server.
                self.wfile.write(b"%d\n" % status)
            return
        os.setsid()
        self.wfile.write(b"%d\n" % os.getpid())  # Only now can its group be killed.
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
            os.close(stream)
        os.chdir(folder)
        os.environ.clear()
        os.environ.update(environment)
        if kind == "run":
            worker.main(str(parent))
        else:
            prediction_worker.main(parent)
        os._exit(0)


class Template(socketserver.ForkingMixIn, socketserver.UnixStreamServer):
    pass


if __name__ == "__main__":
    with Template(sys.argv[1], Keeper) as template:
        print("listening", flush=True)
        from lanework.workbench.jobs import prediction_worker, worker

        worker._preload()
        for name in prediction_worker._NEEDED_BY_ALL:
            prediction_worker._preload(name)
        prediction_worker._NEEDED_BY_SOME = ()
        with patch.multiple("lanework.engine.measure.timing", **SHORT_ROUNDS):
            template.serve_forever()
