"""A Sphinx extension that adds a card for each notebook to gallery.md.

A card shows the picture of the cell that is tagged `thumbnail`, or else the notebook's last.
"""

import base64
import io

import nbformat
from PIL import Image, ImageOps

WIDTH, HEIGHT = 600, 360

CARD = """
````{{grid-item-card}} {title}
:link: /notebooks/{name}
:link-type: doc

```{{image}} generated/{name}.png
:alt: A figure from the notebook
```
````
"""


def card(path, folder):
    cells = nbformat.read(path, as_version=4).cells
    tagged = [cell for cell in cells if "thumbnail" in cell.metadata.get("tags", [])]
    outputs = [output for cell in tagged or cells for output in cell.get("outputs", [])]
    pictures = [one.data["image/png"] for one in outputs if "image/png" in one.get("data", {})]
    picture = Image.open(io.BytesIO(base64.b64decode(pictures[-1]))).convert("RGB")
    top = picture.crop((0, 0, picture.width, min(picture.height, picture.width * 3 // 4)))
    ImageOps.pad(top, (WIDTH, HEIGHT), color="white").save(folder / f"{path.stem}.png")
    return CARD.format(title=cells[0].source.splitlines()[0].lstrip("# "), name=path.stem)


def add_cards(app, page, source):
    if page == "docs/gallery":
        folder = app.srcdir / "docs" / "generated"
        folder.mkdir(exist_ok=True)
        cards = [card(path, folder) for path in sorted(app.srcdir.glob("notebooks/*.ipynb"))]
        source[0] += f"\n`````{{grid}} 1 2 2 2\n:gutter: 3\n{''.join(cards)}`````\n"


def setup(app):
    app.connect("source-read", add_cards)
    return {"parallel_read_safe": True}
