"""Chooses the products that run in chunks, and when their gradients are computed.

    logits = x @ w.T                  for each chunk of rows:
    loss = f(logits)          ->          logits = x[chunk] @ w.T;  losses[chunk] = f(logits);  g = f'(logits)
    g = f'(logits) * tangent              dx[chunk] = g @ w;  dw += g.T @ x[chunk]
    dx, dw = g @ w, g.T @ x           and in the backward graph:  dx * tangent, dw * tangent

Where the gradients are not proportional to one scalar, the backward graph has a loop that computes the logits again.
"""

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from braze.frontend.chunks.columns import write_by_rows
from braze.frontend.chunks.outline import Chunks, Outline, results_of
from braze.frontend.chunks.prepare import make_without_models, split_across_rows
from braze.frontend.chunks.rows import PRODUCTS, RowUses, example, reached, same
from braze.frontend.chunks.scalar import factors
from braze.frontend.chunks.searches import Ranked, searches
from braze.frontend.chunks.writer import hoist
from braze.frontend.compat import internals
from braze.frontend.fx.chunk_loop import NOTE
from braze.frontend.fx.locations import location
from braze.frontend.fx.traced import elements, examples, is_forward, is_plain, result_bytes
from braze.frontend.importer.rules import RULES
from braze.passes.fusion.products import LEAST_GROWTH, MOST_SHALLOW
from braze.runtime.options import Options

aten = torch.ops.aten

# A product is wide if its columns are this many times its depth.
LEAST_WIDTH = 2
# Chunks cost a few trips of the weights through memory, so the result must be this large. Computing it again costs a
# fourth product, which only a result that crowds the device's memory repays.
LEAST_BYTES, LEAST_BYTES_AGAIN = 1 << 30, 4 << 30
# A chunk of the result takes about this much, but has the rows to keep the library's products bound by arithmetic.
CHUNK_BYTES, LEAST_ROWS = 512 << 20, 1024
# On a CPU, ranking 4096 x 128 by 128 x 32768 took 0.59 s in chunks of this size, 0.74 s at a quarter, and 1.09 s whole.
CPU_SEARCH_BYTES, LEAST_SEARCH_ROWS = 32 << 20, 256
# The library's quick kernels need rows that start on this many bytes.
ROW_BYTES = 16

NOT_BY_ROWS = "its result, or one as large, is kept or is not used row by row"


def _is_wide(product: Node, options: Options, trains: bool) -> bool:
    if product.target not in PRODUCTS or product.target not in RULES or not is_forward(product):
        return False
    left, right = (example(arg) for arg in product.args[-2:])
    if "recompute" in product.meta or not (is_plain(left) and is_plain(right) and left.is_floating_point()):
        return False
    rows, depth, columns = map(internals.size_hint, (*left.shape, right.shape[1]))
    # Fusion never stores such a result. In training, those that it can do so for are marked by now.
    if not trains and depth <= MOST_SHALLOW and rows * columns >= LEAST_GROWTH * depth * (rows + columns):
        return False
    large = options.products == "fused" or (result_bytes(product) >= LEAST_BYTES and rows >= 2 * max(depth, LEAST_ROWS))
    return large and rows >= 4 and statically_known_true(left.shape[0] > 1) and columns >= LEAST_WIDTH * depth > 1


