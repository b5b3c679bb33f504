"""A decoder of GPT-2 medium's shape, and its training step under DDP, under FSDP2 or alone."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

HEAD_WIDTH = 64
# Relative to its norm. bfloat16 gives a few hundredths, and a missing rank's term over a half.
MOST_GRADIENT_ERROR = 0.25


@dataclass(frozen=True)
class Size:
    layers: int = 24
    width: int = 1024
    words: int = 50304  # GPT-2's vocabulary, padded to a multiple of 64
    tokens: int = 1024
    batch: int = 8  # of each rank


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.before_attention = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.after_attention = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU("tanh"),
            nn.Linear(4 * width, width),
        )

    def forward(self, x: Tensor) -> Tensor:
        heads = self.before_attention(x).unflatten(2, (3, -1, HEAD_WIDTH))
        query, key, value = (each.transpose(1, 2) for each in heads.unbind(2))
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.after_attention(mixed.transpose(1, 2).flatten(2))
        output: Tensor = x + self.mlp(x)
        return output


class Decoder(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.words = nn.Parameter(0.02 * torch.randn(size.words, size.width))
        self.places = nn.Parameter(0.02 * torch.randn(size.tokens, size.width))
        self.blocks = nn.Sequential(*(Block(size.width) for _ in range(size.layers)))
        self.norm = nn.LayerNorm(size.width)

    def forward(self, text: Tensor) -> Tensor:
        """The loss of predicting each next token."""
        x = self.blocks(functional.embedding(text[:, :-1], self.words) + self.places)
        logits = functional.linear(self.norm(x), self.words)
        return functional.cross_entropy(logits.flatten(0, 1).float(), text[:, 1:].flatten())


def gradient_of(parameter: Tensor) -> Tensor:
    if parameter.grad is None:
        raise ValueError("a parameter has no gradient")
    return parameter.grad


class Trainer:
    """Weights and AdamW are in float32, and the arithmetic in bfloat16: by FSDP2's mixed precision,
    or else by autocast. Each rank repeats a random batch of its own."""

    def __init__(self, size: Size, device: str, wrapper: str, group: dist.ProcessGroup) -> None:
        """`wrapper` is "ddp", "fsdp2" or "plain"."""
        torch.manual_seed(0)
        with torch.device(device):
            decoder = Decoder(size)
            texts = torch.randint(size.words, (group.size(), size.batch, size.tokens + 1))
        self.device, self.text, self.losses = device, texts[group.rank()], list[Tensor]()
        self.model: nn.Module = decoder
        self.autocasts = True
        for text in texts:
            self._backward(text)
        expected = [gradient_of(each) / len(texts) for each in decoder.parameters()]
        decoder.zero_grad()
        if wrapper == "ddp":
            self.model = DistributedDataParallel(
                decoder, process_group=group, gradient_as_bucket_view=True, init_sync=False
            )
        elif wrapper == "fsdp2":
            mesh = DeviceMesh.from_group(group, device)
            policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
            for part in *decoder.blocks, decoder:
                fully_shard(part, mesh=mesh, mp_policy=policy)
            self.autocasts = False
        self._check_gradients(expected, group)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4, fused=True)

    def _backward(self, text: Tensor) -> Tensor:
        with torch.autocast(self.device, torch.bfloat16, self.autocasts):
            loss: Tensor = self.model(text)
        torch.autograd.backward(loss)
        return loss.detach()

    def _check_gradients(self, expected: list[Tensor], group: dist.ProcessGroup) -> None:
        """They must be the mean over all ranks' batches, which this rank has computed alone."""
        self._backward(self.text)
        errors = []
        for parameter, mean in zip(self.model.parameters(), expected, strict=True):
            found = gradient_of(parameter)
            if isinstance(found, DTensor):
                found, mean = found.to_local(), mean.chunk(group.size())[group.rank()]
            errors.append((found - mean).norm() / mean.norm())
        if not (worst := torch.stack(errors).max().item()) <= MOST_GRADIENT_ERROR:
            raise ValueError(f"a gradient is off by {worst:.0%} of its norm")
        self.model.zero_grad()

    def step(self) -> None:
        self.losses.append(self._backward(self.text))
        self.optimizer.step()
        self.optimizer.zero_grad()

    def check_losses(self) -> None:
        if not self.losses[-1] < self.losses[0]:
            raise ValueError(f"the loss does not fall: {torch.stack(self.losses).tolist()}")
