from exports.browser import browser  # noqa: F401
