"""Recorded books and trades. `inputs.read` takes any files through these steps:

1. `file` opens each, within archives and whatever its compression.
2. `formats` reads those that are no single table. Of the others, `containers` gives the rows and
   columns, and `inference` finds out what they mean.
3. `naming` and `twins` settle the symbols of all files together.
4. `building` makes books of snapshots and updates.
5. `merge` puts all rows in order of time, `overlap` drops those that two files share, `placing`
   puts the trades among the books, and `turning` corrects their sides.
"""
