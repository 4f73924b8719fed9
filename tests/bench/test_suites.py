import pickle

import pytest
import torch

from attnmask.bench import masks, models, race, suites
from attnmask.bench.contenders import CONTENDERS
from attnmask.bench.workloads import Workload
from tests.bench.helpers import CPU, statuses


def test_names_are_unique_and_everything_can_be_sent_to_a_process():
    assert len(suites.ENTRIES) == sum(map(len, suites.SUITES.values()))
    entries, contenders, _ = pickle.loads(pickle.dumps((suites.ENTRIES, CONTENDERS, models.CONTENDERS)))
    assert entries.keys() == suites.ENTRIES.keys() and contenders.keys() == CONTENDERS.keys()


def test_selection():
    assert list(suites.select(["main"])) == list(suites.MAIN)
    assert list(suites.select(["cross-*", "pi0-b2", "cross-700"])) == ["cross-700", "cross-pixart", "pi0-b2"]
    (name, entry), *rest = suites.select(["pi0-b2+softcap+sinks"]).items()
    assert (name, entry.workload.softcap, entry.workload.sinks, rest) == ("pi0-b2+softcap+sinks", 2.0, True, [])
    for name, entry in suites.ENTRIES.items():
        assert suites.select([name]) == {name: entry}


def test_scaling_down_keeps_what_a_workload_is_about():
    for _, w in suites.ENTRIES.values():
        if isinstance(w, Workload):
            small = w.scaled_down()
            assert (small.dim, small.group, small.bias, small.dtype) == (w.dim, w.group, w.bias, "fp32")
            assert (small.q_len == small.kv_len) == (w.q_len == w.kv_len)
            assert small.batch * small.heads * small.q_len * small.kv_len < 1e7
            for rule in small.mask(small.batch, small.q_len, small.kv_len).values():
                assert not torch.is_tensor(rule) or rule.shape == (small.batch, small.kv_len)[: rule.dim()]


def test_shared_prefix_is_2000_tokens_and_8_times_300():
    w = suites.EXTRA["shared-prefix"]
    assert masks.shared_prefix(w.batch, w.q_len, w.kv_len)["branch_ids"][0].bincount().tolist() == [2000] + [300] * 8


def test_who_races_by_default():
    gpu, entry = torch.device("cuda"), suites.ENTRIES["pi0-b2"]
    peers = {"cudnn", "efficient", "flash", "plain", "flex", "flex-tuned", "fa2", "fa3", "fa3-fwd", "fa4"}
    ours = {"attnmask", "attnmask-cuda", "attnmask-triton", "attnmask-dense"}
    assert set(race.Field().names(entry, gpu)) == peers | ours
    assert race.Field(only=["fa*"], skip=["fa3*"]).names(entry, gpu) == ["fa2", "fa4"]
    assert "attnmask-varlen" in race.Field().names(suites.ENTRIES["base+sinks"], CPU)
    assert race.Field().names(suites.ENTRIES["swin-t"], gpu) == ["attnmask", "stock"]


@pytest.mark.slow
@pytest.mark.parametrize("name", models.MODELS)
def test_enabled_models_match_stock_and_leave_it_alone(name):
    model = models.MODELS[name].scaled_down()
    pytest.importorskip(model.library)
    arena = model.arena(CPU)
    trials = {who: arena.trial(make(arena), model.phases[0]) for who, make in models.CONTENDERS.items()}
    for who, trial in trials.items():
        assert trial.check() < arena.tolerance
        with torch.profiler.profile() as profile:
            trial.call()
        assert any(event.name == "attnmask::_fwd" for event in profile.events()) == (who == "attnmask")


@pytest.mark.slow
def test_a_model_with_other_attention_is_caught_in_bf16(monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.setattr(models.Model, "dtype", torch.bfloat16)

    def without_its_mask(arena):
        model = models.CONTENDERS["attnmask"](arena)
        model.register_forward_pre_hook(lambda _, a, kw: (a, kw | {"attention_mask": None}), with_kwargs=True)
        return model

    assert statuses(models.MODELS["gemma-pi0"].scaled_down(), without_its_mask) == ["wrong"]
