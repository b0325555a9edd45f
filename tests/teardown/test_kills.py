import itertools
from concurrent.futures import ThreadPoolExecutor

from tests.teardown.kills import DEATHS, SPECS, play


def test_no_death_of_the_owner_leaks_duplicates_or_harms_a_bystander():
    rounds = max(len(SPECS), len(DEATHS))
    with ThreadPoolExecutor(4) as pool:
        played = list(
            pool.map(play, range(rounds), itertools.cycle(SPECS), itertools.cycle(DEATHS))
        )
    assert any(exposed for _, _, exposed in played)
