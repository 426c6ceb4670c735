import copy
import pickle

import pytest

from aiodata import (
    AutoShardPolicy,
    AutotuneOptions,
    Dataset,
    DistributeOptions,
    OptimizationOptions,
    Options,
)
from aiodata.plan.optimizer import RULES, SHARD_PUSHDOWN
from support import optimizing


def test_defaults():
    options = Options()
    assert options.deterministic is None
    assert options.max_unacked == 100_000
    assert options.distribute.auto_shard_policy is AutoShardPolicy.AUTO
    autotune = options.autotune
    assert (autotune.enabled, autotune.cpu_budget, autotune.ram_budget) == (True, None, 256 << 20)
    assert {getattr(options.optimization, rule) for rule in optimizing.RULES} == {None}


def test_every_switch_has_a_rule_and_every_rule_a_switch():
    assert sorted(rule.name for rule in (*RULES, SHARD_PUSHDOWN)) == sorted(optimizing.RULES)
    assert len(optimizing.RULES) == 14


def test_a_tf_data_snippet_runs():
    options = Options()
    options.experimental_optimization.map_fusion = True
    options.experimental_distribute.auto_shard_policy = AutoShardPolicy.DATA
    options.experimental_deterministic = False
    assert options == Options(
        deterministic=False,
        optimization=OptimizationOptions(map_fusion=True),
        distribute=DistributeOptions(auto_shard_policy="data"),
    )
    assert Options().optimization.map_fusion is None


@pytest.mark.parametrize("given", ["FILE", "file", "File", 1, AutoShardPolicy.FILE])
def test_a_policy_is_taken_by_name_or_number(given):
    assert DistributeOptions(auto_shard_policy=given).auto_shard_policy is AutoShardPolicy.FILE


@pytest.mark.parametrize(
    ("kind", "name", "value", "error"),
    [
        (Options, "deterministic", 1, TypeError),
        (Options, "max_unacked", 0, ValueError),
        (Options, "optimization", {"map_fusion": True}, TypeError),
        (Options, "autotune", True, TypeError),
        (OptimizationOptions, "map_fusion", "yes", TypeError),
        (DistributeOptions, "auto_shard_policy", "files", ValueError),
        (DistributeOptions, "auto_shard_policy", 7, ValueError),
        (DistributeOptions, "auto_shard_policy", True, TypeError),
        (AutotuneOptions, "cpu_budget", 0, ValueError),
        (AutotuneOptions, "ram_budget", "1GB", TypeError),
    ],
)
def test_a_bad_value_is_refused_with_its_name(kind, name, value, error):
    for attempt in (lambda: kind(**{name: value}), lambda: setattr(kind(), name, value)):
        with pytest.raises(error) as caught:
            attempt()
        assert name in str(caught.value) and repr(value) in str(caught.value)


def test_a_misspelt_option_is_refused_with_a_guess():
    with pytest.raises(AttributeError, match="did you mean 'map_fusion'"):
        Options().optimization.map_fussion = True
    with pytest.raises(AttributeError, match="did you mean 'deterministic'"):
        _ = Options().determinstic
    with pytest.raises(TypeError, match="it has enabled, cpu_budget, ram_budget"):
        AutotuneOptions(zzz=1)


def test_an_option_in_the_wrong_group_is_pointed_to_its_own():
    with pytest.raises(TypeError, match="did you mean 'optimization.map_fusion'"):
        Options(map_fusion=True)


def test_completion_offers_the_options():
    assert {"deterministic", "optimization", "merge"} <= set(dir(Options()))


def test_none_puts_an_option_back():
    options = AutotuneOptions(ram_budget=1)
    options.ram_budget = None
    assert options == AutotuneOptions()


def test_field_by_field_the_last_one_set_wins():
    first = Options(deterministic=False, autotune=AutotuneOptions(cpu_budget=2, enabled=False))
    last = Options(autotune=AutotuneOptions(enabled=True))
    assert Dataset.range(3).with_options(first).skip(1).with_options(last).options() == Options(
        deterministic=False, autotune=AutotuneOptions(cpu_budget=2)
    )


def test_options_on_one_branch_cover_the_whole_pipeline():
    branch = Dataset.range(3).with_options(optimizing.only("map_fusion"))
    assert "[map_fusion]" in Dataset.zip(branch, Dataset.range(3).map(abs).map(abs)).explain()


def test_a_dataset_keeps_its_own_copy():
    options = Options()
    dataset = Dataset.range(3).with_options(options)
    options.optimization.map_fusion = True
    dataset.options().autotune.enabled = False
    assert dataset.options() == Options()


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_is_equal_and_independent(clone):
    options = Options(max_unacked=5, optimization=OptimizationOptions(map_fusion=False))
    twin = clone(options)
    assert twin == options
    twin.optimization.map_fusion = True
    assert twin != options


def test_repr_shows_what_was_set():
    options = Options(autotune=AutotuneOptions(cpu_budget=2))
    assert repr(options) == "Options(autotune=AutotuneOptions(cpu_budget=2))"
