"""Records that the package makes only in compiled code."""

import struct


def launch_record(kind, function, config, parameters):
    padded = parameters + bytes(-len(parameters) % 8)
    shape = (*config.grid, *config.block, config.shared_bytes)
    return struct.pack("<IIQ8I", kind, 48 + len(padded), function, *shape, len(parameters)) + padded
