"""Which variables hold secrets, going by their names."""

import re

_NAME_OF_A_KEY = re.compile(r"(^|_)(SECRET|TOKEN|PASSWORD|KEY|KEY_ID)$", re.IGNORECASE)


def names_a_secret(variable: str) -> bool:
    return bool(_NAME_OF_A_KEY.search(variable))
