"""Three models in plain PyTorch style. With other import lines, PyTorch itself runs this file."""

import math

import nn
import nn.functional as F
from nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from tinygrad_ko import torch

device = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def make_step(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-4)

    def step(*batch):
        optimizer.zero_grad(set_to_none=True)
        loss = model(*batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.detach()

    return step


class Norm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, x):
        variance = x.var(-1, keepdim=True, unbiased=False)
        return (x - x.mean(-1, keepdim=True)) * torch.rsqrt(
            variance + 1e-5
        ) * self.weight + self.bias


class Block(nn.Module):
    def __init__(self, width, heads, context):
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = Norm(width), Norm(width)
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 32), nn.GELU(), nn.Linear(32, width))
        mask = torch.tril(torch.ones(context, context)).view(1, 1, context, context)
        self.register_buffer("mask", mask)

    def forward(self, x):
        B, T, C = x.size()
        parts = self.qkv(self.norm1(x)).split(C, dim=2)
        q, k, v = (part.view(B, T, self.heads, -1).transpose(1, 2) for part in parts)
        scores = (q @ k.transpose(-2, -1)) * (1.0 / math.sqrt(k.size(-1)))
        scores = scores.masked_fill(self.mask[:, :, :T, :T] == 0, float("-inf"))
        mixed = (F.softmax(scores, dim=-1) @ v).transpose(1, 2).contiguous().view(B, T, C)
        x = x + self.proj(mixed)
        return x + self.mlp(self.norm2(x))


class GPT(nn.Module):
    def __init__(self, vocabulary=11, width=16, context=8):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(context, width)
        self.blocks = nn.ModuleList([Block(width, 2, context) for _ in range(2)])
        self.norm, self.head = Norm(width), nn.Linear(width, vocabulary, bias=False)
        self.tokens.weight = self.head.weight
        for parameter in self.parameters():
            if parameter.dim() > 1:
                torch.nn.init.trunc_normal_(parameter, std=0.3)

    def logits(self, ids):
        places = torch.arange(0, ids.size(1), dtype=torch.long, device=ids.device)
        x = self.tokens(ids) + self.positions(places)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))

    def forward(self, ids, targets):
        logits = self.logits(ids)
        return F.cross_entropy(logits.view(-1, logits.size(-1)), targets.view(-1), ignore_index=-1)

    @torch.no_grad()
    def generate(self, ids, _):
        ids = ids[:, :5]
        for _ in range(2):
            logits = self.logits(ids)[:, -1, :] / 0.8
            best, _ = torch.topk(logits, 3)
            logits[logits < best[:, [-1]]] = -float("inf")
            chance, choice = torch.max(F.softmax(logits, dim=-1), 1, keepdim=True)
            ids = torch.cat((ids, choice), dim=1)
        return ids, chance


