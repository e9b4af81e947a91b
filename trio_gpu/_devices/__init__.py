"""The devices. Every driver call, and every use of numba's private API, is below here."""
