"""One module per source, named after it. Each has `find(request: Request) -> Found`.

A module that reads `pattern` or `annotations` from its request lists them in `SETTINGS`.
"""
