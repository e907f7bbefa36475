"""setuptools' build backend, with requirements that depend on the machine.

An isolated build fetches a torch only if the user has none, and nvcc only if CUDA is wanted.
"""

from typing import Any

from setuptools.build_meta import *  # noqa: F403

from . import environment


def get_requires_for_build_sdist(config_settings: Any = None) -> list[str]:  # type: ignore[no-redef]
    return [] if environment.users_torch() else ["torch>={}.{}".format(*environment.OLDEST_TORCH)]


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:  # type: ignore[no-redef]
    toolkit = environment.toolkit_requirement()
    return [*get_requires_for_build_sdist(), *([toolkit] if toolkit else [])]


get_requires_for_build_editable = get_requires_for_build_wheel
