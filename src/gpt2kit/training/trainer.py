"""One step of AdamW or Muon, and evaluation. Nothing here knows of tasks, files or schedules."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim.adamw import adamw

from gpt2kit.errors import ArgumentError
from gpt2kit.model import GPTModel
from gpt2kit.training.examples import Example
from gpt2kit.training.hardware import World, arithmetic
from gpt2kit.training.objective import Objective, PackedBatch, pack_examples

# A classifier also learns to give the label before a text has ended. That costs nothing, since those
# positions are computed anyway, and with little data it makes the result far steadier from seed to seed.
_PREFIX_SHARE = 0.3
_MUON_MOMENTUM = 0.9
# The polynomials of `orthogonalize`: the first four of The Polar Express (Amsel and others, 2025).
_NEWTON_SCHULZ = (
    (8.2872, -23.5959, 17.3004),
    (4.1071, -2.9478, 0.5448),
    (3.9487, -2.9089, 0.5518),
    (3.3184, -2.4885, 0.5100),
)
_MOST_STACKED = 2**23  # weights that Muon updates at once
# float16 holds only numbers from 6e-8 to 65,504, so the loss is scaled up before the backward pass, and the
# gradients down after it. A step whose gradients overflow is skipped, and lowers the scale.
_FIRST_LOSS_SCALE = 4.0  # for each target
_LOSS_SCALE_GROWTH = 2 ** (1 / 500)  # in a step that does not overflow


def orthogonalize(matrices: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """For each matrix U @ S @ V.T of [count, rows, columns], roughly U @ V.T: its singular values become 1.

    A Newton-Schulz step is x = a * x + (b * gram + c * gram @ gram) @ x, where gram = x @ x.T. It changes
    each singular value s to a * s + b * s**3 + c * s**5, which brings small ones up towards 1.
    """
    if matrices.shape[1] > matrices.shape[2]:  # the other way round, `gram` is smaller
        return orthogonalize(matrices.mT, dtype).mT
    if dtype == torch.float16:  # a small gradient's squares would be rounded to 0
        matrices = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-30)
    matrices = matrices.to(dtype)
    gram = matrices @ matrices.mT
    # A bound on the largest singular value squared.
    bound = 1.02 * torch.linalg.matrix_norm(gram, keepdim=True) + max(1e-30, torch.finfo(dtype).tiny)
    x, gram = matrices * bound.rsqrt(), gram / bound  # the polynomials work on singular values up to 1
    for number, (a, b, c) in enumerate(_NEWTON_SCHULZ):
        gram = x @ x.mT if number else gram
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Trainer:
    """Trains the parameters of `model` that require gradients, on the device where they lie.

        trainer = Trainer(model)
        loss = trainer.step([Example(ids[:-1], ids[1:]) for ids in rows], learning_rate=1e-4)

    Args:
        model: It is changed in place.
        optimizer: `"adamw"`, or `"muon"`: Muon for the blocks' matrices, and AdamW for the other weights.
        precision: Of the matrix products: `"auto"`, `"float32"`, `"bfloat16"`, `"float16"` or `"int16"`.
        weight_decay: On matrices only.
        clip: The greatest gradient norm, or 0 for any.
        micro_batch_tokens: The most tokens computed at once. A larger batch's gradients are accumulated.
        world: The processes that share each batch. Default: this one alone.
    """

    def __init__(
        self,
        model: GPTModel,
        *,
        optimizer: str = "adamw",
        precision: str = "auto",
        weight_decay: float = 0.1,
        clip: float = 1.0,
        micro_batch_tokens: int | None = None,
        world: World | None = None,
    ) -> None:
        if any(parameter.dtype != torch.float32 for parameter in model.parameters()):
            raise ArgumentError("a model is trained with float32 weights: call model.float() first")
        if optimizer not in ("adamw", "muon"):
            raise ArgumentError(f"optimizer must be adamw or muon, not {optimizer!r}")
        self.optimizer = optimizer
        self.weight_decay = weight_decay
        self.device = model.tok_emb.weight.device
        self.world = world or World(self.device)
        self.clip = clip
        self.micro_batch_tokens = micro_batch_tokens
        self.objective = Objective(model, arithmetic(precision, self.device, model.config))
        self.prefix_share = _PREFIX_SHARE if model.config.n_labels else 0.0
        self.trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self._frozen_outputs: dict[bytes, NDArray] = {}  # for the bytes of an example's tokens
        # The optimiser's state for each weight. It is made now, so that a saved run can be read into it.
        self._moments: dict[str, dict[str, Tensor]] = {}
        self._muon_groups: dict[torch.Size, list[str]] = {}  # matrices of one shape are updated together
        self._adamw_groups: dict[bool, list[str]] = {}  # the weights that decay, and those that do not
        for name, weight in self.trained.items():
            if optimizer == "muon" and weight.ndim == 2 and name.startswith("trf_blocks."):
                self._muon_groups.setdefault(weight.shape, []).append(name)
                self._moments[name] = {"momentum": torch.zeros_like(weight)}
                continue
            # Muon goes with a strong decay, which would wipe out a new model's encoding of positions.
            decays = weight.ndim == 2 and not (optimizer == "muon" and name == "pos_emb.weight")
            self._adamw_groups.setdefault(decays, []).append(name)
            self._moments[name] = {
                "step": torch.zeros((), device=self.device),
                "exp_avg": torch.zeros_like(weight),
                "exp_avg_sq": torch.zeros_like(weight),
            }
        self._scales_loss = self.objective.dtype == torch.float16
        self._loss_scale = torch.full((), _FIRST_LOSS_SCALE, device=self.device)
        self.ddp = None
        if self.world.size > 1:
            self.ddp = DistributedDataParallel(self.objective, gradient_as_bucket_view=True)

    def close(self) -> None:
        """Lets go of the other processes."""
        self.ddp = None

    def step(self, examples: Sequence[Example], learning_rate: float) -> Tensor:
        """Takes one step of the optimiser.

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
        scale = self._loss_scale * n_targets if self._scales_loss else 1.0
        total = torch.zeros((), device=self.device)
        for part in parts:
            with self.ddp.no_sync() if self.ddp and part is not parts[-1] else nullcontext():
                loss = (self.ddp or self.objective)(self._packed(part, self.prefix_share)) * weight
                (loss * (scale * self.world.size)).backward()  # DDP takes the mean of the processes
            total += loss.detach()
        with torch.no_grad():
            norm = self._gradient_norm() / scale
            # Dividing the gradients during the update saves a pass over them.
            divisor = scale * ((norm + 1e-6) / (self.clip or torch.inf)).clamp(min=1)
            overflowed = ~norm.isfinite() if self._scales_loss else None
            if overflowed is not None:
                self._loss_scale *= torch.where(overflowed, 0.25, _LOSS_SCALE_GROWTH)
            self._adamw_update(learning_rate, divisor, overflowed)
            self._muon_update(learning_rate, divisor, overflowed)
        self._clear_gradients()
        return self.world.all_reduce(total)

    @torch.no_grad()
    def loss(self, examples: Sequence[Example]) -> float:
        """The mean loss per target of `examples`, in nats, without dropout."""
        self.objective.eval()
        total = torch.zeros((), device=self.device)
        for part in self._micro_batches(examples[self.world.rank :: self.world.size]):
            total += self.objective(self._packed(part))
        return float(self.world.all_reduce(total)) / sum(example.n_targets for example in examples)

    @torch.no_grad()
    def label_logits(self, examples: Sequence[Example]) -> Tensor:
        """[examples, labels], of a classifier."""
        self.objective.eval()
        parts = self._micro_batches(examples)
        return torch.cat([self.objective.label_logits(self._packed(part))[: len(part)] for part in parts])

    @torch.no_grad()
    def keep_frozen_outputs(self, examples: Sequence[Example]) -> None:
        """Runs the frozen blocks on these examples now, so that no later step has to run them again."""
        self.objective.eval()
        for part in self._micro_batches(examples):
            batch = pack_examples(part, self.device)
            rows = self.objective.hidden_states(batch, self.objective.n_frozen_blocks).cpu().numpy()
            for tokens, _ in part:
                self._frozen_outputs[tokens.tobytes()], rows = rows[: len(tokens)], rows[len(tokens) :]

    def state(self) -> dict[str, Tensor]:
        """Everything that training changes. These are the live tensors: copy into them to restore it."""
        return {
            f"{name}/{kind}": tensor
            for name, parameter in self.trained.items()
            for kind, tensor in {"weight": parameter.detach(), **self._moments[name]}.items()
        }

    def _packed(self, examples: Sequence[Example], prefix_share: float = 0.0) -> PackedBatch:
        keys = [example.tokens.tobytes() for example in examples]
        are_kept = all(key in self._frozen_outputs for key in keys)
        outputs = [self._frozen_outputs[key] for key in keys] if are_kept else None
        return pack_examples(examples, self.device, prefix_share, outputs)

    def _gradients(self, names: Iterable[str]) -> list[Any]:
        return [self.trained[name].grad for name in names]

    def _gradient_norm(self) -> Tensor:
        flat = [gradient.flatten() for gradient in self._gradients(self.trained) if gradient is not None]
        if self.device.type != "cpu":
            return torch.nn.utils.get_total_norm(flat)
        return torch.stack([values @ values for values in flat]).sum().sqrt()  # the faster way on a CPU

    def _adamw_update(self, learning_rate: float, divisor: Tensor, overflowed: Tensor | None) -> None:
        """This is PyTorch's function and not its class, which takes over a second to import."""
        can_divide = self.device.type != "mps"  # its kernel has no `grad_scale`
        for decays, group in self._adamw_groups.items():
            names = [name for name in group if self.trained[name].grad is not None]
            adamw(
                params=[self.trained[name] for name in names],
                grads=[gradient if can_divide else gradient / divisor for gradient in self._gradients(names)],
                exp_avgs=[self._moments[name]["exp_avg"] for name in names],
                exp_avg_sqs=[self._moments[name]["exp_avg_sq"] for name in names],
                max_exp_avg_sqs=[],
                state_steps=[self._moments[name]["step"] for name in names],
                grad_scale=divisor if can_divide else None,
                found_inf=None if overflowed is None else overflowed.float(),
                lr=learning_rate,
                weight_decay=self.weight_decay if decays else 0.0,
                beta1=0.9,
                beta2=0.95 if self.optimizer == "muon" else 0.999,
                eps=1e-8,
                fused=True,
                amsgrad=False,
                maximize=False,
            )

    def _muon_update(self, learning_rate: float, divisor: Tensor, overflowed: Tensor | None) -> None:
        """Muon (Jordan and others, 2024) is gradient descent with Nesterov momentum, orthogonalized.

        A few directions dominate a matrix's gradient. Once it is orthogonalized, the rare directions learn
        as fast as those. The update is scaled to the size of AdamW's, so that one learning rate serves both.
        """
        dtype = self.objective.dtype if self.device.type == "cuda" else torch.float32
        for shape, group in self._muon_groups.items():
            at_once = max(1, _MOST_STACKED // shape.numel())
            for first in range(0, len(group), at_once):
                names = group[first : first + at_once]
                weights: list[Tensor] = [self.trained[name] for name in names]
                momenta = [self._moments[name]["momentum"] for name in names]
                gradients = torch.stack(self._gradients(names)).div_(divisor)
                if overflowed is not None:  # the step then follows the momentum alone
                    gradients.masked_fill_(overflowed, 0)
                # A `_foreach` function does the same to each tensor of a list, and on a GPU in one kernel.
                torch._foreach_lerp_(momenta, gradients.unbind(), 1 - _MUON_MOMENTUM)
                torch._foreach_lerp_(gradients.unbind(), momenta, _MUON_MOMENTUM)
                updates = orthogonalize(gradients, dtype).float().contiguous().unbind()
                torch._foreach_mul_(weights, 1 - learning_rate * self.weight_decay)
                torch._foreach_sub_(weights, updates, alpha=learning_rate * 0.2 * max(shape) ** 0.5)

    def _clear_gradients(self) -> None:
        """The blocks' gradients and the activations take turns in the same memory. The head's is too big."""
        head = self.objective.model.out_head.weight
        kept = None if self.ddp else head.grad
        for parameter in self.trained.values():
            parameter.grad = None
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
