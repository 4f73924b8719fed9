"""`attnmask show`: a picture of a mask given on the command line."""

from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from torch import Tensor

from attnmask.core.limits import MAX_LENGTH
from attnmask.core.plan import Plan
from attnmask.mask import Mask, plan_of
from attnmask.mask.keywords import DEFAULTS
from attnmask.mask.picture import allowed_fractions, band_fractions, cell_size
from attnmask.mask.rules import PER_KEY

_PNG_SIDE = 400
# Counting one band of tiles takes time linear in the keys, so a longer mask has a sample of its bands counted.
_KEYS_COUNTED = 2**27
_MIN_BANDS = 64


def _parse_list(text: str) -> Tensor:
    try:
        runs = [item.split("x") if "x" in item else (item, "1") for item in text.split(",")]
        values, counts = torch.tensor([(int(value), int(count)) for value, count in runs]).T
        return _repeated(values, counts)
    except (ValueError, RuntimeError):
        raise typer.BadParameter(f"expected integers such as 1,1,1,0,0 or 1x3,0x2, got {text!r}") from None


def _repeated(values: Tensor, counts: Tensor) -> Tensor:
    if (total := sum(counts.tolist())) > MAX_LENGTH:
        raise typer.BadParameter(f"a row holds at most {MAX_LENGTH} tokens, got {total}")
    return values.repeat_interleave(counts)[None]


def _parse_window(text: str) -> tuple[int | None, int | None]:
    try:
        left, right = (None if bound.strip().lower() == "none" else int(bound) for bound in text.split(","))
    except ValueError:
        raise typer.BadParameter(f"--window takes LEFT,RIGHT, such as 3,0 or none,2, got {text!r}") from None
    return left, right


def _list_option(description: str) -> Any:
    return typer.Option(parser=_parse_list, metavar="LIST", help=description)


def _length_option(least: int, description: str) -> Any:
    return typer.Option(min=least, max=MAX_LENGTH, help=description)


def show(
    context: typer.Context,
    documents: Annotated[Tensor | None, _list_option("Lengths of packed documents, which get ids from 1.")] = None,
    segment_ids: Annotated[Tensor | None, _list_option("Each key's id.")] = None,
    pad_id: Annotated[int | None, typer.Option(help="The id of padding.")] = None,
    q_segment_ids: Annotated[Tensor | None, _list_option("Each query's id, in cross-attention.")] = None,
    key_mask: Annotated[Tensor | None, _list_option("0 for each hidden key, else 1.")] = None,
    kv_lengths: Annotated[int | None, _length_option(0, "How many slots of a cache are filled.")] = None,
    causal: Annotated[bool, typer.Option("--causal", help="A query sees keys up to its own position.")] = False,
    block_starts: Annotated[Tensor | None, _list_option("1 for each key that opens a block, else 0.")] = None,
    window: Annotated[str | None, typer.Option(metavar="LEFT,RIGHT", help="Keys each way; none is no bound.")] = None,
    q_offset: Annotated[int | None, typer.Option(help="The first query's position among the keys.")] = None,
    branch_ids: Annotated[Tensor | None, _list_option("0 for each key of a prompt, else its branch.")] = None,
    q_len: Annotated[int | None, _length_option(1, "Queries; by default as many as keys.")] = None,
    kv_len: Annotated[int | None, _length_option(1, "Keys, where no list tells.")] = None,
    dense: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="A 4D bool tensor from torch.save.")
    ] = None,
    tile: Annotated[int, typer.Option(min=1, help="The side of the tiles that are counted.")] = 64,
    png: Annotated[Path | None, typer.Option(dir_okay=False, help="Write a PNG here; needs the plot extra.")] = None,
) -> None:
    """Draw a mask, with the fraction of tiles that it skips.

    The options are the rules of attnmask.Mask. In a LIST, 1x3,0x2 is short for 1,1,1,0,0.

    Example: attnmask show --segment-ids 1x3,0x2,2x5,3x4 --pad-id 0 --causal
    """
    rules: Any = {name: rule for name, rule in context.params.items() if name in DEFAULTS and rule is not None}
    if documents is not None:
        if segment_ids is not None or (documents < 0).any():
            raise typer.BadParameter("--documents takes lengths of 0 or more, in place of --segment-ids")
        rules["segment_ids"] = _repeated(torch.arange(documents.shape[1]) + 1, documents[0])
    if dense is None and not rules.keys() & {"kv_len", *PER_KEY}:
        raise typer.BadParameter("no option tells the number of keys; pass --kv-len, --documents or --segment-ids")
    if kv_lengths is not None:
        rules["kv_lengths"] = torch.tensor([kv_lengths])
    if window is not None:
        rules["window"] = _parse_window(window)
    try:
        mask = Mask(**rules) if dense is None else Mask.from_dense(_load(dense), **rules)
    except (TypeError, ValueError) as error:
        raise typer.BadParameter(str(error)) from None
    if 0 in mask.shape:
        raise typer.BadParameter(f"a mask of shape {list(mask.shape)} has no pairs to draw")
    plan = plan_of(mask)
    summary = _tile_summary(plan, tile)
    if png is None:
        typer.echo(f"{mask}\n{summary}")
    else:
        _write_png(plan, summary, png)
        typer.echo(f"Wrote {png}\n{summary}")


