"""Graphs with more weights than one ONNX file can hold. Those go to a second file beside it."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx
from onnx.external_data_helper import set_external_data

from multivstain.files import check_replaceable

# A file holds under 2 GiB. The rest is room for the graph and the card.
MOST_INSIDE = 1_900_000_000
# Smaller tensors include the shapes, which runtimes must find in the graph itself.
_LEAST_OUTSIDE = 4096


def weights_beside(model: Path) -> Path:
    return model.with_name(f"{model.name}.data")


@contextmanager
def weights_set_aside(model: onnx.ModelProto, path: Path, *, overwrite: bool) -> Iterator[Path | None]:
    """Yield the folder in which the weights of a large `model` lie meanwhile, or None if it is small.

    If the block succeeds, they go beside `path`. The graph holds their checksums, so the model's hash covers them.
    """
    large = [tensor for tensor in model.graph.initializer if len(tensor.raw_data) >= _LEAST_OUTSIDE]
    if sum(len(tensor.raw_data) for tensor in large) <= MOST_INSIDE:
        yield None
        return
    target = weights_beside(path)
    check_replaceable(target, overwrite=overwrite)
    with TemporaryDirectory(".partial", f"{path.name}.", path.parent) as folder:
        with Path(folder, target.name).open("wb") as file:
            for tensor in large:
                data = tensor.raw_data
                checksum = hashlib.sha1(data).hexdigest()
                set_external_data(tensor, target.name, offset=file.tell(), length=len(data), checksum=checksum)
                tensor.ClearField("raw_data")
                file.write(data)
        yield Path(folder)
        Path(folder, target.name).replace(target)
