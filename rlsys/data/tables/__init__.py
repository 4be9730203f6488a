"""Users' files of rows. They stay in Arrow's memory, and a row becomes Python objects when it is asked for.

Every fault is a ValueError that names the file and the row.
"""
