"""Plain data that every stage shares. Nothing here imports TVM."""
