"""One optimiser step, and evaluation. Nothing here knows of tasks, files or schedules."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from gpt2kit.model import GPTModel
from gpt2kit.training.cluster import Cluster
from gpt2kit.training.examples import Example
from gpt2kit.training.hardware import arithmetic
from gpt2kit.training.objective import Objective, pack

# A classifier also learns to give the label before a text has ended. That costs nothing, since those
# positions are computed anyway, and with little data it makes the result far steadier from seed to seed.
_PREFIX_SHARE = 0.3


class Trainer:
    """Trains the parameters of `model` that require gradients, on the device where they lie.

    trainer = Trainer(model)
    loss = trainer.step([Example(ids[:-1], ids[1:]) for ids in rows], learning_rate=1e-4)
    """

    def __init__(
        self,
        model: GPTModel,
        *,
        precision: str = "auto",
        weight_decay: float = 0.1,
        clip: float = 1.0,
        micro_batch_tokens: int | None = None,
        cluster: Cluster | None = None,
    ) -> None:
        self.device = model.tok_emb.weight.device
        self.cluster = cluster or Cluster(self.device)
        self.clip, self.micro_batch_tokens = clip, micro_batch_tokens
        self.objective = Objective(model, arithmetic(precision, self.device))
        self.prefix_share = _PREFIX_SHARE if model.config.n_labels else 0.0
        self.trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        groups = [
            {"params": [p for p in self.trained.values() if p.ndim > 1], "weight_decay": weight_decay},
            {"params": [p for p in self.trained.values() if p.ndim == 1], "weight_decay": 0.0},
        ]
        self.optimiser = torch.optim.AdamW(groups, fused=True)
        for parameter in self.trained.values():  # made now, so that a saved run can be read into them
            self.optimiser.state[parameter] = {
                "step": torch.zeros((), device=self.device),
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
            }
        self.shared = None
        if self.cluster.size > 1:
            self.shared = DistributedDataParallel(self.objective, gradient_as_bucket_view=True)

    def close(self) -> None:
        """Lets go of the other processes."""
        self.shared = None

    def step(self, examples: Sequence[Example], learning_rate: float) -> Tensor:
        """Learns from one global batch, and gives its mean loss per target without waiting for the device."""
        self.objective.train()
        n_targets = sum(len(example.targets) for example in examples)
        mine = examples[self.cluster.rank :: self.cluster.size]
        # A process left without an example must still join in the exchange of gradients.
        parts = list(self._micro_batches(mine or examples[:1]))
        weight = bool(mine) / n_targets
        total = torch.zeros((), device=self.device)
        for part in parts:
            with self.shared.no_sync() if self.shared and part is not parts[-1] else nullcontext():
                loss = (self.shared or self.objective)(pack(part, self.device, self.prefix_share)) * weight
                (loss * self.cluster.size).backward()  # DDP takes the mean of the processes
            total += loss.detach()
        if self.clip:
            torch.nn.utils.clip_grad_norm_(self.trained.values(), self.clip)
        for group in self.optimiser.param_groups:
            group["lr"] = learning_rate
        self.optimiser.step()
        self._clear_gradients()
        return self.cluster.total(total)

    @torch.no_grad()
    def loss(self, examples: Sequence[Example]) -> float:
        """The mean per target."""
        self.objective.eval()
        total = torch.zeros((), device=self.device)
        for part in self._micro_batches(examples[self.cluster.rank :: self.cluster.size]):
            total += self.objective(pack(part, self.device))
        return float(self.cluster.total(total)) / sum(len(example.targets) for example in examples)

    @torch.no_grad()
    def label_logits(self, examples: Sequence[Example]) -> Tensor:
        """[examples, labels], of a classifier."""
        self.objective.eval()
        parts = self._micro_batches(examples)
        return torch.cat(
            [self.objective.label_logits(pack(part, self.device))[: len(part)] for part in parts]
        )

    @torch.no_grad()
    def run_frozen_blocks(self, examples: Sequence[Example]) -> Iterator[Example]:
        """The examples with the frozen blocks' output in place of their tokens, to be used in every epoch."""
        self.objective.eval()
        for part in self._micro_batches(examples):
            hidden = self.objective.hidden_states(pack(part, self.device), self.objective.n_frozen_blocks)
            rows = hidden.cpu().numpy()
            for tokens, targets in part:
                yield Example(rows[: len(tokens)], targets)
                rows = rows[len(tokens) :]

    def state(self) -> dict[str, Tensor]:
        """Everything that training changes. These are the live tensors: copy into them to restore it."""
        return {
            f"{name}/{kind}": tensor
            for name, parameter in self.trained.items()
            for kind, tensor in {"weight": parameter.detach(), **self.optimiser.state[parameter]}.items()
        }

    def _clear_gradients(self) -> None:
        """The blocks' gradients and the activations take turns in the same memory. The head's is too big."""
        head = self.objective.model.out_head.weight
        kept = None if self.shared else head.grad
        self.optimiser.zero_grad()
        if kept is not None:
            head.grad = kept.zero_()

    def _micro_batches(self, examples: Sequence[Example]) -> Iterator[list[Example]]:
        """Runs of examples whose attention grid has at most `micro_batch_tokens` cells."""
        part: list[Example] = []
        longest = 0
        for example in examples:
            longest = max(longest, len(example.tokens))
            if part and self.micro_batch_tokens and (len(part) + 1) * longest > self.micro_batch_tokens:
                yield part
                part, longest = [], len(example.tokens)
            part.append(example)
        if part:
            yield part
