"""Two processes on loopback, each with its own half of the batch."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.meshes import assert_close, model_and_reference


@pytest.mark.slow
def test_two_processes_match_one_and_the_survivor_fails_when_its_peer_dies():
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    workers = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.support.worker", str(port), str(index)],
            cwd=Path(__file__).parents[2],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for index in range(2)
    ]
    try:
        outputs = [worker.communicate(timeout=180) for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    _, (_, expected) = model_and_reference("mlp")
    for out, err in outputs:
        losses = [json.loads(line) for line in out.splitlines() if line[:2].strip("[").isdigit()]
        assert len(losses) == 3, err
        assert_close(losses, [expected] * 3)
    assert workers[0].returncode != 0
    assert "Error" in outputs[0][1]
