import pytest

from tests.distributed.world import World


@pytest.fixture(scope="package")
def on_ranks(tmp_path_factory):
    """`on_ranks(3, function, *args)` runs the function on each rank of a world of 3."""
    worlds = {}

    def run(size, function, *args, backend="gloo"):
        worlds.setdefault((size, backend), World(size, backend, tmp_path_factory)).run(function, *args)

    yield run
    for world in worlds.values():
        world.stop()
