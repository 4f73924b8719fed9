"""`attnmask show`: a picture of a mask given on the command line."""

import math
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from torch import Tensor

from attnmask.mask import Mask
from attnmask.mask.picture import allowed_shares, cell_size

_PNG_SIDE = 400
# Counting one band of tiles takes time linear in the keys, so a longer mask has a sample of its bands counted.
_KEYS_COUNTED = 2**27
_MIN_BANDS = 64


def _parse_list(text: str) -> Tensor:
    try:
        runs = [item.split("x") if "x" in item else (item, "1") for item in text.split(",")]
        values, counts = torch.tensor([(int(value), int(count)) for value, count in runs]).T
        return values.repeat_interleave(counts)[None]
    except (ValueError, RuntimeError):
        raise typer.BadParameter(f"expected integers such as 1,1,1,0,0 or 1x3,0x2, got {text!r}") from None


def _parse_window(text: str) -> tuple[int | None, int | None]:
    try:
        left, right = (None if bound.strip().lower() == "none" else int(bound) for bound in text.split(","))
    except ValueError:
        raise typer.BadParameter(f"--window takes LEFT,RIGHT, such as 3,0 or none,2, got {text!r}") from None
    return left, right


def _list_option(description: str) -> Any:
    return typer.Option(parser=_parse_list, metavar="LIST", help=description)


def show(
    documents: Annotated[Tensor | None, _list_option("Lengths of packed documents, which get ids from 1.")] = None,
    segment_ids: Annotated[Tensor | None, _list_option("Each key's id.")] = None,
    pad_id: Annotated[int | None, typer.Option(help="The id of padding.")] = None,
    q_segment_ids: Annotated[Tensor | None, _list_option("Each query's id, in cross-attention.")] = None,
    key_mask: Annotated[Tensor | None, _list_option("0 for each hidden key, else 1.")] = None,
    kv_lengths: Annotated[int | None, typer.Option(help="How many slots of a cache are filled.")] = None,
    causal: Annotated[bool, typer.Option("--causal", help="A query sees keys up to its own position.")] = False,
    block_starts: Annotated[Tensor | None, _list_option("1 for each key that opens a block, else 0.")] = None,
    window: Annotated[str | None, typer.Option(metavar="LEFT,RIGHT", help="Keys in reach; none is no bound.")] = None,
    q_offset: Annotated[int | None, typer.Option(help="The first query's position among the keys.")] = None,
    branch_ids: Annotated[Tensor | None, _list_option("0 for each key of a prompt, else its branch.")] = None,
    q_len: Annotated[int | None, typer.Option(min=1, help="Queries; by default as many as keys.")] = None,
    kv_len: Annotated[int | None, typer.Option(min=1, help="Keys, where no list tells.")] = None,
    dense: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="A 4D bool tensor from torch.save.")
    ] = None,
    tile: Annotated[int, typer.Option(min=1, help="The side of the tiles that are counted.")] = 64,
    png: Annotated[Path | None, typer.Option(dir_okay=False, help="Write a PNG here; needs the plot extra.")] = None,
) -> None:
    """Draw a mask, with the share of tiles that it skips.

    The options are the rules of attnmask.Mask. In a LIST, 1x3,0x2 is short for 1,1,1,0,0.

    Example: attnmask show --segment-ids 1x3,0x2,2x5,3x4 --pad-id 0 --causal
    """
    if documents is not None:
        if segment_ids is not None or (documents < 0).any():
            raise typer.BadParameter("--documents takes lengths of 0 or more, in place of --segment-ids")
        segment_ids = torch.repeat_interleave(documents[0])[None] + 1
    per_key = {"segment_ids": segment_ids, "key_mask": key_mask, "block_starts": block_starts, "branch_ids": branch_ids}
    if dense is None and kv_len is None and all(rule is None for rule in per_key.values()):
        raise typer.BadParameter("no option tells the number of keys; pass --kv-len, --documents or --segment-ids")
    options: dict[str, Any] = {
        **per_key,
        "pad_id": pad_id,
        "q_segment_ids": q_segment_ids,
        "kv_lengths": None if kv_lengths is None else torch.tensor([kv_lengths]),
        "causal": causal,
        "window": None if window is None else _parse_window(window),
        "q_offset": q_offset,
        "q_len": q_len,
        "kv_len": kv_len,
    }
    rules = {name: rule for name, rule in options.items() if rule is not None}
    try:
        mask = Mask(**rules) if dense is None else Mask.from_dense(_load(dense), **rules)
    except (TypeError, ValueError) as error:
        raise typer.BadParameter(str(error)) from None
    if 0 in mask.shape:
        raise typer.BadParameter(f"a mask of shape {list(mask.shape)} has no pairs to draw")
    summary = _tile_summary(mask, tile)
    if png is None:
        typer.echo(f"{mask}\n{summary}")
    else:
        _write_png(mask, summary, png)
        typer.echo(f"Wrote {png}\n{summary}")


def _load(path: Path) -> Tensor:
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # torch raises a different type for each way in which a file can be wrong
        raise ValueError(f"{path} is not a tensor written by torch.save") from error


def _tile_summary(mask: Mask, tile: int) -> str:
    batch, heads, q_len, kv_len = mask.shape
    bands = math.ceil(q_len / tile)
    counted = min(bands, max(_MIN_BANDS, _KEYS_COUNTED // (batch * heads * kv_len)))
    sample = [(2 * stretch + 1) * bands // (2 * counted) for stretch in range(counted)]
    skipped = sum(
        int((allowed_shares(mask, row, head, (tile, tile), sample) == 0).sum())
        for row in range(batch)
        for head in range(heads)
    )
    band_tiles = batch * heads * math.ceil(kv_len / tile)
    share, tiles = skipped / (counted * band_tiles), f"{bands * band_tiles:,} tiles of {tile} x {tile}"
    return f"Skips {skipped:,} of {tiles} ({share:.1%})" if counted == bands else f"Skips about {share:.1%} of {tiles}"


def _write_png(mask: Mask, title: str, path: Path) -> None:
    """Draws the first row and head."""
    try:
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator
    except ImportError:
        raise typer.BadParameter("--png needs matplotlib, from attnmask's plot extra: pip install matplotlib") from None
    batch, heads, q_len, kv_len = mask.shape
    cell = cell_size(mask, _PNG_SIDE)
    share = allowed_shares(mask, 0, 0, cell)
    shade = ((0.3 + 0.7 * share) * (share > 0)).numpy()  # a cell with few pairs must not look empty
    aspect = min(max(q_len / kv_len, 0.25), 1.5)
    figure = Figure(figsize=(5.2, 0.8 + 4.4 * aspect), layout="constrained")
    axes = figure.subplots()
    extent = (-0.5, share.shape[1] * cell[1] - 0.5, share.shape[0] * cell[0] - 0.5, -0.5)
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
