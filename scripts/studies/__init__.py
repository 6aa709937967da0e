"""The measurements behind single tables of docs/performance.md. Each has a command in scripts/."""
