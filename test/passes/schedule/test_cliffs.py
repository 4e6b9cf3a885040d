"""Programs where the obvious plan is far slower than the chosen one. They are only planned, at their real sizes."""

import re

from braze.dialects.mlir import text
from braze.passes import pipeline
from braze.passes.variants import Variants


def planned(body, **types):
    """The launches of each kernel."""
    module = text.parse(re.sub(r"!(\w+)", lambda name: f"tensor<{types[name[1]]}>", body))
    pipeline.run_levels(module, [pipeline.FUSION])
    kernels = (module.kernels[op.attrs["callee"]] for op in module.main.ops if op.name == "func.call")
    return [Variants(module, kernel).choose({}, frozenset()).launches for kernel in kernels]


def test_one_warp_does_not_finish_thousands_of_partial_results():
    (launches,) = planned(
        """func.func @main(%narrow: !h) -> (!r, !r, !r, !r) {
          %x = "braze.convert"(%narrow) : (!h) -> !x
          %y = "braze.mul"(%x, %x) : (!x, !x) -> !x
          %a = "braze.reduce"(%x) {kind = "sum", dims = [0]} : (!x) -> !r
          %b = "braze.reduce"(%x) {kind = "max", dims = [0]} : (!x) -> !r
          %c = "braze.reduce"(%x) {kind = "min", dims = [0]} : (!x) -> !r
          %d = "braze.reduce"(%y) {kind = "sum", dims = [0]} : (!x) -> !r
          return %a, %b, %c, %d : !r, !r, !r, !r
        }""",
        h="4096x21xf16",
        x="4096x21xf32",
        r="21xf32",
    )
    assert launches[0][0].plan.warps == 1 and len(launches) == 2


def test_a_small_mask_that_is_kept_leaves_the_rows_in_one_pass():
    kernels = planned(
        """func.func @main(%x: !x, %y: !y) -> (!x, !y) {
          %m = "braze.abs"(%y) : (!y) -> !y
          %z = "braze.mul"(%x, %m) : (!x, !y) -> !x
          %s = "braze.reduce"(%z) {kind = "sum", dims = [2]} : (!x) -> !s
          %c = "braze.sub"(%z, %s) : (!x, !s) -> !x
          return %c, %m : !x, !y
        }""",
        x="1000x6196x8xf32",
        y="1x6196x1xf32",
        s="1000x6196x1xf32",
    )
    stages = [stage for launches in kernels for launch in launches for stage in launch]
    assert sum(stage.part.bytes > 1 << 27 for stage in stages) == 1


def test_a_small_transpose_takes_more_warps_than_a_large_one():
    def warps(columns):
        ((launch,),) = planned(
            """func.func @main(%x: !x) -> !y {
              %y = "braze.neg"(%x) : (!x) -> !y
              return %y : !y
            }""",
            x=f"64x{columns}xbf16, {{strides = [1, 64]}}",
            y=f"64x{columns}xbf16",
        )
        return launch[0].plan.warps

    assert (warps(4096), warps(1 << 20)) == (16, 4)
