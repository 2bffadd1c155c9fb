"""Raw tables: a data frame or an array of mixed values becomes numbers and category codes.

`reading` gives the columns of every library as `Column`s, and `encoding` turns them into the
model's two inputs, with the help of `categories` and `dates`. `text_checks` and `file_checks`
refuse text that holds no categories.
"""

from .encoding import (
    Encodings,
    check_file,
    check_known,
    check_no_new_empty_columns,
    check_numbers,
    encode,
    has_conversions,
    has_only_numbers,
    learn,
    n_categories,
    number_labels,
    takes_numeric_array,
)
from .ids import check_no_row_numbers
from .reading import as_table, columns_of, has_text_or_dates
