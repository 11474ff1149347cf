"""How a test expects an error."""

import re

import pytest


def refusal(error_type, *phrases):
    """Expects that error, with these phrases in this order."""
    return pytest.raises(error_type, match="(?s)" + ".*".join(map(re.escape, phrases)))
