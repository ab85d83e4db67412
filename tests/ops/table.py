"""The table of ops. Every public op needs a row, and gets all of `properties` for it."""

from tests.ops import table_algebra, table_arrays, table_elementwise, table_science

ROWS = table_elementwise.ROWS + table_arrays.ROWS + table_algebra.ROWS + table_science.ROWS
