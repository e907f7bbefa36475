"""Reads figures from what an example prints."""

import re

NUMBER = r"(\d+(?:\.\d+)?(?:e[-+]\d+)?)"


def numbers(before, output):
    return [float(text) for text in re.findall(before + NUMBER, output, re.MULTILINE)]
