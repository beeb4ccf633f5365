"""Label images: telling their kinds apart, and reading each kind."""
