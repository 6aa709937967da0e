"""Choosing schedules, by measurement and by a cost model. Nothing here knows the kind of device."""
