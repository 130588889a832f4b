"""One optimiser step, and evaluation. Nothing here knows of tasks, files or schedules."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from gpt2kit.errors import ArgumentError
from gpt2kit.model import GPTModel
from gpt2kit.training.distributed import World
from gpt2kit.training.examples import Example
from gpt2kit.training.hardware import arithmetic
from gpt2kit.training.objective import Objective
from gpt2kit.training.sequence_packing import pack_examples

# A classifier also learns to give the label before a text has ended. That costs nothing, since those
# positions are computed anyway, and with little data it makes the result far steadier from seed to seed.
_PREFIX_SHARE = 0.3


class Trainer:
    """Trains the parameters of `model` that require gradients, on the device where they lie.

        trainer = Trainer(model)
        loss = trainer.step([Example(ids[:-1], ids[1:]) for ids in rows], learning_rate=1e-4)

    Args:
        model: It is changed in place.
        precision: Of the matrix products: `"auto"`, `"float32"`, `"bfloat16"` or `"int16"`.
        weight_decay: AdamW's, on matrices only.
        clip: The greatest gradient norm, or 0 for any.
        micro_batch_tokens: The most tokens computed at once. A larger batch's gradients are accumulated.
        world: The processes that share each batch. Default: this one alone.
    """

    def __init__(
        self,
        model: GPTModel,
        *,
        precision: str = "auto",
        weight_decay: float = 0.1,
        clip: float = 1.0,
        micro_batch_tokens: int | None = None,
        world: World | None = None,
    ) -> None:
        if any(parameter.dtype != torch.float32 for parameter in model.parameters()):
            raise ArgumentError("a model is trained with float32 weights: call model.float() first")
        self.device = model.tok_emb.weight.device
        self.world = world or World(self.device)
        self.clip = clip
        self.micro_batch_tokens = micro_batch_tokens
        self.objective = Objective(model, arithmetic(precision, self.device, model.config))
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
        self.ddp = None
        if self.world.size > 1:
            self.ddp = DistributedDataParallel(self.objective, gradient_as_bucket_view=True)

    def close(self) -> None:
        """Lets go of the other processes."""
        self.ddp = None

    def step(self, examples: Sequence[Example], learning_rate: float) -> Tensor:
        """Takes one AdamW step.

        Args:
            examples: The whole batch, the same in every process.
            learning_rate: For this step.

        Returns:
            The mean loss per target before the step, as a tensor, so that nothing waits for the device.
        """
        self.objective.train()
        n_targets = sum(example.n_targets for example in examples)
        mine = examples[self.world.rank :: self.world.size]
        # A process left without an example must still join in the exchange of gradients.
        parts = list(self._micro_batches(mine or examples[:1]))
        weight = 1 / n_targets if mine else 0.0
        total = torch.zeros((), device=self.device)
        for part in parts:
            with self.ddp.no_sync() if self.ddp and part is not parts[-1] else nullcontext():
                loss = (self.ddp or self.objective)(
                    pack_examples(part, self.device, self.prefix_share)
                ) * weight
                (loss * self.world.size).backward()  # DDP takes the mean of the processes
            total += loss.detach()
        if self.clip:
            self._clip_gradients()
        for group in self.optimiser.param_groups:
            group["lr"] = learning_rate
        self.optimiser.step()
        self._clear_gradients()
        return self.world.all_reduce(total)

    @torch.no_grad()
    def loss(self, examples: Sequence[Example]) -> float:
        """The mean loss per target of `examples`, in nats, without dropout."""
        self.objective.eval()
        total = torch.zeros((), device=self.device)
        for part in self._micro_batches(examples[self.world.rank :: self.world.size]):
            total += self.objective(pack_examples(part, self.device))
        return float(self.world.all_reduce(total)) / sum(example.n_targets for example in examples)

    @torch.no_grad()
    def label_logits(self, examples: Sequence[Example]) -> Tensor:
        """[examples, labels], of a classifier."""
        self.objective.eval()
        parts = self._micro_batches(examples)
        return torch.cat(
            [self.objective.label_logits(pack_examples(part, self.device))[: len(part)] for part in parts]
        )

    @torch.no_grad()
    def run_frozen_blocks(self, examples: Sequence[Example]) -> Iterator[Example]:
        """The examples with the frozen blocks' output in place of their tokens, to be used in every epoch."""
        self.objective.eval()
        for part in self._micro_batches(examples):
            hidden = self.objective.hidden_states(
                pack_examples(part, self.device), self.objective.n_frozen_blocks
            )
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

    def _clip_gradients(self) -> None:
        if self.device.type != "cpu":
            torch.nn.utils.clip_grad_norm_(self.trained.values(), self.clip)
            return
        # Fused AdamW divides by `grad_scale` as it goes, which saves a pass over the gradients.
        norm = torch.nn.utils.get_total_norm([p.grad for p in self.trained.values() if p.grad is not None])
        self.optimiser.grad_scale = ((norm + 1e-6) / self.clip).clamp(min=1)  # type: ignore[attr-defined]

    def _clear_gradients(self) -> None:
        """The blocks' gradients and the activations take turns in the same memory. The head's is too big."""
        head = self.objective.model.out_head.weight
        kept = None if self.ddp else head.grad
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
