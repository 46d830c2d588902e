"""The base classes of the compiler's trees. Each subclass is a dataclass that is equal only to itself."""

import re
from dataclasses import dataclass, field
from typing import ClassVar, dataclass_transform


class _Base:
    # The class's name in snake case. A walker names its method for the class after it.
    snake_name: ClassVar[str]

    def __init_subclass__(cls) -> None:
        dataclass(eq=False, repr=False)(cls).snake_name = re.sub(r"\B(?=[A-Z])", "_", cls.__name__).lower()


@dataclass_transform(eq_default=False, field_specifiers=(field,))
class Node(_Base):
    pass


@dataclass_transform(eq_default=False, frozen_default=True)
class FrozenNode(_Base):
    """Only mypy refuses a change to it, since a frozen dataclass is slow to make."""
