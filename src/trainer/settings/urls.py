"""Which paths are URLs of an object store."""

SCHEMES = ("s3", "gs", "az")


def is_url(text: object) -> bool:
    return isinstance(text, str) and text.startswith(tuple(f"{name}://" for name in SCHEMES))
