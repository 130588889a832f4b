"""Runs a user's module beside a `GPTModel` that has the same weights, and measures where they differ."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from gpt2kit.checkpoints.instantiate import instantiate
from gpt2kit.errors import CheckpointError
from gpt2kit.model import GPTModel
from gpt2kit.modules.matching import LiveModel
from gpt2kit.modules.running import Call, made_comparable, own_generator, run_recorded

# Rounding makes one float32 layer differ by about 1e-6, and the subtlest usual mistakes by over 1e-4.
_TOLERANCE = 5e-5
_FEW_TOKENS = 16  # a pass is bound by reading the weights, so fewer would be no quicker
_MANY_TOKENS = 128  # for a module with hooks, which often act at only some positions

Side = Literal["input", "output"]


class Step(NamedTuple):
    """One tensor on the way through the model. Layers go by GPTModel's names."""

    layer: str
    side: Side
    computed_by: str  # for an output, the layer itself; for an input, the layer that calls it
    difference: float | None  # None if the module has no such tensor


class Problem(NamedTuple):
    """Something wrong with a layer."""

    layer: str  # GPTModel's name for it
    words: str
    difference: float = 0.0  # of its weights, if it is they that are wrong


@dataclass
class Comparison:
    """Every step in the order of running, and the tensors that the module computed."""

    live: LiveModel
    reference: GPTModel
    tolerance: float
    is_random: bool = False  # whether two runs of the module, in eval mode, differ
    steps: list[Step] = field(default_factory=list)
    tensors: dict[tuple[str, Side], Tensor] = field(default_factory=dict)
    called: set[str] = field(default_factory=set)

    def differs(self, step: Step) -> bool:
        """Whether a step's difference is more than rounding."""
        return step.difference is not None and step.difference > self.tolerance


def outputs_agree(live: LiveModel) -> bool:
    """The quick test: whether the logits on a few tokens are equal, but for rounding."""
    reference = instantiate(GPTModel, live.checkpoint, copy=False)
    token_ids = _sample_tokens(live)
    with made_comparable(live.module):
        theirs = run_recorded(live.module, token_ids, [live.module])[live.module][0].output
        ours = _ending_alike(reference, live, theirs)(token_ids)
        # Stricter than for a layer, as one layer's share of the logits is small. `compare` has the last word.
        return relative_difference(_checked_result(live, theirs, ours), ours) < _tolerance(live) / 10


def compare(live: LiveModel) -> Comparison:
    """Compare every layer's input and output, on a few tokens.

    After each step our model goes on from the module's tensor, not from its own. So a difference shows
    only where it arises, and rounding errors do not add up.
    """
    reference = instantiate(GPTModel, live.checkpoint, copy=False)
    token_ids = _sample_tokens(live)
    layers = {name: live.layer(name) for name in live.paths}
    with made_comparable(live.module):
        recorded = run_recorded(live.module, token_ids, layers.values())
        calls = {name: recorded[layer].pop(0) for name, layer in layers.items() if recorded[layer]}
        result = calls.pop("").output
        again = run_recorded(live.module, token_ids, [live.module])[live.module][0].output
        _hide_folded_bias(live, calls)

        comparison = Comparison(live, reference, _tolerance(live), called={"", *calls})
        for name, layer in reference.named_modules():
            if name:
                call = calls.get(name, Call())
                layer.register_forward_pre_hook(partial(_before_layer, comparison, name, call))
                layer.register_forward_hook(partial(_after_layer, comparison, name, call))
        ours = _ending_alike(reference, live, result)(token_ids).clone()
        result = _checked_result(live, result, ours)
        _take_step(comparison, "", "output", ours, result)
    between_runs = relative_difference(_checked_result(live, again, ours), result)
    comparison.is_random = between_runs > comparison.tolerance
    return comparison


