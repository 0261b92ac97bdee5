"""Two workers: on a GPU each with NCCL where there are two, or else sharing one through gloo."""

import pytest
import torch
import torch.distributed as dist

import samestep
from tests.gpu import training
from tests.gpu.watch import never_waiting, two_gpus

pytestmark = pytest.mark.gpu

BITWISE = {"bitwise": True, "micro_batch_size": 8, "dropout": 0.2}


def run_everything():
    results = {"device": samestep.Engine().device, "backend": str(dist.get_backend())}
    for strategy in ("ddp", "zero"):
        results[strategy] = training.engine_weights(strategy=strategy, micro_batch_size=8)
    if torch.cuda.device_count() > 1:
        results["fsdp"] = training.engine_weights(strategy="fsdp", micro_batch_size=8)
        results["unwaited"] = training.engine_weights(micro_batch_size=8, watch=never_waiting)
    # Last, as it changes torch's settings.
    return results | {"bitwise": training.engine_weights(**BITWISE)}


@pytest.fixture(scope="module")
def workers():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NCCL_SOCKET_IFNAME", "lo")
        return samestep.launch(run_everything, workers=2)


def test_each_worker_has_its_own_gpu_and_nccl_if_there_are_enough(workers):
    enough = torch.cuda.device_count() > 1
    assert [each["device"] for each in workers] == [torch.device("cuda", 0), torch.device("cuda", int(enough))]
    assert ("nccl" in workers[0]["backend"]) == enough


@pytest.mark.parametrize(
    "run", ["ddp", "zero", pytest.param("fsdp", marks=two_gpus), pytest.param("unwaited", marks=two_gpus)]
)
def test_two_workers_match_a_plain_loop(workers, run):
    torch.testing.assert_close(workers[0][run], workers[1][run], rtol=0, atol=0)
    training.assert_trained_alike(workers[0][run], training.plain_weights())


def test_two_workers_have_the_bits_of_one(workers):
    torch.testing.assert_close(workers[0]["bitwise"], training.engine_weights(**BITWISE), rtol=0, atol=0)


@two_gpus
@pytest.mark.parametrize(("precision", "dtype", "tolerance"), [("fp32", None, 1e-4), ("bf16", torch.bfloat16, 2**-4)])
def test_one_process_on_several_gpus_matches_a_plain_loop(precision, dtype, tolerance):
    weights = training.engine_weights(strategy="dp", precision=precision)
    training.assert_trained_alike(weights, training.plain_weights(dtype), tolerance)
