"""Optimizers on the servers, against torch.optim."""

import math
from dataclasses import replace

import numpy as np
import pytest
import shardvan as sv
import torch
import torch._dynamo  # an optimizer imports it, which would take each rank seconds
from ranks import DEVICES, run_job

OPTIMIZERS = [
    sv.SGD(lr=0.02),
    sv.SGD(lr=0.02, momentum=0.9),
    sv.SGD(lr=0.02, momentum=0.8, nesterov=True),
    sv.SGD(lr=0.02, momentum=0.9, dampening=0.3, weight_decay=0.05),
    sv.Adam(lr=0.01),
    sv.Adam(lr=0.01, betas=(0.8, 0.95), eps=1e-3, weight_decay=0.05),
    sv.AdamW(lr=0.01, weight_decay=0.1),
]
SHAPE = 37, 29


def pulled(tensor, device):
    out = torch.empty(tensor.shape, dtype=getattr(torch, tensor.dtype), device=device)
    tensor.pull(out).wait()
    return out.cpu()


class Twins:
    """A tensor that the servers step, and one in float32 that torch.optim steps."""

    def __init__(self, node, optimizer, dtype, device):
        self.optimizer, self.dtype, self.device = optimizer, dtype, device
        self.tensor = node.tensor(f"{optimizer} {dtype}", SHAPE, dtype, optimizer=optimizer)
        self.weights = torch.randn(SHAPE)
        self.tensor.assign(self.weights.to(device), convert=True).wait()
        kind = getattr(torch.optim, type(optimizer).__name__)
        self.reference = kind([self.weights], **vars(optimizer))

    def step(self, terms, scale):
        terms = terms.to(self.dtype)
        self.reference.param_groups[0]["lr"] = lr = self.optimizer.lr * scale
        self.weights.grad = terms[0].float() + terms[1].float()
        self.reference.step()
        self.tensor.tune(lr=lr)
        return sv.Push(self.tensor, terms[self.tensor.node.rank].to(self.device))

    def errors(self):
        is_wide = self.dtype == torch.float32
        master = pulled(self.tensor if is_wide else self.tensor.state("master"), self.device)
        assert torch.equal(pulled(self.tensor, self.device), master.to(self.dtype))
        pairs = {"weights": (master, self.weights)}
        for key, value in self.reference.state[self.weights].items():
            if key != "step":
                pairs[key] = pulled(self.tensor.state(key), self.device), value
        return {
            (self.tensor.name, key): float((got - wanted).norm() / wanted.norm())
            for key, (got, wanted) in pairs.items()
        }


@pytest.mark.parametrize("device", DEVICES)
def test_100_steps_with_a_changing_rate_match_torch(device):
    def work(node):
        torch.manual_seed(1)
        dtypes = torch.float32, torch.bfloat16, torch.float16
        twins = [Twins(node, each, dtype, device) for each in OPTIMIZERS for dtype in dtypes]
        for step in range(100):
            terms, scale = torch.randn(2, *SHAPE), 1.1 + math.cos(step / 7)
            node.post([each.step(terms, scale) for each in twins]).wait()
        for each in twins:
            assert each.tensor.steps == 100
            assert each.tensor.optimizer == replace(each.optimizer, lr=each.optimizer.lr * scale)
        return {key: error for each in twins for key, error in each.errors().items()}

    for errors in run_job(work, 2, 2, **({"SHARDVAN_GPU": "0"} if device == "cuda" else {})):
        print(*(f"{error:.1e} {key}" for key, error in errors.items()), sep="\n")
        assert len(errors) == 3 * (7 + 3 + 6)
        assert not {key: error for key, error in errors.items() if not error <= 1e-6}


def test_the_defaults_are_those_of_torch():
    for kind in sv.SGD, sv.Adam, sv.AdamW:
        theirs = getattr(torch.optim, kind.__name__)([torch.zeros(1)]).defaults
        assert vars(kind()).items() <= theirs.items()


def test_wrong_arguments_say_what_is_wrong():
    def work(node):
        for optimizer, text in [
            (torch.optim.Adam, "torch.optim.*use shardvan's SGD, Adam"),
            (sv.Adam, r"the class Adam; call it, as in Adam\(lr="),
            (sv.Optimizer(), "use shardvan's SGD, Adam"),
            (sv.Adam(betas=0.9), "betas is 0.9, which is not a pair"),
            (sv.Adam(betas=(0.9, 1)), "beta2 is 1; it must be .* below 1"),
            (sv.Adam(lr="0.1"), "lr is '0.1', which is not a number"),
            (sv.Adam(lr=np.ones(2)), "lr is .*, which is not a number"),
            (sv.Adam(lr=torch.ones(2)), "lr is .*, which is not a number"),
            (sv.Adam(lr=math.nan), "lr is nan"),
            (sv.SGD(lr=-1), "lr is -1"),
            (sv.SGD(nesterov=True), "nesterov needs a momentum"),
            (sv.Update(""), "needs the name of its update"),
        ]:
            with pytest.raises(sv.Invalid, match=text):
                node.tensor("refused", 3, optimizer=optimizer)

        adam, plain = node.tensor("adam", 3, optimizer=sv.Adam()), node.tensor("plain", 3)
        sgd = node.tensor("sgd", 3, optimizer=sv.SGD())
        for call, text in [
            (lambda: node.tensor("refused", optimizer=sv.SGD()), "an optimizer but no shape"),
            (lambda: node.tensor("refused", 3, "int32", optimizer=sv.SGD()), "not int32"),
            (lambda: node.tensor("refused", 3, keep=0, optimizer=sv.SGD()), "with keep 0"),
            (lambda: adam.tune(momentum=0.9), "Adam has no momentum, but lr, betas"),
            (lambda: adam.tune(lr=math.inf), '"adam".*lr is inf'),
            (lambda: sgd.tune(momentum=0.9), '"sgd".*has other state'),
            (lambda: adam.state("exp_avg_squared"), 'no "exp_avg_squared", but .*exp_avg_sq'),
            (lambda: adam.state("master"), 'no "master"'),
            (lambda: adam.state(0), "must be a str"),
            (lambda: setattr(adam, "steps", -1), "steps is -1"),
            (lambda: plain.tune(lr=1), '"plain" has no optimizer'),
            (lambda: plain.state("exp_avg"), '"plain" has no optimizer'),
        ]:
            with pytest.raises(sv.Invalid, match=text):
                call()
        assert (adam.optimizer, sgd.optimizer, plain.optimizer) == (sv.Adam(), sv.SGD(), None)
        adam.tune(lr=torch.tensor(0.5), betas=[np.float32(0.25), 0])
        assert adam.optimizer == sv.Adam(lr=0.5, betas=(0.25, 0))

    run_job(work, 1, 1)