class Diffusion(nn.Module):
    def __init__(self, steps=3, width=8):
        super().__init__()
        self.steps, self.width = steps, width
        self.time = nn.Sequential(nn.Linear(width, width), nn.Mish(), nn.Linear(width, 2 * width))
        self.label = nn.Embedding(3, width, padding_idx=0)
        self.down = nn.Conv2d(1, width, 3, stride=2, padding=1, padding_mode="reflect")
        self.norm = nn.InstanceNorm2d(width, affine=True)
        self.up = nn.Sequential(nn.SiLU(), nn.Conv2d(width, 4, 1), nn.PixelShuffle(2))
        alphas = torch.cumprod(1.0 - torch.linspace(0.05, 0.4, steps), dim=0)
        self.register_buffer("alphas", F.pad(alphas, (1, 0), value=1.0))

    def noise_in(self, x, t, labels):
        half = self.width // 2
        rates = torch.exp(-math.log(100) * torch.arange(half, device=x.device) / half)
        angles = t[:, None] * rates[None, :]
        embedding = torch.cat([angles.sin(), angles.cos()], dim=-1) + self.label(labels)
        scale, shift = self.time(embedding)[..., None, None].chunk(2, dim=1)
        return self.up(torch.addcmul(shift, self.norm(self.down(x)), scale + 1))

    def alpha(self, t):
        return self.alphas.gather(-1, t).reshape(-1, 1, 1, 1)

    def forward(self, images, noise, t, labels):
        noisy = self.alpha(t).sqrt() * images + (1 - self.alpha(t)).sqrt() * noise
        return F.mse_loss(self.noise_in(noisy, t, labels), noise)

    @torch.inference_mode()
    def generate(self, images, x, _, labels):
        both = torch.cat([labels, labels.new_zeros(labels.size())])
        for step in reversed(range(1, self.steps + 1)):
            t = torch.tensor([step], device=device).repeat(x.size(0))
            guesses = self.noise_in(x.repeat(2, 1, 1, 1), t.tile(2), both)
            guided, free = guesses.split(x.size(0))
            noise = torch.lerp(free, guided, 1.5)
            clean = (x - (1 - self.alpha(t)).sqrt() * noise) / self.alpha(t).sqrt()
            peak = clean.abs().flatten(1).amax(1).clamp_min(1.0).view(-1, 1, 1, 1)
            x = self.alpha(t - 1).sqrt() * clean / peak + (1 - self.alpha(t - 1)).sqrt() * noise
        return (x.clamp_(-1, 1),)


class Seq2Seq(nn.Module):
    def __init__(self, vocabulary=11, width=6):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width, padding_idx=0)
        self.encoder = nn.LSTM(width, width, batch_first=True, bidirectional=True)
        self.bridge, self.score = nn.Linear(2 * width, width), nn.Linear(3 * width, width)
        self.v = nn.Parameter(torch.Tensor(width).uniform_(-1, 1))
        self.decoder, self.out = nn.GRU(3 * width, width), nn.Linear(width, vocabulary)

    def encode(self, source, lengths):
        packed = pack_padded_sequence(self.embedding(source), lengths.cpu(), True, False)
        output, (hidden, _) = self.encoder(packed)
        memory, _ = pad_packed_sequence(output, batch_first=True, total_length=source.size(1))
        return memory, torch.tanh(self.bridge(torch.cat((hidden[-2], hidden[-1]), dim=1)))[None]

    def decode(self, token, hidden, memory, source):
        query = hidden.transpose(0, 1).repeat(1, memory.size(1), 1)
        energy = torch.tanh(self.score(torch.cat((query, memory), 2))).matmul(self.v)
        weights = F.softmax(energy.masked_fill(source.eq(0), -1e9), dim=1).unsqueeze(1)
        inputs = torch.cat((self.embedding(token), torch.bmm(weights, memory).squeeze(1)), 1)
        output, hidden = self.decoder(inputs.unsqueeze(0), hidden)
        return F.log_softmax(self.out(output.squeeze(0)), dim=1), hidden

    def forward(self, source, lengths, target):
        memory, hidden = self.encode(source, lengths)
        outputs = memory.new_zeros(target.size(1) - 1, target.size(0), self.out.out_features)
        for t in range(target.size(1) - 1):
            outputs[t], hidden = self.decode(target[:, t], hidden, memory, source)
        wanted = target[:, 1:].t()
        smooth = torch.full_like(outputs, 0.01).scatter_(2, wanted.unsqueeze(2), 0.9)
        mask = wanted != 0
        return -((outputs * smooth).sum(2) * mask).sum() / mask.sum()

    @torch.no_grad()
    def generate(self, source, lengths, target):
        (memory, hidden), token, tokens, total = self.encode(source, lengths), target[:, 0], [], 0
        for _ in range(2):
            scores, hidden = self.decode(token, hidden, memory, source)
            best, token = scores.max(dim=1)
            tokens, total = [*tokens, token], total + best
        return torch.stack(tokens, dim=1), total
