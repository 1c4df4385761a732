"""As `Tiles.add`. The low bits of a key are free, and say where it came from."""

from typing import Any

from ulpscope._arrays.formats import Array

from .base import CHUNK, i32, inner, u32


@inner
def pool_tiles(keys: Array, start: int, grid: Any, best: Array, where: Array) -> None:
    """For long rows: the largest key of each run that lies in one tile."""
    columns, height, width, across = grid
    done = 0
    while done < len(keys):
        row, column = divmod(start + done, columns)
        run = keys[done : done + min(width - column % width, columns - column)]
        top = i32(0)
        for i in range(len(run)):
            top = max(top, i32((run[i] & -CHUNK) | (CHUNK - 1 - i)))
        tile = row // height * across + column // width
        if top & -CHUNK > best[tile]:
            best[tile], where[tile] = top & -CHUNK, start + done + CHUNK - 1 - (top & (CHUNK - 1))
        done += len(run)


@inner
def pool_lanes(keys: Array, start: int, grid: Any, best: Array, where: Array, lanes: Array, end: Any) -> None:
    """For short rows: the largest key of each column, until its band of tiles or the block ends."""
    columns, height, width, across = grid
    done, period = 0, len(lanes)
    while done < len(keys):
        band, inside = divmod(start + done, columns * height)
        turn, lane = divmod(inside, period)
        run = keys[done : done + min(period - lane, columns * height - inside)]
        top, mark = lanes[lane : lane + len(run)], i32(CHUNK - 1 - turn % CHUNK)
        for i in range(len(run)):
            top[i] = max(top[i], i32((run[i] & -CHUNK) | mark))
        done += len(run)
        out_of_marks = mark == 0 and lane + len(run) == period
        if inside + len(run) == columns * height or out_of_marks or (end and done == len(keys)):
            first = band * columns * height + (turn - turn % CHUNK + CHUNK - 1) * period
            for lane in range(period):
                key, index = lanes[lane] & -CHUNK, first - (lanes[lane] & (CHUNK - 1)) * period + lane
                tile = band * across + u32(u32(lane) % u32(columns)) // u32(width)
                if key > best[tile] or (key == best[tile] and index < where[tile]):
                    best[tile], where[tile] = key, index
                lanes[lane] = -1
