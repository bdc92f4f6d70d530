"""Real processes for tests to kill, freeze and stop."""

import asyncio
import multiprocessing
import os
import signal
from importlib import import_module

from pgdrain import Worker
from tests.support.queue import eventually, seconds

# Forked from a server that has done the imports, a process starts in milliseconds.
_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(["structlog", "pytest", __name__])


class Processes:
    """Starts async functions in processes of their own, and kills those left when it is closed."""

    def __init__(self):
        self._started = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._started:
            process.kill()
            process.join()

    def start(self, function, *arguments, **options):
        process = _forks.Process(target=_run, args=(function, arguments, options), daemon=True)
        process.start()
        self._started.append(process)
        return process


def _run(function, arguments, options):
    asyncio.run(function(*arguments, **options))


def freeze(process):
    os.kill(process.pid, signal.SIGSTOP)


def thaw(process):
    os.kill(process.pid, signal.SIGCONT)


async def ended(process):
    await eventually(lambda: not process.is_alive())


async def kill(process):
    process.kill()
    await ended(process)


async def work(url, module, **options):
    """Run the `service` of a module until SIGTERM."""
    terminated = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminated.set)
    worker = Worker(url, import_module(module).service, poll_interval=seconds(0.1), **options)
    await worker.start()
    await terminated.wait()
    await worker.stop()


async def drain(url, module):
    await Worker(url, import_module(module).service).drain(budget=seconds(100))
