"""Runs a script's `main(arguments)` again and again, each time in a fork, which spares the imports.

    python killable_job.py SCRIPT [MODULE...]

Each line of input is `[arguments, commit, step]`. The run's pid is printed, and later its exit
code. Unless `commit` is null, it kills itself in its commit of that number, after `step` calls that
change the storage.
"""

import importlib
import json
import os
import runpy
import signal
import sys
import traceback
from importlib.util import find_spec

from aiodata.io.writing.part_set import PartSet
from aiodata.storage.files import LocalFolder
from aiodata.storage.remote.folder import RemoteFolder

STEPS = 5  # the moments in a commit, from before the manifest is stored to after the rename


def die_in_commit(commits, steps):
    def step():
        nonlocal steps
        if commits < 0 and (steps := steps - 1) < 0:
            os.kill(os.getpid(), signal.SIGKILL)

    def before(owner, name, action):
        method = getattr(owner, name)

        async def call(*args):
            action()
            return await method(*args)

        setattr(owner, name, call)

    def begin_commit():
        nonlocal commits
        commits -= 1

    before(PartSet, "_commit", begin_commit)
    for name in ("put", "rename", "sync"):  # `put` itself renames and syncs
        before(LocalFolder, name, step)
    if find_spec("s3fs"):
        from aiodata.storage.remote.stores.s3 import S3Store

        for name in ("put", "copy_or_move", "remove"):
            before(S3Store, name, step)
    before(RemoteFolder, "sync", step)


def serve(script, *modules):
    main = runpy.run_path(script)["main"]
    for module in modules:
        importlib.import_module(module)
    for line in sys.stdin:
        arguments, commit, step = json.loads(line)
        if not (pid := os.fork()):
            try:
                sys.stdout = sys.stderr
                if commit is not None:
                    die_in_commit(commit, step)
                main(arguments)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        print(pid, flush=True)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