def _zeros(product: Node, options: Options) -> int:
    result = example(product)
    aligns = result.element_size() == 2 and (result.is_cuda or options.simulate is not None)
    return -result.shape[1] % (ROW_BYTES // 2) if aligns and isinstance(result.shape[1], int) else 0


def _chunks(product: Node, options: Options) -> Chunks:
    result = example(product)
    rows, columns = map(internals.size_hint, result.shape)
    most = max(LEAST_ROWS, CHUNK_BYTES // (columns * result.element_size()))
    narrow, zeros = result.element_size() == 2, _zeros(product, options)
    if options.products == "fused" and rows <= 2 * most:
        return Chunks(max(2, rows * 2 // 5), 0, zeros)
    # A total in f32 would take as much more memory as this many rows do.
    return Chunks(most, internals.size_hint(example(product.args[-1]).shape[0]) if narrow else 0, zeros)


def _search_chunks(search: Ranked, options: Options) -> Chunks | None:
    source, count = search.source, example(search.source).shape[0]
    rows, row_bytes = internals.size_hint(count), internals.size_hint(search.columns) * search.scores.element_size()
    if rows < 4 or not row_bytes or not statically_known_true(count > 1):
        return None
    most = max(2, (CHUNK_BYTES if search.scores.is_cuda else CPU_SEARCH_BYTES) // row_bytes)
    most = max(most, LEAST_SEARCH_ROWS) if source.target in PRODUCTS else most
    if rows >= 2 * most:
        return Chunks(most, 0, _zeros(source, options) if source.target in PRODUCTS else 0)
    return Chunks(max(2, rows * 2 // 5), 0, 0) if options.products == "fused" else None


def _size_sources(graph: Graph, late: set[Node]) -> dict[str, Node]:
    """For each symbolic size, the first node that is it or has it, and is not among `late`."""
    found: dict[str, Node] = {}
    for node in graph.nodes:
        x = None if node in late else node.meta.get("val")
        for size in x.shape if isinstance(x, torch.Tensor) else [x]:
            if isinstance(size, torch.SymInt):
                found.setdefault(str(size), node)
    return found


def _take_sizes_elsewhere(graph: Graph, uses: set[Node]) -> bool:
    """Whether the sizes that are read from `uses` are all known without them."""
    asked = [user for node in uses for user in node.users if user.target is aten.sym_size.int]
    sizes = _size_sources(graph, reached([*uses, *_tangents(graph)], down=True))
    for node in asked:
        if (source := sizes.get(text := str(node.meta["val"]))) is None:
            return False
        if isinstance(x := example(source), torch.Tensor):
            node.args = source, list(map(str, x.shape)).index(text)
        else:
            node.replace_all_uses_with(source)
            graph.erase_node(node)
        hoist(graph)
    return True


def _tangents(graph: Graph) -> list[Node]:
    return [node for node in graph.find_nodes(op="placeholder") if not is_forward(node)]


def _can_outline(members: set[Node], unstored: set[Node], sizes: dict[str, Node]) -> bool:
    operands = [
        operand.meta.get("val") for node in members for operand in node.all_input_nodes if operand not in members
    ]
    if not all(is_plain(x) if isinstance(x, torch.Tensor) else isinstance(x, torch.SymInt) for x in operands):
        return False
    tensors = [x for x in (*examples(list(members)), *operands) if isinstance(x, torch.Tensor)]
    numbers = [size for x in tensors for size in x.shape if isinstance(size, torch.SymInt)]
    known = all(str(size) in sizes for size in numbers)
    # The body is traced for sizes of two or more.
    known = known and all(internals.size_hint(x) > 1 for x in (*numbers, *operands) if isinstance(x, torch.SymInt))
    return known and all(example(node).is_contiguous() for node in results_of(members) if node not in unstored)


def _note(uses: RowUses, text: str) -> str:
    product, rows, columns = uses.product, internals.size_hint(uses.count), internals.size_hint(uses.columns)
    if product.target not in PRODUCTS:
        return f"{rows} x {columns} scores at {location(product)}: {text}"
    depth = internals.size_hint(example(product.args[-1]).shape[0])
    return f"{rows} x {depth} by {depth} x {columns} at {location(product)}: {text}"


def _least_bytes_again(rows: RowUses, loops: list[set[Node]]) -> int:
    """Beside the work on both its rows and its columns, one more product adds little."""
    two_way = any(rows.is_total(node, loops[0]) and elements(node) > 1 for node in loops[0])
    return LEAST_BYTES if two_way and len(loops) == 2 else LEAST_BYTES_AGAIN


def _chunk(module: GraphModule, rows: RowUses, chunks: Chunks, options: Options) -> str | None:
    """Returns why it did not."""
    graph, product = module.graph, rows.product
    make_without_models(graph)
    if not (uses := rows.uses()) or not _take_sizes_elsewhere(graph, uses):
        return NOT_BY_ROWS
    split_across_rows(rows, uses)
    if not (uses := rows.uses()):
        return NOT_BY_ROWS
    varying = reached(_tangents(graph), down=True)
    # Only a product's gradients can be taken in chunks, and not those of one that the backward graph computes again.
    if (product.target not in PRODUCTS or "recompute" in product.meta) and not all(map(is_forward, uses)):
        return NOT_BY_ROWS
    sizes = _size_sources(graph, varying | reached(rows.products, down=True))
    unstored = {node for node in uses if rows.is_wide(node) and uses.issuperset(node.users)}

    def outline(members: set[Node], how: str, factor: Node | None = None) -> None:
        note = _note(rows, f"library, in chunks: its result is only used row by row{how}")
        Outline(rows, members, factor, chunks, sizes).write(module, note)

    def hull(nodes: set[Node], *cut: Node) -> set[Node] | None:
        members = rows.hull(nodes, cut)
        return members if members and _can_outline(members, unstored, sizes) else None

    # The furthest is the likeliest to be 1, which rounds nothing.
    for factor in reversed(list(factors(uses & varying, varying))):
        if members := hull(uses, factor):
            outline(members, "; its gradients are computed with it, and scaled later", factor)
            return None
    late = varying | {node for node in graph.nodes if not is_forward(node)}
    loops = [hull(sweep) or set() for sweep in rows.sweeps(uses, unstored, late)]
    if not (loops and all(loops)):
        return NOT_BY_ROWS
    if len(loops) > 1 and options.products != "fused" and result_bytes(product) < _least_bytes_again(rows, loops):
        return "it would have to be computed again, and is too small to repay that"
    for at, members in reversed(list(enumerate(loops))):
        why = "what needs a total of its rows" if members.isdisjoint(late) else "its gradients"
        if members := members.intersection(graph.nodes):
            outline(members, f"; it is computed again for {why}" * (at > 0))
    return None


def _partners(product: Node, wide: list[Node]) -> list[Node]:
    """Those of its shape whose uses, row by row, meet its own."""
    shape = example(product).shape
    alike = [node for node in wide if node is not product and node.users and same(example(node).shape, shape)]
    uses = RowUses(product, shape[1]).uses() if alike else None
    return [node for node in alike if uses and uses.intersection(RowUses(node, shape[1]).uses() or ())]


def chunk_wide_products(module: GraphModule, options: Options, trains: bool) -> None:
    """`module` is a joint graph if it `trains`, and else one for inference."""
    if options.products == "library" or options.batch_invariant:
        return
    for search in list(searches(module.graph)):
        if search.source.users and (chunks := _search_chunks(search, options)):
            _chunk(module, RowUses(search.source, search.columns), chunks, options)
    wide = [node for node in module.graph.nodes if _is_wide(node, options, trains)]
    for product in (node for node in wide if node.users):
        columns, chunks, partners = example(product).shape[1], _chunks(product, options), _partners(product, wide)
        if partners and not _chunk(module, RowUses(product, columns, partners), chunks, options):
            continue
        write_by_rows(product)
        rows = RowUses(product, columns)
        if (why := _chunk(module, rows, chunks, options)) and result_bytes(product) >= LEAST_BYTES:
            product.meta[NOTE] = _note(rows, f"not in chunks: {why}")
