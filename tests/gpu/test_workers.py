"""Two workers: as `launch` starts them, which is over gloo if they must share a GPU, and over NCCL."""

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
    for strategy in ("ddp", "zero", "fsdp"):
        results[strategy] = training.engine_weights(strategy=strategy, micro_batch_size=8)
    # Last, as it changes torch's settings.
    return results | {"bitwise": training.engine_weights(**BITWISE)}


@pytest.fixture(scope="module")
def launched():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NCCL_SOCKET_IFNAME", "lo")
        return samestep.launch(run_everything, workers=2)


@pytest.fixture(scope="module", params=["launched", "nccl"])
def workers(request, nccl):
    return nccl(2, run_everything) if request.param == "nccl" else request.getfixturevalue("launched")


def test_each_worker_has_its_own_gpu_and_nccl_if_there_are_enough(launched):
    enough = torch.cuda.device_count() > 1
    assert [each["device"] for each in launched] == [torch.device("cuda", 0), torch.device("cuda", int(enough))]
    assert ("nccl" in launched[0]["backend"]) == enough


@pytest.mark.parametrize("strategy", ["ddp", "zero", "fsdp"])
def test_two_workers_match_a_plain_loop(workers, strategy):
    torch.testing.assert_close(workers[0][strategy], workers[1][strategy], rtol=0, atol=0)
    training.assert_trained_alike(workers[0][strategy], training.plain_weights())


def test_two_workers_have_the_bits_of_one(workers):
    torch.testing.assert_close(workers[0]["bitwise"], training.engine_weights(**BITWISE), rtol=0, atol=0)


@pytest.mark.parametrize("strategy", ["ddp", "zero", "fsdp"])
def test_a_step_over_nccl_never_waits(nccl, strategy):
    options = {"strategy": strategy, "micro_batch_size": 8, "check_every": None}  # The checks do wait.
    for weights in nccl(2, training.engine_weights, watch=never_waiting, **options):
        training.assert_trained_alike(weights, training.plain_weights())


@two_gpus
@pytest.mark.parametrize(("precision", "dtype", "tolerance"), [("fp32", None, 1e-4), ("bf16", torch.bfloat16, 2**-4)])
def test_one_process_on_several_gpus_matches_a_plain_loop(precision, dtype, tolerance):
    weights = training.engine_weights(strategy="dp", precision=precision)
    training.assert_trained_alike(weights, training.plain_weights(dtype), tolerance)
