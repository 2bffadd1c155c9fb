"""Tools that several folders share. They import no Keras, and no other folder but `_compat/`.

Most know nothing of nets. The exceptions are `history.py`, `old_spellings.py` and
`code_pickles.py`. The last belongs with `_storage/`, but stored files name it by this path.
"""
