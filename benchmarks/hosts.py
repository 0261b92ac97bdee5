"""For faults.py: three hosts under elastic torchrun, with the rendezvous on a fourth. One is killed, cut off or frozen.

The hosts are network namespaces on a bridge, inside an outer namespace from which no route leads out. It needs Linux.
"""

import contextlib
import ctypes
import json
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import time
import traceback
from pathlib import Path

ROOT = Path(__file__).parents[1]
FAULTS = ("killed", "cut off", "frozen")
STEPS, FAULTY_STEP = 10, 5
UNSHARE = ["unshare", "--map-root-user", "--net", "--mount", "--pid", "--mount-proc", "--kill-child"]
WORKER = f"""
import json, os, pathlib, sys, time
from benchmarks.faults import train
scratch, patience = pathlib.Path(sys.argv[1]), json.loads(sys.argv[2])

def hold(rank, index):
    if index == {FAULTY_STEP}:
        (scratch / f"holding-{{rank}}").touch()
        while not (scratch / "go").exists():
            time.sleep(0.01)

first, state = train(scratch / "run", steps={STEPS}, every=1000, during_step=hold, **patience)
(scratch / "result").write_text(json.dumps([first, state, int(os.environ["WORLD_SIZE"])]))
"""


def can_be_made():
    command = [*UNSHARE, "sh", "-c", "mount -t tmpfs none /run && ip netns add probe && ip link add br0 type bridge"]
    try:
        return subprocess.run(command, capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


def suffer(scratch, fault, victim, warn_after, dead_after, forked=False):
    """What came of a fault on the host of worker `victim`. With `forked`, torchrun forks its workers, to be quick."""
    job = json.dumps([str(scratch), fault, victim, {"warn_after": warn_after, "dead_after": dead_after}, forked])
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "eth0"}
    # Without this, torchrun sends restarted workers to the first round's store, even if its host is the lost one.
    environment["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    subprocess.run([*UNSHARE, sys.executable, "-m", "benchmarks.hosts", job], env=environment, check=True)
    return json.loads((scratch / "outcome").read_text())


def _shell(commands):
    return subprocess.run(["sh", "-ec", commands], check=True, capture_output=True, text=True).stdout


def _make_hosts():
    _shell("mount -t tmpfs none /run; ip link add br0 type bridge; ip link set br0 up")
    for host in range(4):
        _shell(
            f"ip netns add h{host}; ip link add v{host} type veth peer name eth0 netns h{host};"
            f"ip link set v{host} master br0 up; ip -n h{host} addr add {_address(host)}/24 dev eth0;"
            f"ip -n h{host} link set eth0 up; ip -n h{host} link set lo up"
        )


def _address(host):
    return f"192.0.2.{host + 1}"


def _signal(host, number):
    for pid in _shell(f"ip netns pids h{host}").split():
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(pid), number)


def _start(host, log, function, *args):
    def enter():
        if ctypes.CDLL(None).setns(os.open(f"/run/netns/h{host}", os.O_RDONLY), 0):
            raise OSError(f"cannot enter host {host}")
        os.dup2(descriptor := os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 1)
        os.dup2(descriptor, 2)
        function(*args)

    process = multiprocessing.get_context("fork").Process(target=enter)
    process.start()
    return process


def _rendezvous(seconds):
    from torch.distributed import TCPStore

    _store = TCPStore(_address(3), 29400, is_master=True, wait_for_workers=False)
    time.sleep(seconds)


def _run(scratch, fault, victim, patience, forked):
    import torch._dynamo  # noqa: F401 (once, for all that is forked)
    from torch.distributed.run import main as torchrun

    import benchmarks.faults  # noqa: F401

    (scratch / "worker.py").write_text(WORKER)
    logs, deadline = [scratch / f"host-{host}.log" for host in range(4)], time.monotonic() + 150
    _start(3, logs[3], _rendezvous, 200)
    options = "--nnodes=2:3 --nproc-per-node=1 --max-restarts=3 --rdzv-backend=c10d --rdzv-id=run"
    options += f" --rdzv-endpoint={_address(3)}:29400 --rdzv-conf=is_host=0,last_call_timeout=3,keep_alive_interval=1"
    options += " --run-path --start-method=fork" if forked else ""
    arguments = [str(scratch / "worker.py"), str(scratch), json.dumps(patience)]
    agents = [
        _start(host, logs[host], torchrun, [*options.split(), f"--local-addr={_address(host)}", *arguments])
        for host in range(3)
    ]
    others = [host for host in range(3) if host != victim]

    def until(condition):
        while not (found := condition()):
            if time.monotonic() > deadline or not any(agents[host].is_alive() for host in others):
                return condition() or sys.exit("".join(log.read_text() for log in logs))
            time.sleep(0.05)
        return found

    until(lambda: len(list(scratch.glob("holding-*"))) == 3)
    if fault == "cut off":
        _shell(f"ip link set v{victim} down")
    else:
        _signal(victim, signal.SIGKILL if fault == "killed" else signal.SIGSTOP)
    struck, naming = time.monotonic(), re.compile(rf"(?:waited \d+ s for|lost the others:) (worker {victim} \(.*\))")
    (scratch / "go").touch()
    named = {}

    def all_have_named():
        for host in others:
            if host not in named and (match := naming.search(logs[host].read_text())):
                named[host] = time.monotonic() - struck, match[1]
        return len(named) == len(others)

    until(all_have_named)
    until(lambda: not any(agents[host].is_alive() for host in others) and (scratch / "result").exists())
    first, state, workers = json.loads((scratch / "result").read_text())
    named_after, words = max(named.values())
    outcome = {"named after": named_after, "as": words, "ended after": time.monotonic() - struck}
    (scratch / "outcome").write_text(json.dumps(outcome | {"resumed at": first, "on": workers, "state": state}))


if __name__ == "__main__":
    _make_hosts()
    directory, *job = json.loads(sys.argv[1])
    try:
        _run(Path(directory), *job)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)  # Without waiting for the hosts, which end with their namespace's first process.
