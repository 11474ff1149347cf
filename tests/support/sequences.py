"""What the options of a call mean, in plain PyTorch, one sequence at a time."""

import dataclasses
import itertools
import math

import torch

import foveal

# 128 MiB in float64.
SCORES_PER_CHUNK = 2**24


@dataclasses.dataclass(frozen=True)
class Options:
    """The keywords of `foveal.attention` that bear on the numbers."""

    scale: object = None
    causal: object = False
    diagonal: object = None
    window: object = None
    mask: object = None
    key_lengths: object = None
    cu_seqlens: object = None
    bias: object = None
    bias_before_scale: bool = False
    alibi_slopes: object = None
    softcap: object = None
    sinks: object = None
    q_scale: object = None
    k_scale: object = None
    v_scale: object = None


class Sequence:
    """One sequence, or a whole batch of equally long ones. Rows count from its first query."""

    def __init__(self, q, k, v, options, index, batch, queries, keys):
        self.place = (batch, slice(None), queries)
        self.q, self.k, self.v = q[self.place], k[batch, :, keys], v[batch, :, keys]
        self.options = options
        self.scale = q.shape[3] ** -0.5 if options.scale is None else options.scale
        self._index, self._batch = index, batch
        self._first_query, self._first_key = queries.start, keys.start
        self._keys = torch.arange(self.k.shape[2], device=q.device)

    def row_chunks(self):
        rows = torch.arange(self.q.shape[2], device=self.q.device)
        scores_per_row = self.q.shape[:2].numel() * len(self._keys)
        return rows.split(max(1, SCORES_PER_CHUNK // max(1, scores_per_row)))

    def visible(self, rows):
        """Broadcasts to [batch, heads, rows, keys]."""
        options = self.options
        visible = torch.ones(1, 1, 1, len(self._keys), dtype=torch.bool, device=rows.device)
        left, right = options.window or (None, None)
        if left is not None:
            visible = visible & (self._distance(rows) >= -left)
        if options.causal or right is not None:
            visible = visible & (self._distance(rows) <= (0 if options.causal else right))
        for term in (options.mask, options.bias):
            if term is not None:
                term = self._cut(term, rows)
                visible = visible & (term if term.dtype == torch.bool else term != -math.inf)
        return visible

    def seen_keys(self):
        """[batch, kv_heads, keys, 1]: whether any query that reads this K/V head sees the key."""
        seen = self._keys.new_zeros(*self.q.shape[:2], len(self._keys), dtype=torch.bool)
        for rows in self.row_chunks():
            seen |= self.visible(rows).any(2)
        return seen.unflatten(1, (self.k.shape[1], -1)).any(2)[..., None]

    def scaled(self, products):
        """Scales products of q and k in place."""
        products.mul_(self.scale)
        for table in (self.options.q_scale, self.options.k_scale):
            if table is not None:
                products.mul_(self.by_head(table, products.dtype))
        return products

    def scores(self, products, rows):
        """Turns the products of these rows into scores of their type, and overwrites them."""
        options, scores = self.options, self.scaled(products)
        bias = None if options.bias is None else self._cut(options.bias, rows).to(scores.dtype)
        if options.bias_before_scale:
            scores += self.scale * bias
        if options.softcap is not None:
            scores = options.softcap * scores.div_(options.softcap).tanh_()  # Autograd saves it.
        if bias is not None and not options.bias_before_scale:
            scores += bias
        if options.mask is not None and (mask := self._cut(options.mask, rows)).is_floating_point():
            scores += mask
        if options.alibi_slopes is not None:
            scores -= self.by_head(options.alibi_slopes, scores.dtype) * self._distance(rows).abs()
        visible = self.visible(rows)
        return scores if visible.all() else scores.masked_fill_(~visible, -math.inf)

    def finished(self, out, lse):
        """Applies V's scale and the sinks to plain attention's results."""
        if self.options.v_scale is not None:
            out = out * self.by_head(self.options.v_scale, out.dtype)
        if self.options.sinks is not None:
            total = lse.logaddexp(self.by_head(self.options.sinks, lse.dtype)[..., 0])
            share = torch.where(lse == -math.inf, 0.0, (lse - total).exp())
            out, lse = out * share[..., None], total
        return out, lse

    def part_of(self, term):
        """What covers all of this sequence's scores."""
        return self._cut(term, torch.arange(self.q.shape[2], device=self.q.device))

    def _distance(self, rows):
        """How far each key lies after the one that each row is level with."""
        options = self.options
        diagonal = options.causal if isinstance(options.causal, str) else options.diagonal
        if diagonal == "bottom_right":
            diagonal = self.k.shape[2] - self.q.shape[2]
        return self._keys - (rows[:, None] + (diagonal if isinstance(diagonal, int) else 0))

    def _cut(self, term, rows):
        """The part of a mask or bias that covers these rows."""
        block = (1, 1)
        if isinstance(term, foveal.BlockMask):
            term, block = term.blocks, term.block_size
        term = term[(None,) * (4 - term.ndim)]
        if term.shape[0] != 1:
            term = term[self._batch]
        tokens = (self._first_query + rows, self._first_key + self._keys)
        for axis, index, size in zip((2, 3), tokens, block, strict=True):
            if term.shape[axis] != 1:
                term = term.index_select(axis, index // size)
        return term

    def by_head(self, table, dtype):
        """A [sequences, heads or kv_heads] table as [batch, heads, 1, 1]."""
        table = table.reshape((1, 1, *table.shape)[-2:]).to(dtype)
        if table.shape[0] != 1:
            table = table[self._index]
        return table.repeat_interleave(self.q.shape[1] // table.shape[1], dim=1)[..., None, None]


def sequences(q, k, v, **options):
    options = Options(**options)
    queries, keys = slice(0, q.shape[2]), slice(0, k.shape[2])
    if options.cu_seqlens is None and options.key_lengths is None:
        yield Sequence(q, k, v, options, slice(None), slice(None), queries, keys)
        return
    if (offsets := options.cu_seqlens) is None:
        spans = [(slice(item, item + 1), queries, keys) for item in range(q.shape[0])]
    else:
        query_spans, key_spans = (
            itertools.starmap(slice, itertools.pairwise(x.tolist()))
            for x in ((offsets, offsets) if isinstance(offsets, torch.Tensor) else offsets)
        )
        spans = [(slice(0, 1), *pair) for pair in zip(query_spans, key_spans, strict=True)]
    for index, (batch, queries, keys) in enumerate(spans):
        if options.key_lengths is not None:
            keys = slice(keys.start, keys.start + int(options.key_lengths[index]))
        yield Sequence(q, k, v, options, slice(index, index + 1), batch, queries, keys)


def over_sequences(attend, dtype, q, k, v, **options):
    """The results of a call, given `attend(sequence)`, which yields them for each chunk of rows."""
    out = q.new_zeros(*q.shape[:3], v.shape[3], dtype=dtype)
    lse = q.new_full(q.shape[:3], -math.inf, dtype=dtype)
    for sequence in sequences(q, k, v, **options):
        place = sequence.place
        if sequence.q.numel() and sequence.k.numel():
            chunks = zip(*attend(sequence), strict=True)
            out[place], lse[place] = (torch.cat(parts, dim=2) for parts in chunks)
        out[place], lse[place] = sequence.finished(out[place], lse[place])
    return out, lse


def seen_keys(q, k, **options):
    """[batch, kv_heads, keys, 1]: whether any query of the key's sequence and K/V head sees it."""
    seen = k.new_zeros(*k.shape[:3], 1, dtype=torch.bool)
    for sequence in sequences(q, k, seen, **options):  # As V, it is cut into views.
        if sequence.q.numel():
            sequence.v.copy_(sequence.seen_keys())
    return seen
