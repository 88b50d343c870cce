"""How long `mvs-analyze` takes on a million given cells and 10 markers, as a table and as GeoJSON."""

import tempfile
from pathlib import Path

import click
import numpy as np
from evaluate import timed
from tumours import SPACING_UM, Tumour

from multivstain.slides.synthetic import generate_section, write_slide


def write_inputs(folder: Path, cells: int, side_um: int | None = None) -> None:
    """he.tiff, stain.ome.tif and cells.csv. On a larger slide than the cells need, they lie further apart."""
    side_um = side_um or round(cells**0.5) * SPACING_UM
    tumour = Tumour.generate(side_um, side_um / 4, (50, 600, 200), spacing_um=side_um // round(cells**0.5))
    folder.mkdir(exist_ok=True)
    write_slide(he := folder / "he.tiff", generate_section(2048, 2048).rgb, size=(4 * side_um,) * 2)
    tumour.write_stain(folder / "stain.ome.tif", he, trained=generate_section(2048, 2048, seed=1).rgb)
    np.savetxt(folder / "cells.csv", tumour.centres, "%.2f", ",", header="x_um,y_um", comments="")


@click.command(help=__doc__)
@click.option("--cells", default=1_000_000)
def main(cells: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_inputs(folder, cells)
        inputs = [folder / "stain.ome.tif", "--he", folder / "he.tiff"]
        for out, given in (("a", folder / "cells.csv"), ("b", folder / "a/cells.geojson")):
            taken = timed("mvs-analyze", *inputs, "--nuclei", given, "-o", folder / out)
            click.echo(f"{cells:,} cells from {given.name}: {taken} (targets: 120 s and 3 GB)")


if __name__ == "__main__":
    main()
