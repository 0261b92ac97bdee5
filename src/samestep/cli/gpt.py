"""The demo's model and data: a small character-level GPT, and a text cut into windows."""

from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

CONTEXT = 64
SHORTEST_TEXT = 20 * (CONTEXT + 1)


def python_documentation() -> str:
    """The help topics that come with every Python, some 500,000 characters of English."""
    return "\n".join(topics[name] for name in sorted(topics))


class Corpus:
    """A text as (characters, next characters) windows, of which every twentieth is held out."""

    def __init__(self, text: str) -> None:
        self.check(text)
        self.alphabet = sorted(set(text))
        self._codes = {character: code for code, character in enumerate(self.alphabet)}
        windows = self.encode(text).unfold(0, CONTEXT + 1, CONTEXT + 1)
        held_out = torch.arange(len(windows)) % 20 == 19
        self.train = TensorDataset(windows[~held_out, :-1], windows[~held_out, 1:])
        self.held_out = TensorDataset(windows[held_out, :-1], windows[held_out, 1:])

    @staticmethod
    def check(text: str) -> None:
        if len(text) < SHORTEST_TEXT:
            raise ValueError(f"the text has {len(text)} characters: give one with at least {SHORTEST_TEXT}")

    def encode(self, text: str) -> torch.Tensor:
        return torch.tensor([self._codes[character] for character in text])

    def decode(self, codes: torch.Tensor) -> str:
        return "".join(self.alphabet[code] for code in codes.tolist())


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.query_key_value = nn.Linear(width, 3 * width)
        self.attention_out = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        projected = self.query_key_value(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        query, key, value = projected.permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2).flatten(2)
        x = x + self.dropout(self.attention_out(attended))
        return x + self.dropout(self.mlp(self.mlp_norm(x)))


class GPT(nn.Module):
    def __init__(self, vocabulary: int, width: int = 128, depth: int = 2, heads: int = 4, dropout: float = 0.0) -> None:
        super().__init__()
        self.characters = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(CONTEXT, width)
        self.blocks = nn.Sequential(*(Block(width, heads, dropout) for _ in range(depth)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocabulary, bias=False)
        for embedding in (self.characters, self.positions):
            nn.init.normal_(embedding.weight, std=0.1)

    def forward(self, codes: torch.Tensor) -> torch.Tensor:
        x = self.characters(codes) + self.positions.weight[: codes.shape[1]]
        return self.head(self.norm(self.blocks(x)))

    @torch.no_grad()
    def generate(self, codes: torch.Tensor, length: int, temperature: float = 0.7) -> torch.Tensor:
        """`codes`, followed by `length` characters drawn from the model."""
        for _ in range(length):
            logits = self(codes[None, -CONTEXT:])[0, -1]
            codes = torch.cat([codes, torch.multinomial((logits / temperature).softmax(-1), 1)])
        return codes


def next_character_loss(
    model: nn.Module, codes: torch.Tensor, targets: torch.Tensor, per_sample: bool = False
) -> torch.Tensor:
    losses = F.cross_entropy(model(codes).flatten(0, 1), targets.flatten(), reduction="none").view_as(targets)
    return losses.mean(1) if per_sample else losses.mean()
