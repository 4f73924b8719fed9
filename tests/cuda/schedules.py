"""Ways to steer and to watch the heuristics, so that short inputs take the paths of long ones."""

from attnmask.backends.cuda import heuristics, passes
from attnmask.core import gpu

KINDS = ["few", "short_spans", "long_spans"]


def use_gpu(monkeypatch, sms):
    monkeypatch.setattr(gpu.driver, "find", lambda device: gpu.H100._replace(sms=sms, l2_bytes=2**20))


def use_tilings(monkeypatch, kind, splits=1):
    def launches(table, sizes, gpu, work):
        launch = heuristics._launch(table, sizes, gpu, work, kind)
        count = max(min(splits, work.max_splits), 1)
        return (launch._replace(splits=count, draws_tickets=launch.draws_tickets or count > 1),)

    monkeypatch.setattr(heuristics, "_launches", launches)
    for name in "by_query", "by_key":
        monkeypatch.setattr(heuristics, name, getattr(heuristics, name).__wrapped__)


def watch_launches(monkeypatch):
    """A dict that gets each tiled kernel's latest launches, by its name."""
    seen, run = {}, passes._run

    def watched(kernel, call, described, tensors, launches):
        seen[kernel.__name__] = launches
        run(kernel, call, described, tensors, launches)

    monkeypatch.setattr(passes, "_run", watched)
    return seen


def watch_scratch(monkeypatch):
    """A list that gets each fp32 tensor of four axes or more that a pass allocates."""
    seen, allocate = [], passes._fp32

    def watched(beside, *shape):
        x = allocate(beside, *shape)
        seen.extend([x] if len(shape) > 3 else [])
        return x

    monkeypatch.setattr(passes, "_fp32", watched)
    return seen
