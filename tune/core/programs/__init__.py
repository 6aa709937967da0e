"""The kernel IR for tensor programs: stages of loops over a typed DAG of scalars."""
