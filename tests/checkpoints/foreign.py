"""Models and files as other programs make them."""

import numpy as np
import torch
from llms_from_scratch import ch04
from torch import nn

from gpt2kit import GPTModel

TOKENS = [3, 1, 4, 15, 9, 2, 6]
BOOK_CONFIG = {
    "vocab_size": 40,
    "context_length": 16,
    "emb_dim": 12,
    "n_heads": 3,
    "n_layers": 2,
    "drop_rate": 0.1,
    "qkv_bias": True,
}
COURSE_CONFIG = {
    "vocabulary_size": 40,
    "context_length": 16,
    "embedding_dim": 12,
    "n_heads": 3,
    "n_layers": 2,
    "dropout_rate": 0.1,
    "qkv_bias": False,
}


def randomised(model, seed=0):
    torch.manual_seed(seed)
    for name, parameter in model.named_parameters():  # small biases, or one token would always win
        nn.init.normal_(parameter, mean=name.endswith("scale"), std=0.4 if parameter.ndim == 2 else 0.1)
    return model.eval()


def book_model(**changes):
    return randomised(ch04.GPTModel(BOOK_CONFIG | changes))


def logits(model, tokens=TOKENS):
    with torch.no_grad():
        output = model(torch.tensor([tokens]))
    return getattr(output, "logits", output)[0].numpy()


def assert_same_logits(ours, theirs, **options):
    """`ours` is a module or a source."""
    ours = ours if isinstance(ours, nn.Module) else GPTModel.from_pretrained(ours, **options)
    np.testing.assert_allclose(logits(ours), logits(theirs), atol=2e-5, rtol=1e-5)


def as_linear_layers(oracle):
    """transformers' weights as nanoGPT's nn.Linear layers hold them."""
    return {
        name: tensor.T.contiguous() if ".c_" in name and tensor.ndim == 2 else tensor
        for name, tensor in oracle.state_dict().items()
    }


class CourseAttention(nn.Module):
    def __init__(self, config):
        super().__init__()
        width, self.n_heads = config["embedding_dim"], config["n_heads"]
        self.W_query, self.W_key, self.W_value = (nn.Linear(width, width, config["qkv_bias"]) for _ in "qkv")
        self.out = nn.Linear(width, width)
        self.register_buffer("mask", torch.ones(2 * [config["context_length"]]).triu(1))

    def forward(self, x):
        batch, time, width = x.shape
        layers = (self.W_query, self.W_key, self.W_value)
        q, k, v = (layer(x).view(batch, time, self.n_heads, -1).transpose(1, 2) for layer in layers)
        scores = (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(self.mask[:time, :time].bool(), -torch.inf)
        return self.out((scores.softmax(-1) @ v).transpose(1, 2).reshape(batch, time, width))


class CourseBlock(nn.Module):
    def __init__(self, config, attention):
        super().__init__()
        width = config["embedding_dim"]
        self.attention = attention(config)
        self.feedforward = nn.Sequential(
            nn.Linear(width, 4 * width), ch04.GELU(), nn.Linear(4 * width, width)
        )
        self.norm1, self.norm2 = ch04.LayerNorm(width), ch04.LayerNorm(width)

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.feedforward(self.norm2(x))


class CourseModel(nn.Module):
    """A student's own class, in the course's spelling."""

    def __init__(self, config, attention=CourseAttention):
        super().__init__()
        width = config["embedding_dim"]
        self.token_embedding = nn.Embedding(config["vocabulary_size"], width)
        self.position_embedding = nn.Embedding(config["context_length"], width)
        blocks = (CourseBlock(config, attention) for _ in range(config["n_layers"]))
        self.transformer_blocks = nn.Sequential(*blocks)
        self.final_norm = ch04.LayerNorm(width)
        self.out = nn.Linear(width, config["vocabulary_size"], bias=False)

    def forward(self, token_ids):
        x = self.token_embedding(token_ids) + self.position_embedding(torch.arange(token_ids.shape[1]))
        return self.out(self.final_norm(self.transformer_blocks(x)))
