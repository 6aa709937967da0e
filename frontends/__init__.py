"""From what users have to a `Model`: a Relax graph, example inputs and a reference."""
