"""Another name for `core.machine.shared`."""

from layerknn.core.machine import shared as shared
