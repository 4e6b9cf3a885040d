"""What attention variants are made of. `generate.VariantBuilder` fills in the fields.

`s` stands for the scores, `p` for the weights, and `b`, `h`, `i` and `j` for a score's batch, head, query and key.
`table_hj` is a new input with a number for each head and key. `share_` has positive ones, `count_` integers of
about 16, and `flag_` booleans. What is made `outside` is eager's work, and reaches the compiler as an input.
"""

from braze.tools.fuzz.templates import lines

MEASURES = {
    "batch": "{q}.shape[0]",
    "queries": "{q}.shape[2]",
    "keys": "{k}.shape[2]",
    "dtype": "{q}.dtype",
    "wide": "torch.promote_types({q}.dtype, torch.float32)",
}
INDICES = {
    "b": "torch.arange({batch}, device=device)[:, None, None, None]",
    "h": "torch.arange({heads}, device=device)[:, None, None]",
    "i": "torch.arange({queries}, device=device)[:, None]",
    "j": "torch.arange({keys}, device=device)[None]",
}

PACKED = lines("""
    {x}.chunk(3, -1)[{at}].unflatten(-1, ({heads}, -1)).transpose(1, 2)
    {x}.unflatten(-1, (3, {heads}, -1)).permute(2, 0, 3, 1, 4)[{at}]
    {x}.unflatten(-1, ({heads}, 3, -1))[:, :, :, {at}].transpose(1, 2)
""")
SPLIT = "{x}.unflatten(-1, ({parts}, -1)).transpose(1, 2)"
PREPARED = lines("""
    F.normalize({x}, dim=-1) * 3 ; F.rms_norm({x}, {x}.shape[-1:]) ; F.elu({x}) + 1 ; {x} * 0.7
    {x} * 0.8 + torch.cat([-{x}.chunk(2, -1)[1], {x}.chunk(2, -1)[0]], -1) * 0.6
""")
REPEATED = lines("""
    {x}.repeat_interleave({groups}, 1) ; {x}[:, :, None].expand(-1, -1, {groups}, -1, -1).flatten(1, 2)
    {x}.repeat(1, {groups}, 1, 1)
""")

# Each family is as likely as another. Some masks leave a query with no key.
MASKS = (
    lines("{j} <= {i} ; {i} >= {j} ; {j} - {i} < 1"),
    lines("{j} <= {i} + ({keys} - {queries}) ; {j} <= {i} ; {j} < {i} ; {j} >= {i} ; {j} <= 2 * {i}"),
    lines("({j} <= {i}) & ({i} - {j} < {few}) ; ({i} - {j}).abs() <= {few} ; ({i} - {j}).abs() <= {few} * ({h} + 1)"),
    lines("({j} <= {i}) | ({j} < {few}) ; ({j} <= {i}) | ({j} < {count_b} * 3) ; {j} < {keys} - {few} // 4"),
    lines("{i} // {few} == {j} // {few} ; {i} // {few} >= {j} // {few} ; ({i} - {j}) % 3 == 0"),
    lines("{documents}[{i}] // 24 == {documents}[{j}] // 24"),
    lines("""
        ({j} < 4) | (({i} - {j}).abs() < {few}) ; ({i} // 70 - {j} // 70).abs() != 1 ; ({i} // 64 + {j} // 64) % 2 == 0
    """),
    lines("{j} <= {count_b} * {keys} // 24 ; {j} >= {count_b} * {keys} // 48 ; {flag_bj} ; {flag_ij} ; {flag}"),
)
MADE = ("{x}", "{x}", "outside(lambda: {x})")
BLOCK_MASKS = [
    "outside(lambda: create_block_mask(lambda b, h, i, j: {visible}, {batch}, {heads}, {queries}, {keys}, "
    f"{rest}))"
    for rest in ("device", "device", "device, 64", "device, (32, 64)")
]
# The spoiler is NaN or an infinity, and goes to the keys that no query sees.
SPOILT = (
    "outside(lambda: torch.where({visible}.expand({batch}, {heads}, {queries}, {keys}).any(1, True).any(2)[..., None], "
    "{x}, {x} + {spoiler}))"
)
LOWEST = ("-torch.inf", "-torch.inf", "-torch.inf", "torch.finfo({dtype}).min", "torch.finfo({dtype}).min", "-1e4")
ADDED = lines("""
    {q}.new_zeros({visible}.shape).masked_fill(~{visible}, {lowest})
    torch.where({visible}, {q}.new_zeros(()), {lowest}) ; (1 - {visible}.to({dtype})) * torch.finfo({dtype}).min
""")
HIDDEN = lines("{s}.masked_fill(~{visible}, {lowest}) ; torch.where({visible}, {s}, {lowest})")
ZEROED = lines("{p}.masked_fill(~{visible}, 0) ; {p} * {visible} ; torch.where({visible}, {p}, 0)")

