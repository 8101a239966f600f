"""A program that serves a built-in scene over Unity's protocol, to any trainer."""

import argparse
import sys
import time
from collections.abc import Callable, Sequence

import grpc

from tiltyard.bench import requests
from tiltyard.envs.scenes.catalog import make_scene
from tiltyard.unity.messages import STATUS_OK, Message, parse

_METHOD = "/communicator_objects.UnityToExternalProto/Exchange"
_STEP, _RESET = 0, 1


def play(
    exchange: Callable[[bytes], bytes], name: str, options: Sequence[str], delay: float
) -> None:
    """Until the trainer says stop. `delay` is the seconds that each step sleeps for."""

    def ask(request: bytes) -> Message | None:
        reply = parse("Reply", exchange(request))
        return reply.input if reply is not None and reply.header.status == STATUS_OK else None

    make_scene(name, 0, options)  # its imports belong to the start, and so before the first call
    if (answer := ask(requests.HELLO)) is None or ask(requests.READY) is None:
        return
    scene = make_scene(name, answer.welcome.seed, options)
    steps = scene.by_team(scene.reset())
    answer = ask(requests.request(steps, introduces=True))
    while answer is not None and (command := answer.orders.command) in (_STEP, _RESET):
        if command == _RESET:
            step = scene.reset()
        else:
            step = scene.step(scene.joined(requests.actions_in(answer.orders, steps)))
        if delay:
            time.sleep(delay)
        steps = scene.by_team(step)
        answer = ask(requests.request(steps, introduces=False))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--mlagents-port", type=int, required=True)
    parser.add_argument("--scene", required=True)
    parser.add_argument("--option", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--step-ms", type=float, default=0.0)
    typed, _ = parser.parse_known_args()  # trainers add Unity's own flags
    address = f"127.0.0.1:{typed.mlagents_port}"
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        exchange: grpc.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(_METHOD)
        try:
            play(exchange, typed.scene, typed.option, typed.step_ms / 1000)
        except grpc.RpcError as error:
            sys.exit(f"The trainer at {address} has gone: {error}")


if __name__ == "__main__":
    main()
