import pytest

import tpukit
from tests.scenes import (
    A,
    after,
    api,
    creates,
    eventually,
    everything,
    foreign_node,
    names,
    press_ctrl_c,
    small,
)
from tpukit import ConflictError, TeardownError, TpukitWarning

both_kinds = pytest.mark.parametrize("spec", [small(), small().queued()], ids=["node", "queued"])


@both_kinds
def test_leaving_the_block_confirms_that_it_is_gone(sim, spec):
    sim.delay(create=60, delete=120)
    with spec as tpu:
        assert (tpu.state, tpu.protection) == ("READY", "guard")
    assert (tpu.state, everything(sim)) == ("DELETED", [])


@both_kinds
@pytest.mark.parametrize("error", [ValueError("mine"), KeyboardInterrupt(), SystemExit(2)])
def test_an_exception_tears_down_and_passes_through(sim, spec, error):
    with pytest.raises(type(error)) as caught, spec:
        raise error
    assert caught.value is error
    assert everything(sim) == []


@pytest.mark.parametrize("end", [lambda spec: spec.__enter__(), lambda spec: spec.create()])
def test_ctrl_c_in_mid_creation_withdraws_it(sim, end):
    sim.delay(create=300, delete=30)
    after(sim, 10, press_ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        end(small())
    assert (len(creates(sim)), sim.nodes()) == (1, [])


def test_a_timeout_withdraws_only_what_that_call_sent(sim):
    sim.delay(create=300)
    with pytest.raises(tpukit.WaitTimeoutError):
        small().name("mine").create(timeout="1m")
    assert sim.nodes() == []
    small().name("earlier").create(wait=False)
    with pytest.raises(tpukit.WaitTimeoutError):
        small().name("earlier").create(timeout="1m")
    assert names(sim.nodes()) == ["earlier"]


@both_kinds
def test_a_lost_reply_neither_duplicates_nor_orphans(sim, spec):
    sim.lose_reply(method="POST")
    with spec:
        sim.lose_reply(method="DELETE")
    assert (len(sim.history()), everything(sim)) == (1, [])


def test_a_stockout_behind_a_lost_reply_is_still_a_stockout(sim):
    sim.delay(create=20)
    sim.stockout()
    sim.lose_reply(method="POST")
    with pytest.raises(tpukit.CapacityError):
        small().create()


def test_a_create_that_takes_effect_after_the_block_is_still_removed(sim):
    sim.lose_reply(method="POST", appear_after=300)
    with small():
        pass
    eventually(lambda: len(sim.history()) == 2 and not sim.nodes(), sim)


def test_a_create_that_is_never_answered_stays_open_for_ten_minutes(sim):
    sim.lose_reply(method="POST", times=7, appear_after=500)
    with pytest.raises(tpukit.CloudError) as caught:
        small().create()
    assert "ten minutes" in caught.value.__notes__[0]
    eventually(lambda: sim.history() and not sim.nodes(), sim)


def test_a_name_in_use_is_refused_and_left_alone(sim):
    foreign_node(sim, "theirs")
    small().name("mine").create()
    for name in ("theirs", "mine"):
        with pytest.raises(ConflictError, match="exists"), small().name(name):
            pass
    assert names(sim.nodes()) == ["mine", "theirs"]


def test_a_namesake_that_took_its_place_is_left_alone(sim):
    with small().name("n"):
        api(sim, "DELETE", "nodes/n")
        foreign_node(sim, "n")
    assert names(sim.nodes()) == ["n"]


def test_a_namesake_is_safe_from_the_repeat_of_a_lost_delete(sim):
    with small().name("n"):
        sim.lose_reply(method="DELETE")
        after(sim, 0, lambda: foreign_node(sim, "n"))
    assert names(sim.nodes()) == ["n"]


def test_clearing_its_labels_does_not_hide_it(sim):
    with small() as tpu:
        api(sim, "PATCH", f"nodes/{tpu.name}?updateMask=labels", {"labels": {}})
    assert sim.nodes() == []


def test_with_deletes_a_created_handle_but_not_an_attached_one(sim, capsys):
    spec = small().name("n")
    with spec.create():
        with spec.create(), tpukit.attach("n"):
            pass
        assert names(sim.nodes()) == ["n"]
    assert sim.nodes() == []
    assert capsys.readouterr().err.count("`with` will not delete it") == 2


def test_a_failed_teardown_gives_the_command_that_finishes_it(sim):
    with pytest.raises(TeardownError) as caught, small().name("n"):
        sim.fail(403, "Permission 'tpu.nodes.delete' denied on 'n'", method="DELETE", times=None)
    message = str(caught.value)
    assert f"tpukit down n --zone {A} --project {sim.project}" in message
    assert f"gcloud compute tpus tpu-vm delete n --zone={A}" in message
    assert "tpu.nodes.delete" in message
    sim.heal()
    eventually(lambda: not sim.nodes(), sim)


def test_a_failed_teardown_does_not_mask_the_users_exception(sim):
    def work():
        with small().name("n"):
            sim.fail(503, times=None)
            raise ValueError("mine")

    with pytest.raises(ValueError, match="mine") as caught:
        work()
    assert "tpukit down n" in caught.value.__notes__[0]


def test_a_second_ctrl_c_leaves_the_delete_to_the_guard(sim):
    with pytest.raises(KeyboardInterrupt), small():  # noqa: PT012
        sim.fail(503, method="DELETE", times=None)
        after(sim, 3, press_ctrl_c)
    sim.heal()
    eventually(lambda: not sim.nodes(), sim)


def test_a_delete_that_google_refuses_for_hours_does_not_block(sim):
    sim.delay(create=3600)
    started = sim.clock.now()
    with (
        pytest.warns(TpukitWarning, match="PROVISIONING.*guard"),
        small().queued().create(wait=False),
    ):
        pass
    assert sim.clock.now() - started < 60
    with pytest.raises(ConflictError, match="about to be deleted"):
        tpukit.attach(names(sim.queued_resources())[0])
    sim.clock.advance(3600)
    eventually(lambda: not everything(sim), sim)


def test_keep_on_error_keeps_it_for_a_post_mortem_and_no_longer(sim):
    with pytest.raises(ValueError, match="mine") as caught, small().name("n").keep_on_error("30m"):
        raise ValueError("mine")
    assert "is kept until" in caught.value.__notes__[0]
    tpu = tpukit.attach("n")
    deadline = tpu.extend("10m").expires_at.timestamp()
    assert deadline == pytest.approx(sim.clock.now() + 2400, abs=2)
    sim.clock.advance(2300)
    eventually(lambda: not sim.nodes(), sim)
    assert sim.history()[0].deleted >= deadline


@pytest.mark.parametrize("ending", [None, KeyboardInterrupt])
def test_keep_on_error_keeps_nothing_without_an_error(sim, ending):
    block = small().keep_on_error("30m")
    block.__enter__()
    block.__exit__(ending, ending and ending(), None)
    assert sim.nodes() == []


def test_a_ready_tpu_that_google_will_not_delete_is_a_failure(sim):
    with pytest.raises(TeardownError, match="in use"), small():
        sim.fail(409, "in use", method="DELETE", times=None)


def test_create_does_not_attach_to_a_post_mortem(sim, capsys):
    with pytest.raises(ZeroDivisionError), small().name("n").keep_on_error("30m"):
        raise ZeroDivisionError
    with pytest.raises(ConflictError, match="post-mortem"):
        small().name("n").create()
    tpukit.attach("n")
    assert "see extend()" in capsys.readouterr().err


def test_a_post_mortem_can_be_extended_from_another_machine(sim):
    with pytest.raises(ZeroDivisionError), small().name("n").keep_on_error("1m") as tpu:
        raise ZeroDivisionError
    later = int(sim.clock.now()) + 600
    labels = {**tpu.labels, "tpukit-expires": str(later)}
    api(sim, "PATCH", "nodes/n?updateMask=labels", {"labels": labels})
    eventually(lambda: not sim.nodes(), sim)
    assert sim.history()[0].deleted >= later


def test_a_post_mortem_ends_on_time_even_if_its_label_cannot_be_written(sim):
    with pytest.raises(ZeroDivisionError), small().ttl("8h").keep_on_error("1m").create():  # noqa: PT012
        sim.fail(403, method="PATCH", times=None)
        raise ZeroDivisionError
    eventually(lambda: not sim.nodes(), sim)
    (node,) = sim.history()
    assert node.deleted - node.ready < 4 * 3600
