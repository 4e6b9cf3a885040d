"""Rules for signals and images: filters, recurrences, resampling, complex numbers and special functions."""

from braze.frontend.importer.rules.signals import convolution, recurrences, resizing, sampling, special  # noqa: F401
