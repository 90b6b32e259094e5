"""The primitives on a GPU: cuBLASLt, and launches of the Triton kernels."""

from collections.abc import Mapping
from typing import Any

import torch

from overlap import _C
from overlap.formats import SCALE_TILE
from overlap.kernels import combine, convert, skinny
from overlap.kernels.codec import encoding
from overlap.kernels.loader import Argument, kernel_work
from overlap.layouts import ceil_div, round_up
from overlap.libraries import load_cuda
from overlap.matmul.cublaslt import product_work
from overlap.matmul.engine import Engine, Epilogue
from overlap.matmul.operand import Operand, block_scales, tensor_scale
from overlap.matmul.route import Route
from overlap.plan.matrix import Matrix
from overlap.plan.program import Builder


def _scale_strides(scales: Matrix | None) -> dict[str, Argument]:
    return {
        "scale_row_stride": scales.row_stride if scales else None,
        "scale_block_stride": scales.col_stride if scales else None,
    }


class CudaEngine(Engine):
    def __init__(self, builder: Builder) -> None:
        super().__init__(builder)
        self._device = builder.device
        load_cuda()

    def _launch(
        self,
        function: Any,
        programs: int,
        arguments: Mapping[str, Argument],
        constants: Mapping[str, object] | None = None,
        **options: Any,
    ) -> None:
        work = kernel_work(self._device, function, programs, arguments, constants or {}, **options)
        self._works.append(work)

    def multiply(
        self, route: Route, out: Matrix, a: Operand[Matrix], b: Operand[Matrix], epilogue: Epilogue
    ) -> None:
        factors = None
        if not route.on_fp8_cores and (a.scales or b.scales):
            factors = self.builder.scratch(torch.float32, 1, 2)
            arguments = {"out": factors, "a_scale": a.scales, "b_scale": b.scales}
            numbers = {"alpha": epilogue.alpha, "beta": epilogue.beta}
            self._launch(combine.factors, 1, {**arguments, **numbers}, warps=1)
        self._works.append(product_work(self.builder, route, out, a, b, epilogue, factors))

    def skinny_parts(self, a: Matrix, b: Matrix) -> int:
        """Enough splits of k to give every SM work."""
        many = a if a.dtype.itemsize == 1 else b
        tile = skinny.TILES[many.row_major]
        wanted = torch.cuda.get_device_properties(self._device).multi_processor_count * tile.per_sm
        splits = wanted // ceil_div(many.rows, tile.rows)
        return max(1, min(splits, many.cols // (tile.depth * tile.stages)))

    def multiply_skinny(
        self, parts: Matrix, a: Operand[Matrix], b: Operand[Matrix], alpha: float
    ) -> None:
        (few, many), out = ((b, a), parts.t()) if a.scales else ((a, b), parts)
        matrix, scales = many.values, block_scales(many)
        tile = skinny.TILES[matrix.row_major]
        row_tiles = ceil_div(matrix.rows, tile.rows)
        arguments: dict[str, Argument] = {
            "out": out,
            "few": few.values,
            "many": matrix,
            "scale": tensor_scale(many),
            "block_scales": scales,
            "few_rows": few.values.rows,
            "many_rows": matrix.rows,
            "k": matrix.cols,
            "k_per_split": round_up(ceil_div(matrix.cols, parts.batch), tile.depth),
            "row_tiles": row_tiles,
            "few_pitch": few.values.pitch,
            "many_pitch": matrix.pitch,
            "out_few_stride": out.row_stride,
            "out_many_stride": out.col_stride,
            "alpha": alpha,
            **_scale_strides(scales),
        }
        constants = {
            "MANY_K_MAJOR": matrix.row_major,
            "ENCODING": encoding(matrix.dtype, self._device),
            "ROWS": tile.rows,
            "DEPTH": tile.depth,
        }
        aligned = ["few", "many", "k", "k_per_split", "few_pitch", "many_pitch"]
        self._launch(
            skinny.skinny,
            row_tiles * parts.batch,
            arguments,
            constants,
            aligned=aligned if matrix.row_major else [*aligned, "many_rows"],
            warps=tile.warps,
            stages=tile.stages,
        )

    def combine(self, out: Matrix, parts: Matrix, epilogue: Epilogue) -> None:
        elements = out.rows * out.cols
        arguments: dict[str, Argument] = {
            "out": out,
            "parts": parts,
            "bias": epilogue.bias,
            "c": epilogue.c,
            "elements": elements,
            "cols": out.cols if epilogue.bias else None,
            "count": parts.batch,
            "part_stride": parts.batch_stride,
            "beta": epilogue.beta,
        }
        aligned = ("out", "parts", "bias", "c", "elements", "cols", "part_stride")
        programs = ceil_div(elements, combine.ELEMENTS.value)
        self._launch(combine.combine, programs, arguments, aligned=aligned)

    def convert(
        self,
        out: Matrix,
        source: Matrix,
        scales: Matrix | None = None,
        new_scales: Matrix | None = None,
    ) -> None:
        decodes = out.dtype != source.dtype or scales is not None
        if not decodes and out.is_dense and source.is_dense:
            self._works.append(_C.CopyWork(out.address, source.address, source.nbytes))
            return
        if out.batch != source.batch:
            batch = max(out.batch, source.batch)
            out, source = (m if m.batch > 1 else m.split_rows(batch) for m in (out, source))
        rows, cols, warps = convert.TILES[source.row_major, out.row_major]
        row_tiles, col_tiles = ceil_div(source.rows, rows), ceil_div(source.cols, cols)
        layouts: dict[str, Argument] = {
            "out": out,
            "source": source,
            "out_pitch": out.pitch,
            "out_batch_stride": out.batch_stride,
            "source_pitch": source.pitch,
            "source_batch_stride": source.batch_stride,
        }
        sizes = {"rows": source.rows, "cols": source.cols}
        tiles = {"row_tiles": row_tiles, "col_tiles": col_tiles}
        scaling = {"scales": scales, "new_scales": new_scales, **_scale_strides(scales)}
        constants = {
            "OUT_ROW_MAJOR": out.row_major,
            "SOURCE_ROW_MAJOR": source.row_major,
            "ENCODING": encoding(source.dtype, self._device) if decodes else None,
            "ROWS": rows,
            "COLS": cols,
        }
        self._launch(
            convert.convert,
            source.batch * row_tiles * col_tiles,
            {**layouts, **sizes, **tiles, **scaling},
            constants,
            aligned=[*layouts, *sorted({"cols" if m.row_major else "rows" for m in (out, source)})],
            warps=warps,
        )

    def _launch_on_scales(self, function: Any, rows: int, out: Matrix, scales: Matrix) -> None:
        arguments: dict[str, Argument] = {
            "out": out,
            "scales": scales,
            "rows": scales.rows,
            "blocks": scales.cols,
            **_scale_strides(scales),
        }
        self._launch(function, ceil_div(rows, convert.SCALE_ROWS.value), arguments)

    def row_scales(self, out: Matrix, scales: Matrix) -> None:
        self._launch_on_scales(convert.row_scales, scales.rows, out, scales)

    def swizzle(self, out: Matrix, scales: Matrix) -> None:
        self._launch_on_scales(convert.swizzle, round_up(scales.rows, SCALE_TILE), out, scales)
