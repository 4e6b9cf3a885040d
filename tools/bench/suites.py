"""The suites, and how each is run. Their workloads are in the modules of `workloads/`, which import torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Suite:
    description: str
    metric: str
    # Many small workloads share a process and take fewer samples: start-up would otherwise be most of the run.
    batched: bool = False
    device: str = "cuda"
    # The module of its workloads, if that is not named after it.
    module: str | None = None
    backends: tuple[str, ...] = ("eager", "inductor", "braze")
    # Also give each backend's error against a run in float64.
    exact: bool = False

    @property
    def has_lengths(self) -> bool:
        return self.module == "lengths"


def _lengths(device: str) -> Suite:
    description = (
        f"a training step at 1,000 lengths, on {'the CPU' if device == 'cpu' else 'a GPU'}; needs transformers"
    )
    return Suite(description, "run_s", device=device, module="lengths", backends=("eager", "braze"))


SUITES = {
    "attention": Suite(
        "device time of attention written out by hand", "device_us", backends=("inductor", "expert", "braze")
    ),
    "attention-models": Suite(
        "wall time of training with attention written out, and with SDPA; needs transformers",
        "wall_us",
        module="attention.models",
        backends=("expert", "braze"),
    ),
    "attention-variants": Suite(
        "device time of more spellings and shapes of attention",
        "device_us",
        module="attention.variants",
        backends=("expert", "braze"),
    ),
    "breadth": Suite(
        "wall time of experts, state spaces, recommenders, graphs and signals; needs transformers",
        "wall_us",
        backends=("eager", "inductor", "inductor:reduce-overhead", "braze"),
    ),
    "cpu": Suite("wall time and first compile of `kernels`, small, on the CPU", "wall_us", True, "cpu", "kernels"),
    "decode": Suite(
        "wall time of one token of a language model",
        "wall_us",
        backends=("inductor:reduce-overhead", "inductor-tuned", "braze"),
    ),
    "kernels": Suite("device time of memory-bound and reduction work", "device_us"),
    "launch": Suite("wall time of work too small to fill the device", "wall_us"),
    "layouts": Suite("device time of statistics taken across the contiguous axis, and then used", "device_us"),
    "lengths": _lengths("cuda"),
    "lengths-cpu": _lengths("cpu"),
    "models": Suite("wall time of whole networks; needs transformers", "wall_us"),
    "product-shapes": Suite(
        "device time of three programs over products of many shapes, with and without the library",
        "device_us",
        batched=True,
        module="products.shapes",
        backends=("braze:products=library", "braze"),
    ),
    "product-variants": Suite(
        "device time and peak memory of more formats of weights, and more losses",
        "device_us",
        module="products.variants",
        backends=("inductor", "braze"),
    ),
    "products": Suite(
        "device time and peak memory of matrix products and the work round them", "device_us", exact=True
    ),
    "shapes": Suite(
        "device time of six programs over rows of many lengths and counts, or with --seed of random programs",
        "device_us",
        batched=True,
    ),
}