def relative_difference(theirs: Tensor, ours: Tensor) -> float:
    """The distance between two tensors' vectors as a share of their length, at the token where it is largest.

    `theirs` may hold the last token alone, as nanoGPT's logits do.
    """
    theirs = _rows(theirs)
    ours = _rows(ours)[-len(theirs) :]
    distances = (theirs - ours).masked_fill(~theirs.isfinite() & ~ours.isfinite(), 0).norm(dim=-1)
    lengths = torch.maximum(theirs.nan_to_num(0, 0, 0).norm(dim=-1), ours.nan_to_num(0, 0, 0).norm(dim=-1))
    lengths = lengths.clamp_min(lengths.median()).clamp_min(1e-30)  # a short vector's rounding is not news
    return (distances / lengths).nan_to_num(torch.inf, torch.inf).max().item()


def _before_layer(comparison: Comparison, name: str, call: Call, _: nn.Module, args: Any) -> None:
    _take_step(comparison, name, "input", args[0], call.input)


def _after_layer(
    comparison: Comparison, name: str, call: Call, _: nn.Module, __: Any, output: Tensor
) -> None:
    _take_step(comparison, name, "output", output, call.output)


def _take_step(comparison: Comparison, name: str, side: Side, ours: Tensor, theirs: Tensor | None) -> None:
    difference = None
    if theirs is not None and _same_shape(theirs, ours):
        difference = relative_difference(theirs, ours)
        rows = _rows(theirs)
        ours.view(-1, ours.shape[-1])[-len(rows) :] = rows  # in place, so that the shortcut carries it too
    owner = name if side == "output" else name.rpartition(".")[0]
    while owner not in comparison.called:
        owner = owner.rpartition(".")[0]
    comparison.steps.append(Step(name, side, owner, difference))
    comparison.tensors[name, side] = ours.clone()


def _sample_tokens(live: LiveModel) -> Tensor:
    """[1, length] token ids, the same at every call."""
    config = live.checkpoint.config
    length = min(_MANY_TOKENS if live.hooked_layers() else _FEW_TOKENS, config.context_length)
    token_ids = torch.randint(config.vocab_size, (1, length), generator=own_generator(), device="cpu")
    # transformers' classifiers answer for the last token that is not padding.
    if token_ids[0, -1].item() == getattr(getattr(live.module, "config", None), "pad_token_id", None):
        token_ids[0, -1] = (token_ids[0, -1] + 1) % config.vocab_size
    return token_ids


def _ending_alike(reference: GPTModel, live: LiveModel, theirs: Tensor | None) -> GPTModel:
    """With no head layer, a module multiplies by its embedding, or ends at the final norm (GPT2Model)."""
    gives_logits = theirs is None or theirs.shape[-1:] != (reference.config.emb_dim,)
    if "out_head" not in live.paths and not gives_logits:
        reference.add_module("out_head", nn.Identity())
    return reference


def _checked_result(live: LiveModel, theirs: Tensor | None, ours: Tensor) -> Tensor:
    if theirs is None or not _same_shape(theirs, ours):
        found = "no tensor of floats" if theirs is None else f"a tensor of shape {list(theirs.shape)}"
        raise CheckpointError(
            f"{type(live.module).__name__} returns {found}: "
            f"gpt2kit looked for logits [batch, time, outputs], here {list(ours.shape)}"
        )
    return theirs


def _hide_folded_bias(live: LiveModel, calls: dict[str, Call]) -> None:
    """A checkpoint keeps a head's bias in the final norm's shift, so the tensor between them may differ."""
    if "out_head" in calls and getattr(live.layer("out_head"), "bias", None) is not None:
        calls["out_head"].input = None
        calls.get("final_norm", Call()).output = None


def _tolerance(live: LiveModel) -> float:
    """Wider where the module's device multiplies matrices with fewer bits, as TensorFloat-32 does."""
    matrix = torch.randn(64, 64, generator=own_generator(), device="cpu")
    on_device = matrix.to(next(live.module.parameters()).device)
    rounding = relative_difference((on_device @ on_device).cpu(), matrix.double() @ matrix.double())
    return max(_TOLERANCE, 100 * rounding)


def _same_shape(theirs: Tensor, ours: Tensor) -> bool:
    return theirs.shape[-1:] == ours.shape[-1:] and len(_rows(theirs)) in (1, len(_rows(ours)))


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])
