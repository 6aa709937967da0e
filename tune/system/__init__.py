"""The machine that this process runs on: its files, its processor, its GPU and its packages."""
