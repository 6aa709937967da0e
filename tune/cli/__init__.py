"""The command line. A command imports what it needs only once its options are known to be good."""
