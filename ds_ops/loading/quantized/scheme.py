"""How a layer is quantised, whichever format stores it."""

from typing import NamedTuple

from ds_ops.options import CodeFormat

MARKS = ("qweight", "qzeros", "weight_packed", "weight_scale", "weight_scale_inv")  # only a quantised layer has these


def undescribed(layer: str) -> ValueError:
    return ValueError(
        f"{layer} is quantised, and no quantization_config says how: put its maker's into the checkpoint's config.json"
    )


class Scheme(NamedTuple):
    format: CodeFormat
    rows: int | None = 1  # the outputs that share a scale; None for all
    width: int | None = None  # the inputs that share one; None for all
    has_zeros: bool = False  # int4 only
    has_order: bool = False  # an index gives each input's group, as under activation order
    rounds_tokens: bool = False

    def block(self, outputs: int, inputs: int) -> tuple[int, int]:
        return self.rows or outputs, self.width or inputs

    def scales_shape(self, outputs: int, inputs: int) -> tuple[int, int]:
        rows, width = self.block(outputs, inputs)
        return -(-outputs // rows), -(-inputs // width)

    def __str__(self) -> str:
        if self.width is None:
            scales = "with a scale for each output" if self.rows else "with one scale"
        else:
            scales = f"in groups of {self.width}" if self.rows == 1 else f"in blocks of {self.rows} x {self.width}"
        return f"{self.format} {scales}{' with zero points' * self.has_zeros}"
