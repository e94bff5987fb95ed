"""Tests of real time limits that hold on a machine that stalls."""

import pytest


def limits(seconds):
    """Ever longer limits, for a test that wants one to strike at a certain point.

    The test breaks out once it sees that the work got there in time, and only then asserts.
    """
    while seconds < 60:
        yield seconds
        seconds *= 4
    pytest.fail("the work never reached the point at which the limit was to strike")
