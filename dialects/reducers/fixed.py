"""A sum of products whose order follows from its depth alone, so that no other size changes its bits."""

from dataclasses import replace

from braze.dialects.reducers.products import PRODUCTS

FIXED_PRODUCT = replace(PRODUCTS[False], name="fixed_product")
