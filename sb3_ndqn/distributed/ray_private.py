"""All the names that we take from Ray's insides. If a release of Ray moves one, this raises, and nothing starts."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from sb3_ndqn.overrides import replaced

_VARIABLES = ("RAY_USAGE_STATS_ENABLED", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER")  # the second counts on Linux too


@contextmanager
def kept_private() -> Iterator[None]:
    """A Ray started in here listens on loopback alone, and contacts no one."""
    with ExitStack() as stack:
        stack.callback(os.environ.update, {name: os.environ[name] for name in _VARIABLES if name in os.environ})
        for name in _VARIABLES:
            os.environ[name] = "0"
            stack.callback(os.environ.pop, name, None)
        from ray._private import node, ray_constants

        # Even with the dashboard and reporting off, its process would ask the clouds' metadata addresses where it is.
        stack.enter_context(replaced(node.Node, "start_api_server", lambda *_, **__: None))
        stack.enter_context(replaced(ray_constants, "ENABLE_RAY_CLUSTER", False))
        yield


def on_installed_packages() -> AbstractContextManager[object]:
    """The workers of a Ray that is started or joined in here run on what their node has installed.

    Under `uv run`, Ray would instead pack the working folder with all its logs, and have uv install it for each node.
    """
    from ray._private import ray_constants

    return replaced(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False)
