"""Trains a small network whose residual sums and RMS norms are Cube kernels, beside its twin in plain PyTorch.

The step is compiled whole by torch.compile. On a GPU it is also captured as a CUDA graph and replayed.
"""

import copy
from pathlib import Path

import torch

import cubec
import cubec.torch

kernels = cubec.load(Path(__file__).with_name("rms_norm.cube"))
add_rms_norm = cubec.torch.register(
    "example::add_rms_norm",
    kernels.add_rms_norm,
    outputs={"out": "x", "sum": "x", "scale": lambda x: x.new_empty(x.shape[0], dtype=torch.float32)},
    backward=[kernels.input_gradients, kernels.weight_gradient],
    zeroed=False,
)


def fused(x, residual, weight):
    out, total, _ = add_rms_norm(x, residual, weight, 1e-6)
    return out, total


def plain(x, residual, weight):
    total = x + residual
    return torch.nn.functional.rms_norm(total, weight.shape, weight, 1e-6), total


class Network(torch.nn.Module):
    def __init__(self, norm, width=64, depth=2):
        super().__init__()
        self.norm = norm
        self.layers = torch.nn.ModuleList(torch.nn.Linear(width, width) for _ in range(depth))
        self.weights = torch.nn.ParameterList(torch.rand(width) + 0.5 for _ in range(depth))

    def forward(self, x, target):
        residual = x
        for layer, weight in zip(self.layers, self.weights, strict=True):
            x, residual = self.norm(layer(x).tanh(), residual, weight)
        return (x - target).square().mean()


def trainer(network, forward, x, target):
    optimizer = torch.optim.SGD(network.parameters(), lr=0.5)

    def step():
        optimizer.zero_grad()
        loss = forward(x, target)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def main(device, backend):
    torch.manual_seed(0)
    ours = Network(fused).to(device)
    theirs = copy.deepcopy(ours)
    theirs.norm = plain
    x, target = torch.randn(2, 40, 64, device=device)
    step = trainer(ours, torch.compile(ours, fullgraph=True, backend=backend), x, target)
    their_step = trainer(theirs, theirs, x, target)

    def check(manner, loss):
        torch.testing.assert_close(loss, their_step())
        for one, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            torch.testing.assert_close(one.grad, other.grad)
        print(f"{manner}: loss {loss.item():.4f}, and the gradients match PyTorch's")

    for _ in range(3):
        check("compiled", step())
    if device == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            loss = step()
        for _ in range(3):
            x.normal_()
            graph.replay()
            check("replayed", loss)


if __name__ == "__main__":
    # On a CPU, inductor would need a C++ compiler.
    main(*(("cuda", "inductor") if torch.cuda.is_available() else ("cpu", "aot_eager")))
