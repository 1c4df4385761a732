"""Convolutions, normalisations and losses."""

import math
from functools import partial
from typing import Any

from ulpscope._experiments.paddleapitest.arguments import Arguments
from ulpscope._experiments.paddleapitest.plan import FIXED, Plan, View

from .table import add, long_axes, planned

_MOST_PADDING = 64


def _linear(a: Arguments) -> Plan:
    bias = [(name, "n") for name in a.present("bias")]
    return planned(a, "linear", {}, ("x", "...K"), ("weight", "Kn"), *bias)


def _each(value: Any, rank: int) -> tuple[int, ...]:
    return value if isinstance(value, tuple) else (value,) * rank


def _padding(a: Arguments, name: str, rank: int, last: bool = False) -> tuple[int, ...]:
    """One number per axis, from any of Paddle's forms that pads both ends alike."""
    value = _each(0 if a[name] in ("valid", "VALID") else a[name], rank)
    if len(value) == rank + 2 and all(isinstance(pair, tuple) for pair in value):
        ends = [value[0], value[-1 if last else 1]]
        value = sum(value[1:-1] if last else value[2:], ()) if ends == [(0, 0)] * 2 else ()  # type: ignore[arg-type]
    if len(value) == 2 * rank and name == "paddings":
        value = value[:2] if value[:2] == value[2:] else ()
    elif len(value) == 2 * rank:
        value = value[::2] if value[::2] == value[1::2] else ()
    if len(value) != rank or not all(type(n) is int and 0 <= n <= _MOST_PADDING for n in value):
        raise a.refusal(name, f"both ends of an axis need the same number, up to {_MOST_PADDING}")
    return value


def _image(a: Arguments, rank: int, channel: str) -> tuple[tuple[View, str], View, bool]:
    """The input as (batch, channel, ...), the way back for the result, and whether channels come last."""
    space, letters = ("L", "HW", "DHW")[rank - 1], "uvw"[:rank]
    if a.among("data_format", f"NC{space}", f"N{space}C").endswith("C"):
        there, back = (0, rank + 1, *range(1, rank + 1)), (0, *range(2, rank + 2), 1)
        return (View("x", there), f"...{letters}{channel}"), View("", back), True
    return (View("x"), f"...{channel}{letters}"), View(), False


def _spans(kernel: Any, stride: Any, dilation: Any, rank: int) -> dict[str, int]:
    """Room for two whole windows, so that padding never stands in for terms."""
    axes = zip("uvw", *(_each(each, rank) for each in (kernel, stride, dilation)), strict=False)
    return {letter: (width - 1) * gap + 1 + step for letter, width, step, gap in axes}


def _conv(rank: int, a: Arguments) -> Plan:
    groups, (outputs, inner, *kernel) = a["groups"], a.tensor("weight").shape
    depthwise = groups != 1 and groups == outputs and inner == 1
    grouped = "c" if depthwise else FIXED
    channel, out = ("K", "o") if groups == 1 else (grouped, grouped)
    x, result, last = _image(a, rank, channel)
    params = {name: a[name] for name in ("stride", "dilation", "groups")}
    return planned(
        a,
        f"conv{rank}d",
        params | {"padding": _padding(a, "padding", rank, last)},
        x,
        ("weight", out + channel + FIXED * rank),
        *((name, out) for name in a.present("bias")),
        result=result,
        least=_spans(tuple(kernel), a["stride"], a["dilation"], rank),
        named=lambda tensors: {"groups": tensors["weight"].shape[0]} if depthwise else {},
    )


def _avg_pool(a: Arguments) -> Plan:
    x, result, last = _image(a, 2, "c")
    if any(_padding(a, "padding", 2, last)):
        raise a.refusal("padding")
    a.flag("exclusive")
    params = {"kernel_size": a["kernel_size"], "stride": a["stride"]}
    least = _spans(a["kernel_size"], a["stride"] or a["kernel_size"], 1, 2)
    return planned(a, "avg_pool2d", params, x, result=result, least=least)


def _unfold(a: Arguments) -> Plan:
    params = {"kernel_size": a["kernel_sizes"], "stride": a["strides"], "dilation": a["dilations"]}
    least = _spans(a["kernel_sizes"], a["strides"], a["dilations"], 2)
    params["padding"] = _padding(a, "paddings", 2)
    return planned(a, "unfold", params, ("x", "...cuv"), least=least)


def _grid_sample(a: Arguments) -> Plan:
    params = {"mode": a["mode"], "padding_mode": a["padding_mode"], "align_corners": a.flag("align_corners")}
    # A position in a larger image is rounded more coarsely.
    image, points = ("DHW", "ijk") if len(a.tensor("x").shape) == 5 else ("HW", "ij")
    return planned(a, "grid_sample", params, ("x", f"...c{image}"), ("grid", f"...{points}{FIXED}"))


def _layer_norm(a: Arguments) -> Plan:
    shape, inner = a.tensor("x").shape, _each(a["normalized_shape"], 1)
    if not inner or shape[-len(inner) :] != inner:
        raise a.refusal("normalized_shape", "it is not the end of the shape of x")
    if a.present("weight", "bias") == ["bias"]:
        raise a.refusal("bias", "it needs a weight")
    size, letters, rank = math.prod(inner), "ABCDEFGHI"[: len(inner)], len(inner)
    # A flat weight ties the normalised axes to one length, which halving them would not keep.
    if any(a.tensor(name).shape != inner for name in a.present("weight", "bias")):
        letters = FIXED * rank
    inputs = [(View("x", shape=(*shape[:-rank], size)), f"...{letters}")]
    for name in a.present("weight", "bias"):
        inputs.append((View(name, shape=(size,)), letters[: len(a.tensor(name).shape)]))

    def named(tensors: Any) -> dict[str, Any]:
        shrunk = tensors["x"].shape[-rank:]
        return {} if shrunk == inner else {"normalized_shape": list(shrunk)}

    return planned(a, "layer_norm", {"eps": a["epsilon"]}, *inputs, result=View(shape=shape), named=named)


