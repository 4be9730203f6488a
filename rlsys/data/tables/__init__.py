"""Users' files of rows. They stay in Arrow's memory, and a row becomes Python objects when it is asked for.

Start at `sources.open_table`. `folders` picks the files, a reader for each format (`jsonl`, `delimited`, `arrow`) gives
their cells, and `decoding` makes the same values of them whatever the format. Every fault is a ValueError that names
the file and the row.
"""
