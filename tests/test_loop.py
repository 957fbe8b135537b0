"""The event loop, fibers and the JSON-RPC peer, in this process."""

import time
from contextlib import suppress

import pytest

import subagent_mcp as product
from subagent_mcp import Cancelled, Failure, Fiber, Future, loop, sleep

WHY = Failure("stopped", "by the test")


def test_timers_fire_in_order_and_a_cancelled_one_does_not():
    fired = []
    for delay in (0.03, 0.01, 0.02):
        loop.later(delay, lambda delay=delay: fired.append(delay))
    loop.later(0.015, lambda: fired.append("cancelled")).cancel()
    loop.run(sleep(0.05))
    assert fired == [0.01, 0.02, 0.03]


def test_a_callback_that_fails_does_not_stop_the_others(capsys):
    fired = []
    loop.soon(lambda: 1 / 0)
    loop.soon(lambda: fired.append(True))
    loop.run(sleep(0))
    assert fired == [True]
    assert "ZeroDivisionError" in capsys.readouterr().err


def test_only_the_first_result_of_a_future_counts():
    future = Future()
    future.resolve(1)
    future.fail(WHY)
    future.resolve(2)
    assert future.result() == 1


@pytest.mark.parametrize("has_started", [False, True])
def test_cancellation_passes_every_handler_of_errors_and_clean_up_may_await(has_started):
    steps = []

    async def work():
        try:
            with suppress(Exception):
                await sleep(60)
            steps.append("went on")
        finally:
            await sleep(0)
            steps.append("cleaned up")

    async def cancel():
        fiber = Fiber(work())
        if has_started:
            await sleep(0)
        fiber.cancel(WHY)
        await fiber

    with pytest.raises(Cancelled):
        loop.run(cancel())
    assert steps == ["cleaned up"]


def test_what_a_cancelled_fiber_was_waiting_for_does_not_wake_it_again():
    first, second = Future(), Future()

    async def work():
        with suppress(Cancelled):
            await first
        return await second

    async def drive():
        fiber = Fiber(work())
        await sleep(0)
        fiber.cancel(WHY)
        first.resolve("first")
        await sleep(0.01)
        second.resolve("second")
        return await fiber

    assert loop.run(drive()) == "second"


def test_when_one_of_several_fails_the_others_are_ended_first():
    ended = []

    async def fail():
        raise product.Error("no")

    async def wait():
        try:
            await sleep(60)
        finally:
            ended.append(True)

    with pytest.raises(product.Error):
        loop.run(product.together(fail(), wait()))
    assert ended == [True]


def test_a_paced_loop_lets_timers_fire():
    fired = []

    async def work():
        loop.later(0, lambda: fired.append(True))
        async for _ in product.paced(range(100)):
            if fired:
                break
            time.sleep(0.005)
        return list(fired)

    assert loop.run(work())


def test_a_lock_is_waited_for_and_given_up_on(tmp_path):
    path, order = str(tmp_path / "lock"), []

    async def use(name, timeout=5):
        async with product.locked(path, timeout):
            order.append(name)
            await sleep(0.05)
            order.append(name)

    loop.run(product.together(use("a"), use("b")))
    assert order == ["a", "a", "b", "b"]
    with pytest.raises(product.Error, match="stays locked"):
        loop.run(product.together(use("a"), use("b", timeout=0.01)))


def test_a_peer_matches_replies_in_any_order_and_fails_the_rest_when_it_hangs_up():
    sent = []
    peer = product.Peer(sent.append)

    async def talk():
        calls = [Fiber(peer.call(method, {}, 5)) for method in "abc"]
        await sleep(0)
        peer.take_reply({"id": sent[1]["id"], "result": "B"})
        peer.take_reply({"id": sent[0]["id"], "result": "A"})
        peer.take_reply({"id": "a stranger's", "result": "X"})
        peer.hang_up("gone")
        assert [await call for call in calls[:2]] == ["A", "B"]
        await calls[2]

    with pytest.raises(product.Refused, match="gone"):
        loop.run(talk())


def test_lines_are_split_wherever_the_pieces_end_and_a_bad_one_costs_only_itself():
    data = b'["\xc3\xa9"]\n\n{"a"\n"' + b"x" * 9000 + b'"\n[2]\n'
    for size in (1, 7, len(data)):
        messages, errors = [], []
        lines = product.JsonLines(5000, messages.append, errors.append)
        for start in range(0, len(data), size):
            lines.feed(data[start : start + size])
        assert messages == [["é"], [2]]
        assert [type(error) for error in errors] == [product.Error, product.TooLong]
