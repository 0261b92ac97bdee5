"""Step time of Muon, Shampoo and SOAP: beside peers at equal settings, and on two workers beside one.

    python benchmarks/matrix.py peers [--device cuda]
    python benchmarks/matrix.py workers

Shampoo and SOAP decompose their factors every tenth step, so they are timed over ten.
"""

import argparse
import time
from functools import partial
from statistics import median

import torch
from model_shapes import transformer
from timing import hardware, interleaved, print_table, speedup

import samestep
from samestep.optim import Muon, Shampoo

FREQUENCY, LIMIT = 10, 1024
STEPS_TIMED = {"Muon": 1, "Shampoo": FREQUENCY, "SOAP": FREQUENCY}


def hidden_matrices(width, layers):
    return [shape for shape in transformer(width, layers)[2:] if len(shape) == 2]


MODELS = {
    "2 layers of width 128": hidden_matrices(128, 2),
    "2 layers of width 256": hidden_matrices(256, 2),
    "100 of 64×64": [(64, 64)] * 100,
}
SCHEDULE = {"precondition_frequency": FREQUENCY, "start_preconditioning_step": 1, "max_preconditioner_dim": LIMIT}
OURS = {
    "Muon": Muon,
    # The peer has no first moment and no grafting from Adam.
    "Shampoo": partial(Shampoo, betas=(0.0, 0.999), graft="rmsprop", momentum=0.9, nesterov=True, **SCHEDULE),
    "SOAP": partial(Shampoo, soap=True, betas=(0.95, 0.95), weight_decay=0.01, **SCHEDULE),
}


def peers():
    import pytorch_optimizer
    from pytorch_optimizer.optimizer.utils.graft import LayerWiseGrafting

    shampoo = partial(
        pytorch_optimizer.ScalableShampoo,
        graft_type=LayerWiseGrafting.RMSPROP,
        start_preconditioning_step=1,
        preconditioning_compute_steps=FREQUENCY,
        block_size=LIMIT,
    )
    soap = partial(pytorch_optimizer.SOAP, precondition_frequency=FREQUENCY, max_precondition_dim=LIMIT)
    return {
        "Muon": {"torch": torch.optim.Muon},
        "Shampoo": {
            "pytorch-optimizer, SVD": partial(shampoo, use_svd=True),
            "pytorch-optimizer, Schur-Newton": shampoo,
        },
        "SOAP": {"pytorch-optimizer": soap},
    }


def drawn(shapes, seed, device="cpu"):
    generator = torch.Generator().manual_seed(seed)
    return [(0.02 * torch.randn(shape, generator=generator)).to(device) for shape in shapes]


def stepper(build, shapes, gradients, device="cpu"):
    """A function that takes a step on each of the gradients, which differ so that the factors have full rank."""
    params = list(map(torch.nn.Parameter, drawn(shapes, 0, device)))
    optimizer = build(params)

    def take_steps():
        for grads in gradients:
            for param, grad in zip(params, grads, strict=True):
                # One peer writes to its gradients.
                param.grad = grad.clone()
            optimizer.step()

    take_steps()
    return take_steps


def beside_peers(args):
    rows = []
    for name in args.optimizers:
        for model, shapes in MODELS.items():
            gradients = [drawn(shapes, 1 + step, args.device) for step in range(STEPS_TIMED[name])]
            builders = {"ours": OURS[name], **peers()[name]}
            contenders = {who: stepper(build, shapes, gradients, args.device) for who, build in builders.items()}
            times = interleaved(contenders, rounds=args.rounds, device=args.device, budget=2.0)
            ms = {who: f"{median(each) / STEPS_TIMED[name] * 1e3:.1f}" for who, each in times.items()}
            peer = min(peers()[name], key=lambda who: median(times[who]))
            rows.append([name, model, ms["ours"], peer, ms[peer], f"{speedup(times['ours'], times[peer]):.2f}x"])
    print(hardware(args.device), end="\n\n")
    print_table(["Optimizer", "Matrices", "ms per step", "Fastest peer", "Its ms", "Speed-up"], rows)


def divided_and_alone(engine, name, shapes, rounds):
    """Seconds of the slower worker's update, of that and the exchange, and of the main worker doing it all."""
    gradients = [drawn(shapes, 1 + step) for step in range(STEPS_TIMED[name])]
    alone = stepper(OURS[name], shapes, gradients) if engine.is_main else lambda: None
    model = engine.prepare_model(torch.nn.ParameterList(drawn(shapes, 0)))
    optimizer = engine.prepare_optimizer(OURS[name](model.parameters()))
    clock = {}
    optimizer.register_step_pre_hook(lambda *_: clock.update(began=time.perf_counter()))
    optimizer.register_step_post_hook(lambda *_: clock.update(ended=time.perf_counter()))
    seconds = torch.zeros(1 + rounds, 3)
    for row in seconds:
        for grads in gradients:
            engine.backward(sum((param * grad).sum() for param, grad in zip(model, grads, strict=True)), weight=1)
            engine.step(optimizer)
            row[:2] += torch.tensor([clock["ended"], time.perf_counter()], dtype=torch.float64) - clock["began"]
        began = time.perf_counter()
        alone()
        row[2] = time.perf_counter() - began
        engine.barrier()
    torch.distributed.all_reduce(seconds, torch.distributed.ReduceOp.MAX)
    return seconds[1:]


def on_each_worker(names, rounds):
    torch.set_num_threads(1)
    cases = [(name, "2 layers of width 256", hidden_matrices(256, 2)) for name in names]
    cases += [(name, "one of 2048×512", [(2048, 512)]) for name in names if name != "Muon"]
    rows = []
    for name, model, shapes in cases:
        update, exchanged, alone = divided_and_alone(samestep.Engine(device="cpu"), name, shapes, rounds).T
        shares = (f"{(each / alone).quantile(0.5):.0%}" for each in (update, exchanged))
        rows.append([name, model, f"{alone.quantile(0.5) / STEPS_TIMED[name] * 1e3:.0f}", *shares])
    return hardware(), rows


def on_two_workers(args):
    machine, rows = samestep.launch(on_each_worker, args.optimizers, args.rounds, workers=2)[0]
    print(machine, end="\n\n")
    print_table(["Optimizer", "Matrices", "ms per step on one", "On two", "With the exchange of weights"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("comparison", choices=["peers", "workers"])
    parser.add_argument("--optimizers", nargs="+", choices=list(OURS), default=list(OURS))
    parser.add_argument("--device", default="cpu", help="for peers")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    (beside_peers if args.comparison == "peers" else on_two_workers)(args)


if __name__ == "__main__":
    main()
