"""The three ways to run a function."""

from functools import partial

import gradloom as gl

# Raises where a plain `gl.compile` would fall back, so a test cannot pass without replaying.
replayed = partial(gl.compile, fullgraph=True)


def deferred(function):
    return gl.defer()(function)


def by_replay(function):
    """Calls a function without effects until its result comes from a replay."""
    compiled = replayed(function)

    def call(*arguments):
        for _ in range(3):
            runs, result = python_runs(compiled), compiled(*arguments)
            if python_runs(compiled) == runs:
                return result
        raise AssertionError("three calls were all traced")

    return call


MODES = {"eager": lambda function: function, "deferred": deferred, "compiled": gl.compile}


def on_one_thread(program, *arguments):
    """Which makes no waves, and begins no plan early."""
    threads = gl.get_num_threads()
    gl.set_num_threads(1)
    try:
        return program(*arguments)
    finally:
        gl.set_num_threads(threads)


def python_runs(compiled):
    """How many calls were no replays. A counter in the function would itself prevent them."""
    return getattr(compiled, "_compiled", compiled)._misses.total()
