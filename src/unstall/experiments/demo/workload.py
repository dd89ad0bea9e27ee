"""Lays the demo out as a user's project: a script and its photos."""

from __future__ import annotations

import importlib.util
import shutil
from pathlib import Path

import numpy as np

from unstall.errors import UnstallError

PHOTOS = 480
WIDTH, HEIGHT = 640, 480
_CORNERS = {"circle": 48, "square": 4, "triangle": 3}


def check_requirements() -> None:
    if not all(map(importlib.util.find_spec, ("torch", "PIL"))):
        raise UnstallError("The demo needs torch and Pillow: install unstall with its `demo` extra.")


def write_project(folder: Path, photos: int = PHOTOS) -> Path:
    """Returns the script. It is copied out of the package, so that its lines count as the user's."""
    from PIL import Image, ImageDraw

    random = np.random.default_rng(0)
    grain = random.integers(0, 96, (2 * HEIGHT, 2 * WIDTH, 3), dtype=np.uint8)
    for number in range(photos):
        shape = list(_CORNERS)[number % len(_CORNERS)]
        top, left, x, y, radius, turn, *colour = random.integers(
            [0, 0, 200, 170, 100, 0, 140, 140, 140], [HEIGHT, WIDTH, WIDTH - 200, HEIGHT - 170, 160, 30, 256, 256, 256]
        ).tolist()
        image = Image.fromarray(grain[top : top + HEIGHT, left : left + WIDTH])
        ImageDraw.Draw(image).regular_polygon((x, y, radius), _CORNERS[shape], turn, fill=tuple(colour))
        (folder / "photos" / shape).mkdir(parents=True, exist_ok=True)
        image.save(folder / "photos" / shape / f"{number:04}.jpg", quality=90)
    return Path(shutil.copy(Path(__file__).with_name("train.py"), folder))