def _load(path: Path) -> Tensor:
    try:
        loaded = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # torch raises a different type for each way in which a file can be wrong
        raise ValueError(f"{path} is not a tensor written by torch.save") from error
    if isinstance(loaded, Tensor) and (loaded.is_meta or loaded.is_nested or loaded.layout != torch.strided):
        raise ValueError(f"{path} must hold a plain tensor, not a meta, nested or sparse one")
    return loaded


def _tile_summary(plan: Plan, tile: int) -> str:
    batch, heads, q_len, kv_len = plan.shape
    bands = -(-q_len // tile)
    counted = min(bands, max(_MIN_BANDS, _KEYS_COUNTED // (batch * heads * kv_len)))
    sample = [(2 * stretch + 1) * bands // (2 * counted) for stretch in range(counted)]
    cell = min(tile, q_len), min(tile, kv_len)
    skipped = sum(
        int((fractions == 0).sum())
        for row in range(batch)
        for head in range(heads)
        for fractions in band_fractions(plan, row, head, cell, sample)
    )
    band_tiles = batch * heads * -(-kv_len // tile)
    fraction, tiles = skipped / (counted * band_tiles), f"{bands * band_tiles:,} tiles of {tile} x {tile}"
    return (
        f"Skips {skipped:,} of {tiles} ({fraction:.1%})"
        if counted == bands
        else f"Skips about {fraction:.1%} of {tiles}"
    )


def _write_png(plan: Plan, title: str, path: Path) -> None:
    """Draws the first row and head."""
    try:
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator
    except ImportError:
        raise typer.BadParameter("--png needs matplotlib, from attnmask's plot extra: pip install matplotlib") from None
    batch, heads, q_len, kv_len = plan.shape
    cell = cell_size(plan, _PNG_SIDE)
    fraction = allowed_fractions(plan, 0, 0, cell)
    shade = ((0.3 + 0.7 * fraction) * (fraction > 0)).numpy()  # a cell with few pairs must not look empty
    aspect = min(max(q_len / kv_len, 0.25), 1.5)
    figure = Figure(figsize=(5.2, 0.8 + 4.4 * aspect), layout="constrained")
    axes = figure.subplots()
    extent = (-0.5, fraction.shape[1] * cell[1] - 0.5, fraction.shape[0] * cell[0] - 0.5, -0.5)
    axes.imshow(shade, cmap="Blues", vmin=0, vmax=1, extent=extent, aspect="auto", interpolation="nearest")
    keys = "key" if batch * heads == 1 else "key (row 0, head 0)"
    axes.set(xlim=(-0.5, kv_len - 0.5), ylim=(q_len - 0.5, -0.5), xlabel=keys, ylabel="query")
    axes.set_title(title, fontsize="medium")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    try:
        figure.savefig(path, format="png", dpi=110)
    except OSError as error:
        raise typer.BadParameter(f"cannot write {path}: {error.strerror}") from None
