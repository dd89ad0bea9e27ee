from support.fixtures import recorded  # noqa: F401
