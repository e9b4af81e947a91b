"""A plan's records, read back by the backends' own decoder."""

import contextlib
import struct
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trio_gpu._backends import records
from trio_gpu._backends.interface import Function
from trio_gpu._compilers.interface import Kernel
from trio_gpu._compilers.parameters import ExceptionReport, Parameter, Part
from trio_gpu._compilers.plan import LaunchPlan
from trio_gpu._core.commands import CommandBuffer
from trio_gpu._ops.binding import add_launch, bind

CONFIG = records.LaunchConfig((2, 3, 4), (5, 6, 7), 48)
VALUES, CONSTANTS = (11, 22, 33), (44, 55, 66)


class KernelWithPlan(Kernel):
    release_check = contextlib.nullcontext()

    def __init__(self, device, plan):
        super().__init__(device, plan.name)
        self.plans[None, None] = plan

    def signature(self, descriptions):
        return None

    def _compile(self, signature, config):
        pytest.fail("it has a plan")


def encode(gpu, parameters, args, cooperative=False):
    function = Function(99, 1024, 1024)
    function.cooperative = cooperative
    plan = LaunchPlan("kernel", function, parameters)
    plan.mark_accepted()
    device = SimpleNamespace(kernels={"kernel": KernelWithPlan(gpu._stream.device, plan)})
    queue, buffer = SimpleNamespace(device=device, counters=gpu._stream.counters), CommandBuffer()
    add_launch(queue, buffer, bind(queue, "kernel", args, *CONFIG[:2], None, CONFIG[2], False))
    return buffer.records[0]


async def test_a_record_holds_its_parameters_as_a_c_struct_would(gpu):
    @settings(derandomize=True, max_examples=300, deadline=None, database=None)
    @given(
        st.lists(
            st.tuples(st.sampled_from("?bBhHiIqQfd"), st.none() | st.integers(0, 5)), max_size=10
        ),
        st.booleans(),
    )
    def holds_them(fields, cooperative):
        formats, parameters = "@", []
        for format, source in fields:
            formats += format
            offset = struct.calcsize(formats) - struct.calcsize(format)
            if source is None or source < len(VALUES):
                parameters.append(Parameter(offset, format, source))
            else:
                parameters.append(Parameter(offset, format, None, constant=CONSTANTS[source - 3]))
        record = encode(gpu, parameters, VALUES, cooperative)
        following = records.command(records.GRAPH, 1, 2, 3, 4)

        numbers = [0 if source is None else (VALUES + CONSTANTS)[source] for _, source in fields]
        kind = records.COOPERATIVE_LAUNCH if cooperative else records.LAUNCH
        assert len(record) % 8 == 0
        assert list(records.decode(record + following)) == [
            (kind, 99, CONFIG, struct.pack(formats, *numbers)),
            (records.GRAPH, (1, 2, 3, 4)),
        ]

    holds_them()


@pytest.mark.parametrize("format", "bBhHiIqQ")
async def test_an_integer_is_refused_just_where_it_stops_fitting(gpu, format):
    bounds, parameters = np.iinfo(np.dtype(format)), [Parameter(0, format, 0)]
    for value in (bounds.min, bounds.max):
        [launch] = records.decode(encode(gpu, parameters, (value,)))
        assert launch.parameters == struct.pack(format, value)
    for value in (bounds.min - 1, bounds.max + 1):
        with pytest.raises((OverflowError, ValueError)):
            encode(gpu, parameters, (value,))


async def test_the_parts_of_an_array_are_values_of_the_call(gpu):
    parameters = [
        Parameter(0, "Q", 0),
        Parameter(8, "q", 0, part=Part.SIZE),
        Parameter(16, "q", 0, part=Part.ITEMSIZE),
        Parameter(24, "q", 0, part=Part.LENGTH, axis=1),
        Parameter(32, "q", 0, part=Part.STRIDE),
        Parameter(40, "q", 0, part=Part.STRIDE, unit=4),
    ]
    for rows, columns in ((2, 3), (5, 7)):
        array = await gpu.empty((rows, columns), np.float32)
        [launch] = records.decode(encode(gpu, parameters, (array,)))
        expected = array._address, rows * columns, 4, columns, 4 * columns, columns
        assert struct.unpack("Q5q", launch.parameters) == expected


def test_a_launch_is_routine_once_accepted_unless_it_leaves_a_report():
    for report in (None, ExceptionReport([0], lambda fields: None)):
        plan = LaunchPlan("kernel", Function(1, 1, 0), [], report=report)
        assert not plan.routine
        plan.mark_accepted()
        assert plan.routine == (report is None)
