"""What the schedulers of programs share, whatever their device."""
