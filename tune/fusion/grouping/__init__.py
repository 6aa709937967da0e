"""The second stage: finds the anchors, and the operators that join each in its kernel."""
