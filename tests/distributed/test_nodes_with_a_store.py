"""Two nodes that share nothing but an object store."""

import json
import os
import subprocess
from contextlib import closing, suppress

import pytest
import stores
from helpers import TINY, command, flags, free_port, manifest, outcome, program, wait_for

pytestmark = pytest.mark.cluster

SETTINGS = TINY | {"max_steps": 30, "eval_interval": 12, "save_interval": 5, "parallel": "fsdp"}
SETTINGS |= {"dropout": 0.1, "peer_timeout": 5}


@pytest.fixture
def nodes(store, data, tmp_path):
    """Starts both nodes, each with an empty cache that only it sees, and a proxy of its own."""
    (cache := tmp_path / "cache").mkdir()
    alone = [
        program("unshare"),
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs none "$0" && exec "$@"',
        cache,
    ]
    if subprocess.run([*alone, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace, which takes root")
    started, tokens = [], store.upload(data, f"{store.url}/tokens")

    def start(**changes):
        settings = SETTINGS | {"data": tokens, "out": f"{store.url}/run", "lease_timeout": 2}
        settings |= {"nodes": 2, "master_addr": "127.0.0.1", "master_port": free_port(), **changes}
        for rank, proxy in enumerate((store.proxy, start.proxy)):
            variables = os.environ | proxy.variables | {"XDG_CACHE_HOME": str(cache)}
            options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            line = command("gpt", *flags(**settings, node_rank=rank))
            started.append(subprocess.Popen([*alone, *line], env=variables, **options))
        return started[-2:]

    with closing(stores.Proxy(store)) as start.proxy:
        yield start
        for process in started:
            process.kill()
            process.communicate()


def ended(process, status):
    said = process.communicate(timeout=120)[0]
    assert (process.returncode, "Traceback" in said) == (status, False), said
    return said


def stored_step(store):
    return stores.newest_step(store.objects(f"{store.url}/run"))


def test_two_nodes_are_killed_and_resume_as_one_run(nodes, store, gpt, out, tmp_path):
    first, second = nodes()
    wait_for(lambda: stored_step(store) >= 10, first)
    for node in (first, second):
        node.kill()
    saved = stored_step(store)
    written = [path for method, path, *_ in nodes.proxy.requests if method == "PUT"]
    assert written and all("-00002-of-00002." in path for path in written)
    assert not any("-00002-of-" in path for method, path, *_ in store.proxy.requests)

    said, _ = [ended(node, 0) for node in nodes()]
    assert int(said.partition("from step ")[2].split()[0]) >= saved
    copy = store.download(f"{store.url}/run", tmp_path / "copy")
    gpt(**SETTINGS, processes=2)
    assert outcome(copy, same_command=False) == outcome(out, same_command=False)
    assert "from step 30" in gpt(**SETTINGS | {"max_steps": 31}, out=copy, extend=True).out


@pytest.mark.thorough
def test_a_node_that_cannot_reach_the_store_saves_through_node_0(nodes, store, tmp_path):
    nodes.proxy.fault = lambda method, path: "fail" if "/checkpoints/" in path else None
    first, second = nodes(store_timeout=2, max_steps=10**6)
    with suppress(StopIteration):
        next(line for line in first.stdout if "That checkpoint is left out" in line)
    second.terminate()
    assert [ended(node, 75) for node in (first, second)]
    run = manifest(store.download(f"{store.url}/run", tmp_path / "copy"))
    assert (run["status"], stored_step(store)) == ("stopped", run["step"])

    nodes.proxy.fault = lambda *_: None
    assert [ended(node, 0) for node in nodes(max_steps=run["step"] + 2, extend=True)]
    assert stored_step(store) == run["step"] + 2


@pytest.mark.thorough
def test_node_0_stores_its_work_when_the_other_is_lost(nodes, store):
    store.proxy.fault = lambda method, path: "fail" if "/checkpoints/" in path else None
    first, second = nodes(parallel="ddp", max_steps=10**6, lease_timeout=600)
    next(line for line in first.stdout if line.startswith("step 12/"))
    second.kill()
    next(line for line in first.stdout if "Waiting until" in line)
    store.proxy.fault = lambda *_: None
    ended(first, 1)
    assert stored_step(store) >= 10
    assert json.loads(store.read(f"{store.url}/run/.trainer.lease"))["seconds"] == 0