_BATCHED = "{q}.flatten(0, 1), {k}.flatten(0, 1).mT"
SCORES = lines(
    """
    {q} @ {k}.mT * {scale} ; {q} @ {k}.transpose(-2, -1) / {width} ** 0.5 ; ({q} * {scale}) @ {k}.mT
    torch.einsum('bhid,bhjd->bhij', {q}, {k}) * {scale} ; ({k} @ {q}.mT).mT * {scale}
    torch.bmm($).unflatten(0, (-1, {heads})) * {scale}
    torch.baddbmm({table_ij}.flatten(0, -2), $, alpha={scale}).unflatten(0, (-1, {heads}))
    ({q} @ {k}.mT).mul_({scale}).sub_(1)
    {q}.to({wide}) @ {k}.to({wide}).mT * {scale}
""".replace("$", _BATCHED)
)
OTHER_SCORES = lines("{q}[..., ::2] @ {k}[..., 1::2].mT * {scale} ; {q}.flip(-1) @ {k}.mT * {scale}")
BIASED = lines("""
    {s} + {table} ; {s} + {table} ; {s} + {table_hij} ; {s} + {share_h} * 0.1 * ({j} - {i})
    {s} - (({h} + 1).to({dtype}) * -2).exp2() * ({i} - {j}).abs()
    {s} + {distances}[{h}, ({i} - {j}).clamp(-16, 16) + 16]
""")
MODIFIED = lines("""
    ({s} / 5).tanh() * 5 ; 30 * torch.tanh({s} / 30) ; {s}.clamp(-2, 2) ; {s} * {table}.sigmoid() ; {s} * {table_h}
    {s} / ({share_h} + 0.5) ; {s} + F.logsigmoid({table_bhj}) ; {s} * 8 ; {s} + 20
    {s} * (({i} - {j}).abs().to({dtype}) * -0.02).exp()
""")

UNDIVIDED = "({s} - {s}.amax(-1, True)).exp()"
# These give no weight to a score of -inf.
NORMALISED = [
    *["{s}.softmax(-1)"] * 8,
    *["F.softmax({s}, -1, dtype={wide})"] * 3,
    UNDIVIDED,
    *lines("""
        {s}.log_softmax(-1).exp() ; ({s} - {s}.logsumexp(-1, True)).exp() ; {s}.softmax(-1).nan_to_num() ; {s}.sigmoid()
        (lambda e: e / e.sum(-1, True))(({s} - {s}.amax(-1, True).detach()).exp()) ; {s}.softmax(-2)
        (lambda e: e / e.sum(-1)[..., None])(({s} - {s}.max(-1, True).values).exp())
        (lambda p: p.masked_fill(p.isnan(), 0))({s}.softmax(-1))
        torch.cat([{s}, {table_h}.expand(*{s}.shape[:-1], 1)], -1).softmax(-1)[..., :-1]
        (lambda m: ({s} - m).exp() / (({s} - m).exp().sum(-1, True) + (-m).exp()))({s}.amax(-1, True).clamp(min=0))
    """),
]
PLAIN = lines("{s} ; {s}.sigmoid() ; ({s} - 3).sigmoid() ; {s}.relu().square() / {keys} ; F.silu({s}) / 16")
WEIGHTED = lines("""
    F.dropout({p}, 0.25) ; F.dropout({p}, 0.25) ; {p} * {table}.sigmoid() ; {p} * {flag} ; {p} * 2 ; {p}.clamp(max=0.1)
""")
AVERAGED = lines("""
    {p} @ {v} ; {p} @ {v} ; {p} @ {v} ; torch.einsum('bhij,bhjd->bihd', {p}, {v}).transpose(1, 2) ; ({v}.mT @ {p}.mT).mT
    torch.bmm({p}.flatten(0, 1), {v}.flatten(0, 1)).unflatten(0, (-1, {heads}))
""")
# Each with its chance.
RETURNED = (("{p}", 0.08), ("{p}.mean(1)", 0.03), ("{s}.logsumexp(-1)", 0.05))
FINISHED = lines("""
    {o}.transpose(1, 2).flatten(2) ; {o}.transpose(1, 2).flatten(2) ; {o} * {o}[..., :1].sigmoid() ; {o}.sum(1)
    F.rms_norm({o}, {o}.shape[-1:], eps=1e-3) ; {o} + {q}[..., :1] ; {o}[:, :, -1]
""")

SDPA = [
    f"F.scaled_dot_product_attention({{q}}, {{k}}, {{v}}, {{mask}}, {scale}enable_gqa={{grouped}})"
    for scale in ("", "scale=abs({scale}), ")
]
FLEX = (
    "flex_attention({q}, {k}, {v}, lambda s, b, h, i, j: {score}, {blocks}, {scale}, {grouped}, "
    "return_aux=AuxRequest(lse=True))"
)