def _group_norm(a: Arguments) -> Plan:
    a.among("data_format", "NCHW", "NCL", "NCDHW")
    axes = f"b{FIXED}UVW"[: len(a.tensor("x").shape)]
    return planned(a, "group_norm", {"groups": a["num_groups"], "eps": a["epsilon"]}, ("x", axes))


def _batch_norm(a: Arguments) -> Plan:
    """In training, the running statistics are only written."""
    a.among("data_format", "NCHW", "NC", "NCL", "NCDHW")
    a.among("training", True)
    a.among("use_global_stats", None, False)
    a.number("momentum", -math.inf, math.inf)
    unused = {"running_mean": ("c",), "running_var": ("c",)}
    for name in unused:
        if a.tensor(name).shape != a.tensor("x").shape[1:2]:
            raise a.refusal(name, "it needs one element per channel")
    axes = "BcUVW"[: len(a.tensor("x").shape)]
    return planned(a, "batch_norm", {"eps": a["epsilon"]}, ("x", axes), unused=unused)


def _attention(a: Arguments) -> Plan:
    a.flag("enable_gqa")
    a.number("dropout_p", 0, 0 if a.flag("training") else 1)
    mask = [(name, "bhlS"[-len(a.tensor(name).shape) :]) for name in a.present("attn_mask")]
    if mask and (a.flag("is_causal") or a.tensor("attn_mask").dtype != a.tensor("query").dtype):
        raise a.refusal("attn_mask", "it has to be additive, and the only mask")
    # Under a causal mask, a query's position is the number of keys that it sees.
    heads, rows = (0, 2, 1, 3), "L" if a.flag("is_causal") else "l"
    inputs = (("query", f"b{rows}hE"), ("key", "bShE"), ("value", "bShE"))
    params = {"causal": a.flag("is_causal"), "scale": a["scale"]}
    views = ((View(name, heads), axes) for name, axes in inputs)
    return planned(a, "attention", params, *views, *mask, result=View("", heads))


def _loss(op: str, x: str, a: Arguments) -> Plan:
    reduction = a.among("reduction", "mean", "sum", "none")
    labels = long_axes(len(a.tensor(x).shape), () if reduction == "none" else None)
    label = ("label", labels[: len(a.tensor("label").shape)])
    return planned(a, op, {"reduction": reduction}, (x, labels), label)


def _cross_entropy(a: Arguments) -> Plan:
    (*rows, classes), label = a.tensor("input").shape, a.tensor("label").shape
    soft, reduction = a.flag("soft_label"), a.among("reduction", "mean", "sum", "none")
    a.among("axis", -1, len(rows))
    if a["ignore_index"] in range(classes):
        raise a.refusal("ignore_index", "it names a class")
    if label not in (((*rows, classes),) if soft else ((*rows,), (*rows, 1))):
        raise a.refusal("label", "it does not fit the input")
    labels, count = (*long_axes(len(rows), () if reduction == "none" else None), "C"), math.prod(rows)
    return planned(
        a,
        "cross_entropy",
        {"reduction": reduction},
        (View("input", shape=(count, classes)), labels),
        (View("label", shape=(count, classes) if soft else (count,)), labels[: len(label)]),
        result=View(shape=(*rows, *[1] * (len(label) - len(rows))) if reduction == "none" else None),
    )


add("f", "linear", "x weight bias=None", _linear)
for _rank, _format in enumerate(("NCL", "NCHW", "NCDHW"), 1):
    _more = f"bias=None stride=1 padding=0 dilation=1 groups=1 data_format='{_format}'"
    add("f", f"conv{_rank}d", f"x weight {_more}", partial(_conv, _rank))
_more = "padding=0 ceil_mode=False exclusive=True divisor_override=None data_format='NCHW'"
add("f", "avg_pool2d", f"x kernel_size stride=None {_more}", _avg_pool)
add("f", "unfold", "x kernel_sizes strides=1 paddings=0 dilations=1", _unfold)
add("f", "grid_sample", "x grid mode='bilinear' padding_mode='zeros' align_corners=True", _grid_sample)
add("f", "layer_norm", "x normalized_shape weight=None bias=None epsilon=1e-5", _layer_norm)
add("f", "group_norm", "x num_groups epsilon=1e-5 weight=None bias=None data_format='NCHW'", _group_norm)
_more = "training=False momentum=0.9 epsilon=1e-5 data_format='NCHW' use_global_stats=None"
add("f", "batch_norm", f"x running_mean running_var weight=None bias=None {_more}", _batch_norm)
_more = "dropout_p=0.0 is_causal=False training=True backend=None scale=None enable_gqa=True"
add("f", "scaled_dot_product_attention", f"query key value attn_mask=None {_more}", _attention)
add("f", "mse_loss", "input label reduction='mean'", partial(_loss, "mse_loss", "input"))
add("f", "kl_div", "input label reduction='mean' log_target=False", partial(_loss, "kl_div", "input"))
_op = "binary_cross_entropy_with_logits"
add("f", _op, "logit label weight=None reduction='mean' pos_weight=None", partial(_loss, _op, "logit"))
_more = "ignore_index=-100 reduction='mean' soft_label=False axis=-1 use_softmax=True label_smoothing=0.0"
add("f", "cross_entropy", f"input label weight=None {_more}", _cross_entropy)
