"""Loading and running modules. Of fusetune, this imports only `core`."""
