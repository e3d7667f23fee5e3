"""A loaded module and its original stay in step through any sequence of things that users do."""

import pytest

from tests.support.stateful import MODELS, CacheRun, Run

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= 5)) for seed in range(40)])
@pytest.mark.long
def test_random_actions_change_both_alike(seed):
    kind = [*MODELS, CacheRun][seed % 5]
    run = CacheRun(seed) if kind is CacheRun else Run(seed, kind)
    try:
        run.go(14)
    except Exception as error:
        error.add_note(" | ".join(run.log))
        raise
