import itertools
from concurrent.futures import ThreadPoolExecutor

from tests.teardown.kills import DEATHS, SPECS, play


def test_no_death_of_the_owner_leaks_duplicates_or_harms_a_bystander():
    games = [(kind, False) for kind in SPECS] + [("node", True), ("race", True)]
    kinds, keeps = zip(*games, strict=True)
    with ThreadPoolExecutor(4) as pool:
        played = list(pool.map(play, itertools.count(), kinds, itertools.cycle(DEATHS), keeps))
    assert any(exposed for *_, exposed in played)
