"""Rules for work whose shape is in the data: bags and segments, scatters that reduce, and sorting."""

from braze.frontend.importer.rules.irregular import bags, reducing, segments, sorting  # noqa: F401
